"""Fit a model's modules to the tensors of an FP8 checkpoint, before and after transformers loads them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..models.attention import FP8_CACHE_ATTRIBUTE
from ..ops.fp8 import FP8
from .linear import Fp8Linear, is_quantized
from .scheme import Scheme
from .targets import attention_modules, linear_groups


class Stored(NamedTuple):
    dtype: str
    shape: list[int]


def _read_headers(files: Sequence[str] | None, prefix: str) -> dict[str, Stored]:
    """By name, without the decoder's prefix, which a model with no head does not write."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError("An FP8 checkpoint loads from safetensors files only.")
    tensors = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118 (it is no dict)
                    part = opened.get_slice(name)
                    tensors[name.removeprefix(prefix)] = Stored(part.get_dtype(), part.get_shape())
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from None
    return tensors


def _room_for_scale(tensors: dict[str, Stored], name: str, channels: int = 1) -> Tensor:
    if name not in tensors:
        raise ValueError(f"The FP8 checkpoint lacks {name}.")
    if math.prod(shape := tensors[name].shape) not in (1, channels):
        raise ValueError(f"The FP8 checkpoint's {name} has shape {tuple(shape)}, but needs {channels} values.")
    return torch.empty(shape, dtype=torch.float32, device="meta")


def prepare(model: Any, scheme: Scheme, files: Sequence[str] | None) -> None:
    """The model is on the meta device. The tensors tell which linears are in FP8."""
    prefix = f"{model.base_model_prefix}."
    tensors = _read_headers(files, prefix)
    for name in (name for group in linear_groups(model) for name in group):
        if f"{name}.weight" not in tensors:
            raise ValueError(f"The FP8 checkpoint lacks {name}.weight.")
    for path, linear in model.named_modules():
        name = path.removeprefix(prefix)
        is_fp8 = getattr(tensors.get(f"{name}.weight"), "dtype", None) == "F8_E4M3"
        if is_fp8 != (f"{name}.weight_scale" in tensors) or (is_fp8 and type(linear) is not nn.Linear):
            raise ValueError(f"The FP8 checkpoint's {name} is no linear with both an e4m3 weight and a weight_scale.")
        if is_fp8:
            if (shape := tuple(tensors[f"{name}.weight"].shape)) != (needed := tuple(linear.weight.shape)):
                raise ValueError(f"The FP8 checkpoint's {name}.weight has shape {shape}, but its config says {needed}.")
            weight_scale = _room_for_scale(tensors, f"{name}.weight_scale", linear.out_features)
            input_scale = _room_for_scale(tensors, f"{name}.input_scale") if scheme.static_inputs else None
            Fp8Linear.take_over(linear, torch.empty_like(linear.weight, dtype=FP8), weight_scale, input_scale)
    if not is_quantized(model):
        raise ValueError("The checkpoint's config says FP8, but none of its weights is.")
    for name, attention in attention_modules(model).items() if scheme.fp8_cache else ():
        setattr(attention, FP8_CACHE_ATTRIBUTE, True)
        for scale in ("k_scale", "v_scale") * scheme.static_cache:
            attention.register_buffer(scale, _room_for_scale(tensors, f"{name}.{scale}"))


def finish(model: Any) -> None:
    """Bring the loaded scales into the shapes that `quantize` makes."""
    for path, module in model.named_modules():
        for name in ("weight_scale", "input_scale", "k_scale", "v_scale"):
            if (scale := module._buffers.get(name)) is None:
                continue
            if scale.is_meta:
                raise ValueError("An FP8 checkpoint cannot load with offload_buffers=True.")
            if not (scale.isfinite() & (scale >= 0)).all():
                raise ValueError(f"The FP8 checkpoint's {path}.{name} is negative or not finite.")
            shape = (module.out_features, 1) if name == "weight_scale" else (1,)
            module._buffers[name] = scale.float().flatten().expand(shape[0]).reshape(shape).contiguous()
        if isinstance(module, Fp8Linear):
            module.weight.requires_grad_(False)
    for group in linear_groups(model):  # an input is rounded once, for all the linears that read it
        static = [scale for linear in group.values() if (scale := getattr(linear, "input_scale", None)) is not None]
        for scale in static:
            scale.copy_(max(static))
