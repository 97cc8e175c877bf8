"""What comes before and after a product on the FP8 tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...integers import cdiv, next_power_of_two
from .. import NO_NORM, Norm
from ..activation import activate
from ..launch import launch, launch_with_pdl, pdl_wait
from ..norm import load_scale, standardized, warps_for
from .rounding import scale_for, to_codes

BLOCK_CHANNELS = 1024


@triton.jit
def quantize_kernel(
    X,
    Up,
    Weight,
    Bias,
    Static,
    Codes,
    Scales,
    eps,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns one token."""
    channels = tl.arange(0, WIDTH)
    mask = channels < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + channels
    if Weight is not None:
        weight = load_scale(Weight + channels, mask, UNIT_OFFSET)
        bias = 0.0 if Bias is None else tl.load(Bias + channels, mask=mask, other=0.0)
    pdl_wait(PDL)
    x = activate(tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32), ACTIVATION)
    if Up is not None:
        x *= tl.load(Up + offsets, mask=mask, other=0.0).to(tl.float32)
    if Weight is not None:
        x = standardized(x, mask, eps, SIZE, CENTERED)[0] * weight + bias
    scale = scale_for(tl.max(tl.abs(x)), Static)
    tl.store(Codes + offsets, to_codes(x * (1.0 / scale)), mask=mask)
    tl.store(Scales + tl.program_id(0), scale)


@triton.jit
def add_scaled_kernel(
    Sums, XScales, WeightScales, Bias, Out, multiplier, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """A program owns `BLOCK` channels of one token."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = channels < SIZE
    scales = tl.load(WeightScales + channels, mask=mask)
    bias = 0.0 if Bias is None else tl.load(Bias + channels, mask=mask).to(tl.float32)
    pdl_wait(PDL)
    y = tl.load(Sums + token * SIZE + channels, mask=mask) * scales * tl.load(XScales + token) + bias
    out = Out + token * SIZE + channels
    tl.store(out, (y * multiplier + tl.load(out, mask=mask).to(tl.float32)).to(Out.dtype.element_ty), mask=mask)


@triton.jit
def expand_kernel(Codes, Scales, Out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns `BLOCK` channels of one row."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(Codes + row * SIZE + channels, mask=channels < SIZE).to(tl.float32) * tl.load(Scales + row)
    tl.store(Out + row * SIZE + channels, values.to(Out.dtype.element_ty), mask=channels < SIZE)


def quantize(
    x: Tensor,
    static: Tensor | None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The codes and the `(tokens, 1)` scales of `norm(x)`, or of `activation(x) * up`, for `(tokens, size)`."""
    x, up = x.contiguous(), None if up is None else up.contiguous()
    codes, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((len(x), 1), dtype=torch.float32)
    weight, bias, eps, centered, unit_offset = norm or NO_NORM
    width = next_power_of_two(x.shape[1])
    launch_with_pdl(
        *(quantize_kernel, (len(x),), x, up, weight, bias, static, codes, scales, eps),
        *(x.shape[1], width, centered, unit_offset, activation),
        num_warps=warps_for(width),
    )
    return codes, scales


def expand(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of `(rows, size)` codes with `(rows, 1)` scales."""
    out = codes.new_empty(codes.shape, dtype=dtype)
    grid = (len(out) * cdiv(out.shape[1], BLOCK_CHANNELS),)
    launch(expand_kernel, grid, codes.contiguous(), scales.contiguous(), out, out.shape[1], BLOCK_CHANNELS)
    return out


def add_scaled(
    out: Tensor, sums: Tensor, x_scales: Tensor, weight_scales: Tensor, bias: Tensor | None, multiplier: float = 1.0
) -> Tensor:
    """Scale a product of codes, and add it to `out` in place. Both are contiguous `(tokens, size)`."""
    grid = (len(out) * cdiv(out.shape[1], BLOCK_CHANNELS),)
    launch_with_pdl(
        add_scaled_kernel, grid, sums, x_scales, weight_scales, bias, out, multiplier, out.shape[1], BLOCK_CHANNELS
    )
    return out
