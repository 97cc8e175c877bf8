"""Norms and activations, forward only. Each reads its input once and computes in fp32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chaining import join_chain, launch, power_of_two

BLOCK_CHANNELS = 1024


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm, and otherwise RMSNorm


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION is None)
    return x


@triton.jit
def normalized(x, mask, weight, bias, eps, SIZE: tl.constexpr, CENTERED: tl.constexpr):
    """One token in fp32, with zeros outside `mask`."""
    if CENTERED:
        x = tl.where(mask, x - tl.sum(x) / SIZE, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight.to(tl.float32) + bias


@triton.jit
def norm_kernel(
    X, Weight, Bias, Out, eps, SIZE: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr, CHAINED: tl.constexpr
):
    """A program owns one token."""
    channels = tl.arange(0, WIDTH)
    mask = channels < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + channels
    weight = tl.load(Weight + channels, mask=mask)
    bias = 0.0 if Bias is None else tl.load(Bias + channels, mask=mask)
    join_chain(CHAINED)
    x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
    x = normalized(x, mask, weight, bias, eps, SIZE, CENTERED)
    tl.store(Out + offsets, x.to(Out.dtype.element_ty), mask=mask)


@triton.jit
def activation_kernel(X, Up, SIZE: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, CHAINED: tl.constexpr):
    """A program owns `BLOCK` channels of one token, and overwrites them."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    offsets = (tl.program_id(0) // blocks).to(tl.int64) * SIZE + channels
    join_chain(CHAINED)
    x = activate(tl.load(X + offsets, mask=channels < SIZE).to(tl.float32), ACTIVATION)
    if Up is not None:
        x *= tl.load(Up + offsets, mask=channels < SIZE).to(tl.float32)
    tl.store(X + offsets, x.to(X.dtype.element_ty), mask=channels < SIZE)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    """LayerNorm, or if not `centered` RMSNorm, of `(tokens, size)`."""
    x = x.contiguous()
    out = torch.empty_like(x)
    width = power_of_two(x.shape[1])
    warps = min(max(width // 512, 1), 16)
    launch(norm_kernel, (len(x),), x, weight, bias, out, eps, x.shape[1], width, centered, num_warps=warps)
    return out


def activation(name: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    """`name(x) * up` for `(tokens, size)`. It overwrites a contiguous `x`."""
    x, up = x.contiguous(), None if up is None else up.contiguous()
    launch(activation_kernel, (len(x) * -(-x.shape[1] // BLOCK_CHANNELS),), x, up, x.shape[1], BLOCK_CHANNELS, name)
    return x
