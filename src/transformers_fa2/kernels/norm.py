"""RMSNorm and LayerNorm over the last dimension. Each kernel reads its inputs once, and works in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from . import Norm
from .devices import multiprocessors
from .launch import launch, launch_with_pdl, pdl_wait

# A program takes as many narrow rows, such as heads, as make up this many elements.
LEAST_TILE = 1024


@triton.jit
def _mean(x, SIZE: tl.constexpr):
    return tl.sum(x, len(x.shape) - 1, keep_dims=True) / SIZE


@triton.jit
def standardized(x, mask, eps, SIZE: tl.constexpr, CENTERED: tl.constexpr):
    """Rows in fp32, with zeros outside `mask`, brought to a mean square of 1. Also the factor that did it."""
    if CENTERED:
        x = tl.where(mask, x - _mean(x, SIZE), 0.0)
    factor = tl.rsqrt(_mean(x * x, SIZE) + eps)
    return x * factor, factor


@triton.jit
def load_scale(weights, mask, UNIT_OFFSET: tl.constexpr):
    """What a norm with these weights multiplies by, in fp32."""
    scale = tl.load(weights, mask=mask, other=0.0).to(tl.float32)
    return scale + 1.0 if UNIT_OFFSET else scale


@triton.jit
def _tile(tile, rows, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row, channels = tile * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64), tl.arange(0, WIDTH)[None, :]
    return row * SIZE + channels, (row < rows) & (channels < SIZE)


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    X,
    Weight,
    Bias,
    Out,
    rows,
    eps,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CENTERED: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns `ROWS` rows."""
    offsets, mask = _tile(tl.program_id(0).to(tl.int64), rows, SIZE, WIDTH, ROWS)
    channels = tl.arange(0, WIDTH)[None, :]
    scale = load_scale(Weight + channels, channels < SIZE, UNIT_OFFSET)
    bias = 0.0 if Bias is None else tl.load(Bias + channels, mask=channels < SIZE)
    pdl_wait(PDL)
    x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
    if ADD:
        bias += tl.load(Out + offsets, mask=mask).to(tl.float32)
    x, _ = standardized(x, mask, eps, SIZE, CENTERED)
    tl.store(Out + offsets, (x * scale + bias).to(Out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def norm_gradient_kernel(
    X,
    Weight,
    GradOut,
    GradX,
    WeightSums,
    BiasSums,
    rows,
    eps,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CENTERED: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
):
    """The programs take tiles of `ROWS` rows in turn. Each sums its share of the parameters' gradients by itself."""
    channels = tl.arange(0, WIDTH)[None, :]
    scale = load_scale(Weight + channels, channels < SIZE, UNIT_OFFSET)
    weight_sums, bias_sums = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        offsets, mask = _tile(tile, rows, SIZE, WIDTH, ROWS)
        x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
        grad = tl.load(GradOut + offsets, mask=mask, other=0.0).to(tl.float32)
        x, factor = standardized(x, mask, eps, SIZE, CENTERED)
        weight_sums += tl.where(mask, grad * x, 0.0)
        bias_sums += grad
        grad *= scale
        shift = _mean(grad, SIZE) if CENTERED else 0.0
        grad = (grad - shift - x * _mean(grad * x, SIZE)) * factor
        tl.store(GradX + offsets, grad.to(GradX.dtype.element_ty), mask=mask)
    own = tl.program_id(0) * SIZE + channels
    if WeightSums is not None:
        tl.store(WeightSums + own, tl.sum(weight_sums, 0, keep_dims=True), mask=channels < SIZE)
    if BiasSums is not None:
        tl.store(BiasSums + own, tl.sum(bias_sums, 0, keep_dims=True), mask=channels < SIZE)


def warps_for(elements: int) -> int:
    """For a program that holds this many, a power of two."""
    return min(max(elements // 512, 1), 16)


def _tiling(x: Tensor) -> tuple[int, int, int, int]:
    """The rows, their size, and a tile's width and rows."""
    size = x.shape[-1]
    width = next_power_of_two(size)
    return x.numel() // size, size, width, max(LEAST_TILE // width, 1)


def normalize(x: Tensor, norm: Norm, dtype: torch.dtype, *, pdl: bool = False, add_to: Tensor | None = None) -> Tensor:
    """With `add_to`, a contiguous tensor of the same shape, the result is added to that in place."""
    x = x.contiguous()
    rows, size, width, tile_rows = _tiling(x)
    out = torch.empty_like(x, dtype=dtype) if add_to is None else add_to
    launch_with_pdl(
        *(norm_kernel, (cdiv(rows, tile_rows),), x, norm.weight, norm.bias, out, rows, norm.eps),
        *(size, width, tile_rows, norm.centered, norm.unit_offset, add_to is not None),
        on=pdl,
        num_warps=warps_for(width * tile_rows),
    )
    return out


def norm_gradients(x: Tensor, norm: Norm, grad_out: Tensor, needed: tuple[bool, bool]) -> list[Tensor | None]:
    """Of `x`, and where they are `needed`, in fp32, of the weight and the bias. The sums repeat exactly."""
    x = x.contiguous()
    rows, size, width, tile_rows = _tiling(x)
    programs, warps = cdiv(rows, tile_rows), warps_for(width * tile_rows)
    if any(needed):
        programs = min(programs, multiprocessors(x.device) * 32 // warps)
    grad_x = torch.empty_like(x)
    sums = [x.new_empty((programs, size), dtype=torch.float32) if is_needed else None for is_needed in needed]
    launch(
        norm_gradient_kernel,
        (programs,),
        x,
        *(norm.weight, grad_out.contiguous(), grad_x, *sums, rows, norm.eps),
        *(size, width, tile_rows, norm.centered, norm.unit_offset),
        num_warps=warps,
    )
    return [grad_x, *(None if shares is None else shares.sum(0) for shares in sums)]
