"""Norms, linears and activations on the package's kernels, without gradients. Importing this needs Triton.

Each function takes modules, and keeps the type of its input. Where a module is not what a kernel computes, a LoRA
layer for example, it is called.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..fp8 import Fp8Linear
from ..kernels import Norm
from ..kernels import activation as activation_kernels
from ..kernels import norm as norm_kernels
from ..kernels.configs import streams_weights
from ..kernels.fp8.pointwise import add_scaled, quantize
from ..kernels.linear import Scales, streamed_linear
from ..models.fused import ACTIVATIONS, FusedNorm
from ..models.lora import call_linear
from ..ops.fp8 import fits_fp8_tensor_cores, has_fp8_tensor_cores, multiply

# Up to here cuBLAS's FP8 product, which splits the inputs, beats the one that applies a scale a row.
MAX_UNSCALED_TOKENS = 512


class Activated(NamedTuple):
    """`name(x) * up`, left for the next projection, which may fuse it with the rounding to FP8."""

    name: str
    x: Tensor
    up: Tensor | None = None


def _has_plain_weight(module: Any, like: Tensor) -> bool:
    """The kernels check no shape, so a module that does not fit its input is called, and torch raises."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    return (
        type(weight) is nn.Parameter
        and weight.dtype == like.dtype
        and weight.device == like.device
        and weight.is_contiguous()
        and weight.shape[-1] == like.shape[-1]
        and (bias is None or bias.shape == weight.shape[:1])
    )


def as_norm(module: Any, like: Tensor) -> Norm | None:
    """What the kernels need of a norm that they can compute."""
    return module.as_norm() if isinstance(module, FusedNorm) and _has_plain_weight(module, like) else None


def normalize(module: Any, x: Tensor) -> Tensor:
    norm = as_norm(module, x)
    return module(x).to(x.dtype) if norm is None else norm_kernels.normalize(x, norm, x.dtype, pdl=True)


def project(
    linears: Sequence[Any],
    x: Tensor | Activated,
    norm: Any = None,
    activation: Any = None,
    add_to: Tensor | None = None,
) -> Sequence[Any]:
    """Each linear's output for `norm(x)`.

    With `activation` there is one output, which the second linear, if any, multiplies; it may be left `Activated`.
    `add_to` takes the output in place.
    """
    like, name = x.x if isinstance(x, Activated) else x, ACTIVATIONS.get(type(activation).__name__)
    is_fp8 = all(type(linear) is Fp8Linear for linear in linears) and (has_fp8_tensor_cores(like.device) or like.is_cpu)
    is_plain = is_fp8 or all(type(linear) is nn.Linear and _has_plain_weight(linear, like) for linear in linears)
    sizes = [len(linear.weight) for linear in linears] if is_plain else []
    if (
        is_plain
        and (activation is None or len(set(sizes)) == 1)
        and (add_to is None or sizes == [add_to.shape[1]])
        and len({linear.bias is None for linear in linears}) == 1
        and (activation is None or name is not None)
        and streams_weights(like.device, len(like), sizes, is_fp8)
    ):
        out = _stream(linears, x, norm, name, add_to, is_fp8)
        return [out] if activation is not None else out.split(sizes, dim=1)

    first = linears[0]
    if is_fp8:
        codes, scales = _codes(x, norm, first.input_scale)
        if add_to is not None and len(codes) <= MAX_UNSCALED_TOKENS and fits_fp8_tensor_cores(first.weight, like.dtype):
            one = _one(like.device)
            sums = torch._scaled_mm(codes, first.weight.T, one, one, out_dtype=torch.float32)
            return [add_scaled(add_to, sums, scales, first.weight_scale, first.bias)]
        outputs = [multiply((codes, scales), it.weight, it.weight_scale, it.bias, like.dtype) for it in linears]
    else:
        x = _evaluated(x, norm)
        if add_to is not None and is_plain and first.bias is None:
            return [add_to.addmm_(x, first.weight.T)]
        outputs = [call_linear(linear, x, "triton").to(x.dtype) for linear in linears]
    if name is not None and outputs[0].shape == outputs[-1].shape:
        return [Activated(name, *outputs)]
    if activation is not None:
        return [activation(outputs[0]) * outputs[1] if len(outputs) == 2 else activation(outputs[0])]
    return outputs if add_to is None else [add_to.add_(outputs[0])]


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.tensor(1.0, dtype=torch.float32, device=device)  # a copy from the host, done for every stream


def _evaluated(x: Tensor | Activated, norm: Any) -> Tensor:
    if isinstance(x, Activated):
        return activation_kernels.activation(*x, overwrite=True, pdl=True)
    return x if norm is None else normalize(norm, x)


def _codes(x: Tensor | Activated, norm: Any, static: Tensor | None) -> tuple[Tensor, Tensor]:
    """`_evaluated` in FP8, by one kernel."""
    if isinstance(x, Activated):
        return quantize(x.x, static, activation=x.name, up=x.up)
    fused_norm = None if norm is None else as_norm(norm, x)
    return quantize(x if fused_norm else _evaluated(x, norm), static, norm=fused_norm)


def _stream(
    linears: Sequence[Any],
    x: Tensor | Activated,
    norm: Any,
    activation: str | None,
    add_to: Tensor | None,
    is_fp8: bool,
) -> Tensor:
    like = x.x if isinstance(x, Activated) else x
    scales = rms_norm = None
    if is_fp8:
        x, x_scales = _codes(x, norm, linears[0].input_scale)
        scales = Scales([linear.weight_scale for linear in linears], x_scales, like.dtype)
    elif norm is not None and len(like) == 1 and (fused_norm := as_norm(norm, like)) and not fused_norm.centered:
        x, rms_norm = like, fused_norm
    else:
        x = _evaluated(x, norm)
    weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
    return streamed_linear(x, weights, biases, activation=activation, add_to=add_to, rms_norm=rms_norm, scales=scales)
