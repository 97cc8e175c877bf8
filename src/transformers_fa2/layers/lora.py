"""PEFT's LoRA layers in two 16-bit products, as they run under autocast.

With its default fp32 adapters, PEFT's own forward makes and keeps an fp32 copy of the input, and scales and adds in
passes of their own.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.availability import HALF_TYPES
from .user_code import Obstacle, why_not_replaceable

# A later release may give these layers an option that changes their result.
NEWEST_PEFT = 0, 22
_LAYERS = frozenset(
    {
        ("peft.tuners.lora.layer", "Linear"),
        ("peft.tuners.lora.bnb", "Linear4bit"),
        ("peft.tuners.lora.bnb", "Linear8bitLt"),
    }
)
_SWITCHED_OFF = "the adapters are disabled or merged"


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _LAYERS


def is_dropping(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p != 0


def call_linear(linear: Any, x: Tensor, backend: str) -> Tensor:
    """`linear(x)`, for any module."""
    if not is_lora(linear) or why_peft_runs(linear, x.device, x.dtype, backend):
        return linear(x)
    out = linear.base_layer(x)
    for name in _active(linear):
        hidden = F.linear(linear.lora_dropout[name](x), _cast(linear.lora_A[name].weight, x))
        up = _cast(linear.lora_B[name].weight, x).T
        total = torch.addmm(out.flatten(0, -2), hidden.flatten(0, -2), up, alpha=linear.scaling[name])
        out = total.view(out.shape).to(out.dtype)
    return out


def why_peft_runs(layer: Any, device: torch.device, dtype: torch.dtype, backend: str) -> str | Obstacle | None:
    """Why `call_linear` calls this LoRA layer for an input of this type, or None."""
    if backend != "triton" and (backend != "auto" or device.type != "cuda"):
        return "the triton back end is not in use"
    if not _is_known_release() or "lora_variant" not in layer.__dict__:
        return "this release of PEFT is untested"
    if layer.disable_adapters or layer.merged:
        return _SWITCHED_OFF
    for name in _active(layer):
        factors = layer.lora_A[name], layer.lora_B[name]
        if name in layer.lora_variant or not isinstance(layer.scaling[name], int | float):
            return "an adapter is a variant, such as DoRA"
        if any(
            type(it) is not nn.Linear or it.bias is not None or type(it.weight) is not nn.Parameter for it in factors
        ):
            return "an adapter has a bias, or is sharded"
        # bf16 has the range of fp32. In fp16 small gradients need the loss scaling that comes with autocast.
        fits = dtype == torch.bfloat16 or (dtype in HALF_TYPES and all(it.weight.dtype == dtype for it in factors))
        if not fits and not torch.is_autocast_enabled(device.type):
            return "the adapters are in fp32, with neither bf16 nor autocast"
    return why_not_replaceable(layer, "an adapted layer", device)


def applied_adapters(layer: Any, device: torch.device, dtype: torch.dtype) -> list[str] | None:
    """The adapters that this LoRA layer adds to its base layer's output, or None if the kernels cannot stand in."""
    reason = why_peft_runs(layer, device, dtype, "triton")
    if reason is not _SWITCHED_OFF:
        return None if reason else _active(layer)
    unmerges = layer.disable_adapters and layer.merged  # PEFT's forward then changes the base layer's weight
    return None if unmerges or why_not_replaceable(layer, "an adapted layer", device) else []


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _cast(weight: Tensor, x: Tensor) -> Tensor:
    return weight if torch.is_autocast_enabled(x.device.type) else weight.to(x.dtype)


@torch.compiler.assume_constant_result
def _is_known_release() -> bool:
    return tuple(map(int, sys.modules["peft"].__version__.split(".")[:2])) <= NEWEST_PEFT
