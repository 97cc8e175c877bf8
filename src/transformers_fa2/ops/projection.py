"""A norm, linear layers with their adapters, an activation and a residual in few kernels, without gradients.

Few tokens go through one GEMV kernel that streams the weights, and more through cuBLAS's GEMM. Importing this needs
Triton. The kernels check no shape, so callers must.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Norm
from ..kernels.activation import activation as activate
from ..kernels.configs import streams_weights
from ..kernels.fp8.pointwise import add_scaled, quantize
from ..kernels.linear import Scales, streamed_linear
from ..kernels.lora import NO_UPDATES
from ..kernels.lora import Adapter as Adapter
from ..kernels.lora import Dropout as Dropout
from ..kernels.lora.expand import expand
from ..kernels.lora.shrink import shrink
from ..kernels.norm import normalize
from .fp8 import fits_fp8_tensor_cores, multiply

# Up to here cuBLAS's FP8 product with split-K beats the one that applies a scale for each row.
MAX_UNSCALED_TOKENS = 512


class Linear(NamedTuple):
    """The tensors of a linear layer. Only an FP8 layer has scales."""

    weight: Tensor
    bias: Tensor | None
    weight_scale: Tensor | None = None
    input_scale: Tensor | None = None
    adapters: tuple[Adapter, ...] = ()

    def halves(self) -> list["Linear"]:
        """The two layers that give the halves of this one's output, as views."""
        parts = ((None, None) if tensor is None else tensor.chunk(2) for tensor in self[:3])
        adapters = (tuple(it._replace(b=it.b.chunk(2)[half]) for it in self.adapters) for half in range(2))
        return [
            Linear(weight, bias, weight_scale, self.input_scale, owned)
            for weight, bias, weight_scale, owned in zip(*parts, adapters, strict=True)
        ]


class Input(NamedTuple):
    """`(tokens, features)` with a norm or an activation still to apply, which the next kernel may do on its way."""

    x: Tensor
    norm: Norm | None = None
    activation: str | None = None
    up: Tensor | None = None  # multiplies the activation

    def evaluate(self) -> Tensor:
        if self.activation is not None:
            return activate(self.activation, self.x, self.up, overwrite=True, pdl=True)
        return self.x if self.norm is None else normalize(self.x, self.norm, self.x.dtype, pdl=True)

    def quantize(self, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """`evaluate` in FP8: the values, and their scales."""
        return quantize(self.x, static_scale, norm=self.norm, activation=self.activation, up=self.up)


def project(linears: Sequence[Linear], source: Input) -> Sequence[Tensor]:
    """Each linear's output. Either all of the linears are in FP8, or none is."""
    if _streams(linears, source):
        return _stream(linears, source).split([linear.weight.shape[0] for linear in linears], dim=1)
    return _multiply_adapted(linears, source) if _has_adapters(linears) else _multiply(linears, source)


def project_and_activate(linears: Sequence[Linear], source: Input, activation: str) -> Input:
    """The activation of the first linear's output, times that of the second if there is one."""
    if _streams(linears, source):
        return Input(_stream(linears, source, activation=activation))
    if _has_adapters(linears):
        return Input(_multiply_adapted(linears, source, activation=activation)[0])
    gate, *up = _multiply(linears, source)
    return Input(gate, None, activation, *up)


def project_and_add(linear: Linear, source: Input, residual: Tensor, multiplier: float) -> None:
    """Add the linear's output, times `multiplier`, to `residual` in place."""
    weight, bias, weight_scale, input_scale, adapters = linear
    if _streams([linear], source):
        _stream([linear], source, add_to=residual, multiplier=multiplier)
    elif adapters:  # added by itself, a small update would be lost in the rounding of the residual
        _multiply_adapted([linear], source, add_to=residual, multiplier=multiplier)
    elif weight_scale is None and bias is None:
        residual.addmm_(source.evaluate(), weight.T, alpha=multiplier)
    elif (
        weight_scale is not None
        and residual.shape[0] <= MAX_UNSCALED_TOKENS
        and fits_fp8_tensor_cores(weight, residual.dtype)
    ):
        (values, scales), one = source.quantize(input_scale), _one(residual.device)
        sums = torch._scaled_mm(values, weight.T, one, one, out_dtype=torch.float32)
        add_scaled(residual, sums, scales, weight_scale, bias, multiplier)
    else:
        residual.add_(_multiply([linear], source)[0], alpha=multiplier)


def add_to_residual(source: Input, residual: Tensor, multiplier: float) -> None:
    """Add the input, times `multiplier`, to `residual` in place."""
    if source.norm is not None and multiplier == 1 and source.x.shape == residual.shape:
        normalize(source.x, source.norm, residual.dtype, pdl=True, add_to=residual)
    else:
        residual.add_(source.evaluate(), alpha=multiplier)


def _has_adapters(linears: Sequence[Linear]) -> bool:
    return any(linear.adapters for linear in linears)


def _multiply_adapted(linears: Sequence[Linear], source: Input, **epilogue: Any) -> Sequence[Tensor]:
    """`epilogue` holds the options of `expand`."""
    x = source.evaluate()
    updates = shrink(x, [linear.adapters for linear in linears])
    return expand(_multiply(linears, Input(x)), updates, **epilogue)


def _multiply(linears: Sequence[Linear], source: Input) -> list[Tensor]:
    """The outputs without the adapters."""
    if linears[0].weight_scale is None:
        x = source.evaluate()
        return [F.linear(x, linear.weight, linear.bias) for linear in linears]
    rounded = source.quantize(linears[0].input_scale)
    return [multiply(rounded, it.weight, it.weight_scale, it.bias, source.x.dtype) for it in linears]  # type: ignore[arg-type]


def _streams(linears: Sequence[Linear], source: Input) -> bool:
    sizes, is_fp8 = [linear.weight.shape[0] for linear in linears], linears[0].weight_scale is not None
    have_alike_biases = len({linear.bias is None for linear in linears}) == 1
    has_fp8_limit = is_fp8 and not _has_adapters(linears)  # for its many tokens, adapters would spill registers
    return have_alike_biases and streams_weights(source.x.device, source.x.shape[0], sizes, has_fp8_limit)


def _stream(linears: Sequence[Linear], source: Input, **epilogue: Any) -> Tensor:
    """`epilogue` holds the options of `streamed_linear` that concern its output."""
    weights, biases, weight_scales, input_scales, adapters = zip(*linears, strict=True)
    is_fp8, has_adapters = weight_scales[0] is not None, any(adapters)
    scales = rms_norm = None
    if not is_fp8 and source.norm is not None and not source.norm.centered and source.x.shape[0] == 1:
        rms_norm = source.norm
    elif not is_fp8 or has_adapters:  # the adapters of an FP8 layer read the input in 16 bits
        source = Input(source.evaluate())
    x = source.x
    updates = shrink(x, adapters, rms_norm) if has_adapters else NO_UPDATES
    if is_fp8:
        x, x_scales = source.quantize(input_scales[0])
        scales = Scales(weight_scales, x_scales, source.x.dtype)
    return streamed_linear(x, weights, biases, rms_norm=rms_norm, scales=scales, updates=updates, **epilogue)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.tensor(1.0, dtype=torch.float32, device=device)  # a copy from the host, so every stream sees it done
