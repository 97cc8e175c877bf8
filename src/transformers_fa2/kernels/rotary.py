"""Rotary position embedding, in fp32. Each channel is mixed with its partner in the other half of the rotary part."""

import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from .launch import launch

TILE = 1024


@triton.jit
def partners_of(ROTARY_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """A row with each channel's partner. One that does not rotate is its own."""
    channels = tl.arange(0, WIDTH)
    half: tl.constexpr = ROTARY_DIM // 2
    partners = tl.where(channels < half, channels + half, tl.where(channels < ROTARY_DIM, channels - half, channels))
    run: tl.constexpr = half & -half  # they come in aligned runs of this many, which makes for vector loads
    return tl.max_contiguous(tl.multiple_of(partners, run), run)[None, :]


@triton.jit
def load_factors(cos_rows, sin_rows, channels, partners, ROTARY_DIM: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """What multiplies a channel, and what multiplies its partner."""
    rotates = channels < ROTARY_DIM
    cos = tl.load(cos_rows + channels, mask=rotates, other=1.0).to(tl.float32)
    sin = tl.load(sin_rows + (partners if TRANSPOSED else channels), mask=rotates, other=0.0).to(tl.float32)
    sin = tl.where(channels < ROTARY_DIM // 2, -sin, sin)
    return cos, -sin if TRANSPOSED else sin


@triton.jit(do_not_specialize=["tokens", "table_tokens"])
def rotate_kernel(
    X,
    Out,
    Cos,
    Sin,
    tokens,
    table_tokens,
    token_stride,
    head_stride,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """A program owns `ROWS` consecutive heads, of one token or of several."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = rows // HEADS
    channels, partners = tl.arange(0, WIDTH)[None, :], partners_of(ROTARY_DIM, WIDTH)
    mask = (token < tokens) & (channels < HEAD_DIM)
    place = (token.to(tl.int32) % table_tokens).to(tl.int64) * ROTARY_DIM
    cos, sin = load_factors(Cos + place, Sin + place, channels, partners, ROTARY_DIM, TRANSPOSED)
    heads = X + token * token_stride + rows % HEADS * head_stride
    x = tl.load(heads + channels, mask=mask).to(tl.float32)
    partner = tl.load(heads + partners, mask=mask & (channels < ROTARY_DIM), other=0.0).to(tl.float32)
    tl.store(Out + rows * HEAD_DIM + channels, (x * cos + partner * sin).to(Out.dtype.element_ty), mask=mask)


def rotate(states: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False) -> Tensor:
    """`(batch, length, heads, head_dim)` by `(batch or 1, length, rotary_dim)`. `transposed` is for gradients."""
    out, x = states.new_empty(states.shape), states.flatten(0, 1)
    x = x if x.stride(2) == 1 else x.contiguous()
    tokens, heads, head_dim = x.shape
    width = next_power_of_two(head_dim)
    rows = max(TILE // width, 1)
    launch(
        *(rotate_kernel, (cdiv(tokens * heads, rows),), x, out, cos.contiguous(), sin.contiguous()),
        *(tokens, cos.shape[0] * cos.shape[1], x.stride(0) if tokens > 1 else 0, x.stride(1) if heads > 1 else 0),
        *(heads, head_dim, cos.shape[2], width, rows, transposed),
    )
    return out
