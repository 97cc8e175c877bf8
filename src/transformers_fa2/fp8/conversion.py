"""Turn a loaded model into an FP8 one."""

import math
from collections.abc import Mapping
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor, nn
from transformers.utils import logging

from ..layers.attention import FP8_CACHE_ATTRIBUTE
from ..ops.fp8 import LARGEST, to_fp8
from .calibration import check_scales, largest_weight
from .linear import Fp8Linear
from .targets import attention_modules, has_experts, linear_groups, unquantized_linears

logger = logging.get_logger(__name__)

Model = TypeVar("Model", bound=nn.Module)
Activations = Literal["token", "static"]


def _stored_scale(largest: Tensor) -> Tensor:
    """In fp32, but with bf16's few digits: stock transformers loads scales in the model's type. Zeros get 1."""
    scale = (largest.float() / LARGEST).bfloat16().float()
    return scale.where(scale > 0, 1.0)


def _static_scale(largest: float, owner: nn.Module) -> Tensor:
    return _stored_scale(torch.tensor([largest], device=next(owner.parameters()).device))


def quantize(
    model: Model,
    scales: Mapping[str, float] | None = None,
    *,
    kv_cache: bool = True,
    activations: Activations = "token",
) -> Model:
    """Convert the decoder layers' linears to FP8 in place, one at a time, and return the model.

    Experts and their routers stay as they are, and so do a vision tower and its projector.

    Args:
        model: An unquantized model of one of the families, with any head.
        scales: What `measure` returned for this model. They give the cache one scale a layer for keys, and one for
            values. Without them each token's head gets its own as it is written.
        kv_cache: Whether keys and values are in FP8 too, under flash attention.
        activations: Whether a linear's input gets a scale for each `"token"`, or a `"static"` one from `scales`.
    """
    if activations not in get_args(Activations):
        raise ValueError(f"activations must be one of {', '.join(get_args(Activations))}, not {activations!r}.")
    if activations == "static" and scales is None:
        raise ValueError('activations="static" needs the scales that `measure` returns.')
    weights = {name: largest_weight(linear) for name, linear in unquantized_linears(model).items()}
    if broken := [name for name, largest in weights.items() if not math.isfinite(largest)]:
        raise ValueError(f"The weight of {broken[0]} is not finite.")
    if scales is not None:
        check_scales(model, weights, scales)
    if has_experts(model):
        logger.warning_once(
            "FP8 leaves the experts and their routers in 16 bits. They hold most of this model's weights, so expect "
            "little of its memory to be saved."
        )

    with torch.inference_mode(False), torch.no_grad():
        for group in linear_groups(model):
            for linear in group.values():
                static = None
                if scales is not None and activations == "static":
                    static = _static_scale(max(scales[f"{name}.input"] for name in group), linear)
                weight_scale = _stored_scale(linear.weight.abs().amax(1, keepdim=True))
                Fp8Linear.take_over(linear, to_fp8(linear.weight, weight_scale)[0].contiguous(), weight_scale, static)
        for name, attention in attention_modules(model).items() if kv_cache else ():
            setattr(attention, FP8_CACHE_ATTRIBUTE, True)
            if scales is not None:
                attention.register_buffer("k_scale", _static_scale(scales[f"{name}.keys"], attention))
                attention.register_buffer("v_scale", _static_scale(scales[f"{name}.values"], attention))
    return model
