"""The MLP's activation, times its second input if it has one. Each kernel reads its inputs once, and works in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv
from .launch import launch, launch_with_pdl, pdl_wait

BLOCK = 1024
_ROOT_OF_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _weight(x, ACTIVATION: tl.constexpr):
    """The smooth activations are x times this."""
    if ACTIVATION == "silu":
        weight = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        weight = 0.5 * (1.0 + tl.erf(x * _ROOT_OF_HALF))
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        weight = tl.sigmoid((x + x * x * x * _CUBIC) * _NORMAL_PEAK * 4)  # (1 + tanh(y)) / 2 is sigmoid(2 y)
    return weight


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION is not None:
        x = x * _weight(x, ACTIVATION)
    return x


@triton.jit
def _slope(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        slope = tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "relu2":
        slope = tl.where(x <= 0, 0.0, 2 * x)
    else:
        weight = _weight(x, ACTIVATION)
        if ACTIVATION == "silu":
            rise = weight * (1 - weight)
        elif ACTIVATION == "gelu":
            rise = tl.exp(-0.5 * x * x) * _NORMAL_PEAK
        else:
            rise = weight * (1 - weight) * 4 * _NORMAL_PEAK * (1 + 3 * x * x * _CUBIC)
        slope = weight + x * rise
    return slope


@triton.jit
def _elements(tokens, SIZE: tl.constexpr, BLOCK: tl.constexpr, JOINED: tl.constexpr):
    """The places of this program's `BLOCK` consecutive outputs, those of their inputs, and which of them exist.

    Their count is worked out here, so that its alignment is known. `JOINED` inputs are halves of rows twice as long.
    """
    outputs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inputs = outputs + outputs // SIZE * SIZE if JOINED else outputs
    return outputs, inputs, outputs < tokens.to(tl.int64) * SIZE


@triton.jit(do_not_specialize=["tokens"])
def activation_kernel(
    X,
    Up,
    Out,
    tokens,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    JOINED: tl.constexpr,
    PDL: tl.constexpr,
):
    outputs, inputs, mask = _elements(tokens, SIZE, BLOCK, JOINED)
    pdl_wait(PDL)
    x = activate(tl.load(X + inputs, mask=mask).to(tl.float32), ACTIVATION)
    if Up is not None:
        x *= tl.load(Up + inputs, mask=mask).to(tl.float32)
    tl.store(Out + outputs, x.to(Out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def activation_gradient_kernel(
    X,
    Up,
    GradOut,
    GradX,
    GradUp,
    tokens,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    JOINED: tl.constexpr,
):
    outputs, inputs, mask = _elements(tokens, SIZE, BLOCK, JOINED)
    x = tl.load(X + inputs, mask=mask).to(tl.float32)
    grad = tl.load(GradOut + outputs, mask=mask).to(tl.float32)
    if Up is not None:
        up = tl.load(Up + inputs, mask=mask).to(tl.float32)
        tl.store(GradUp + inputs, (grad * activate(x, ACTIVATION)).to(GradUp.dtype.element_ty), mask=mask)
        grad *= up
    tl.store(GradX + inputs, (grad * _slope(x, ACTIVATION)).to(GradX.dtype.element_ty), mask=mask)


def _grid(out: Tensor) -> tuple[int]:
    return (cdiv(out.numel(), BLOCK),)


def activation(
    name: str, x: Tensor, up: Tensor | None = None, *, overwrite: bool, joined: bool = False, pdl: bool = False
) -> Tensor:
    """`name(x) * up`, for two tensors of one shape. A `joined` `x` holds both, as the halves of its last dimension.

    With `overwrite` the result takes the place of an `x` that is contiguous and not joined.
    """
    x, up = x.contiguous(), None if up is None else up.contiguous()
    if joined:
        x, up = x.chunk(2, dim=-1)
    out, size = x if overwrite and not joined else x.new_empty(x.shape), x.shape[-1]
    launch_with_pdl(activation_kernel, _grid(x), x, up, out, x.numel() // size, size, BLOCK, name, joined, on=pdl)
    return out


def activation_gradients(
    name: str, x: Tensor, up: Tensor | None, grad_out: Tensor, *, overwrite: bool, joined: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Of `x` and of `up`. With `overwrite` they take the places of those two."""
    x, up, size = x.contiguous(), None if up is None else up.contiguous(), grad_out.shape[-1]
    grads = (x, up) if overwrite else (torch.empty_like(x), None if up is None else torch.empty_like(up))
    (x, up), (grad_x, grad_up) = (pair[0].chunk(2, dim=-1) if joined else pair for pair in ((x, up), grads))
    tensors = x, up, grad_out.contiguous(), grad_x, grad_up
    launch(activation_gradient_kernel, _grid(x), *tensors, x.numel() // size, size, BLOCK, name, joined)
    return grads
