"""From the projections to the cache in one pass: the norms of queries and keys, RoPE, and the append."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from .fp8.rounding import page_of, scale_for, to_codes
from .launch import launch_with_pdl, pdl_wait, resolve
from .rotary import load_factors, partners_of

# A LayerNorm's weight and bias.
HeadNorm = tuple[Tensor, Tensor] | tuple[None, None]


class Fp8Cache(NamedTuple):
    """What is in FP8 about the keys and values."""

    page_size: int = 0  # of an FP8 pool, and 0 for a 16-bit one
    rounds: bool = False  # whether attention sees them rounded, wherever it reads them
    static: tuple[Tensor | None, Tensor | None] = None, None  # the two scales; else each token's head has its own


@triton.jit
def _rotated(heads, mask, Weight, Bias, eps, cos, sin, channels, partners, HEAD_DIM: tl.constexpr):
    """`heads` holds a column of pointers, and `cos` and `sin` are from `load_factors`."""
    x = tl.load(heads + channels, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(heads + partners, mask=mask, other=0.0).to(tl.float32)
    if Weight is not None:
        in_head = channels < HEAD_DIM
        mean = tl.sum(x, 1, keep_dims=True) / HEAD_DIM
        x = tl.where(in_head, x - mean, 0.0)
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        x = x * factor * tl.load(Weight + channels, mask=in_head) + tl.load(Bias + channels, mask=in_head)
        partner = (partner - mean) * factor * tl.load(Weight + partners, mask=in_head)
        partner += tl.load(Bias + partners, mask=in_head)
    return (x * cos + partner * sin).to(heads.dtype.element_ty)


@triton.jit
def _quantized(x, Static):
    """Codes and scales for a column of heads. The codes are finite, and a NaN goes into the scale."""
    x = x.to(tl.float32)
    scales = scale_for(tl.max(tl.abs(x), 1, keep_dims=True), Static) + tl.sum(x * 0.0, 1, keep_dims=True)
    return to_codes(tl.where(scales == scales, x / scales, 0.0)), scales


@triton.jit
def rotate_append_kernel(
    Q,
    K,
    V,
    QOut,
    KOut,
    VOut,
    KPool,
    VPool,
    Slots,
    Cos,
    Sin,
    QWeight,
    QBias,
    KWeight,
    KBias,
    KScale,
    VScale,
    q_strides,
    k_strides,
    v_strides,
    eps,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    Q_BLOCK: tl.constexpr,
    FP8_PAGE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns `KV_BLOCK` KV heads of one token, and their query heads. A slot of -1 is not stored.

    With `VOut`, the keys and values go on as FP8 would hold them.
    """
    blocks: tl.constexpr = (KV_HEADS + KV_BLOCK - 1) // KV_BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first_head = tl.program_id(0) % blocks * KV_BLOCK
    channels, partners = tl.arange(0, WIDTH)[None, :], partners_of(ROTARY_DIM, WIDTH)
    slot = tl.load(Slots + token)
    stored_type: tl.constexpr = tl.float8e4nv if FP8_PAGE else K.dtype.element_ty
    k_pool, v_pool = resolve(KPool, stored_type), resolve(VPool, stored_type)
    pdl_wait(PDL)
    cos, sin = load_factors(Cos + token * ROTARY_DIM, Sin + token * ROTARY_DIM, channels, partners, ROTARY_DIM)

    heads = first_head + tl.arange(0, KV_BLOCK)[:, None]
    mask = (heads < KV_HEADS) & (channels < HEAD_DIM)
    q_heads = first_head * GROUP + tl.arange(0, Q_BLOCK)[:, None]
    q_mask = (q_heads < tl.minimum(first_head + KV_BLOCK, KV_HEADS) * GROUP) & (channels < HEAD_DIM)
    v = tl.load(V + token * v_strides[0] + heads * v_strides[1] + channels, mask=mask)
    keys = K + token * k_strides[0] + heads * k_strides[1]
    queries = Q + token * q_strides[0] + q_heads * q_strides[1]
    k = _rotated(keys, mask, KWeight, KBias, eps, cos, sin, channels, partners, HEAD_DIM)
    q = _rotated(queries, q_mask, QWeight, QBias, eps, cos, sin, channels, partners, HEAD_DIM)

    tl.store(QOut + (token * KV_HEADS * GROUP + q_heads) * HEAD_DIM + channels, q, mask=q_mask)
    passed_on = (token * KV_HEADS + heads) * HEAD_DIM + channels
    if FP8_PAGE or VOut is not None:
        k_codes, k_scales = _quantized(k, KScale)
        v_codes, v_scales = _quantized(v, VScale)
    if VOut is not None:
        k, v = (k_codes.to(tl.float32) * k_scales).to(k.dtype), (v_codes.to(tl.float32) * v_scales).to(v.dtype)
        tl.store(VOut + passed_on, v, mask=mask)
    tl.store(KOut + passed_on, k, mask=mask)
    if slot >= 0:
        if FP8_PAGE:
            place = slot % FP8_PAGE
            key_page, key_scales = page_of(k_pool, slot // FP8_PAGE, heads, KV_HEADS, HEAD_DIM, FP8_PAGE)
            value_page, value_scales = page_of(v_pool, slot // FP8_PAGE, heads, KV_HEADS, HEAD_DIM, FP8_PAGE)
            tl.store(key_page + place * HEAD_DIM + channels, k_codes, mask=mask)
            tl.store(value_page + channels * FP8_PAGE + place, v_codes, mask=mask)
            tl.store(key_scales + place, k_scales, mask=heads < KV_HEADS)
            tl.store(value_scales + place, v_scales, mask=heads < KV_HEADS)
        else:
            stored = (slot * KV_HEADS + heads) * HEAD_DIM + channels
            tl.store(k_pool + stored, k, mask=mask)
            tl.store(v_pool + stored, v, mask=mask)


def rotate_append(
    states: tuple[Tensor, ...],
    rotary: tuple[Tensor, Tensor],
    norms: tuple[HeadNorm, HeadNorm],
    eps: float,
    pools: tuple[Tensor, Tensor],
    slots: Tensor,
    fp8: Fp8Cache,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated queries and keys and the values, and write the keys and values to their slots.

    Args:
        states: q, k and v, each `(tokens, heads, head_dim)` with contiguous channels.
        rotary: cos and sin, contiguous `(tokens, rotary_dim)`.
        pools: For keys and for values, as `cache.pool` lays them out, or their addresses.
        slots: `(tokens,)` in int64, from the host.
    """
    q, k, v = states
    tokens, kv_heads, head_dim = k.shape
    group = q.shape[1] // kv_heads
    kv_block = min(next_power_of_two(kv_heads), max(8 // next_power_of_two(group), 1))
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    v_out = v.new_empty(v.shape) if fp8.rounds else None
    launch_with_pdl(
        rotate_append_kernel,
        (tokens * cdiv(kv_heads, kv_block),),
        q,
        *(k, v, q_out, k_out, v_out, *pools, slots, *rotary, *norms[0], *norms[1], *fp8.static),
        *((tensor.stride(0) if tokens > 1 else 0, tensor.stride(1)) for tensor in states),
        *(eps, kv_heads, group, head_dim, rotary[0].shape[1], next_power_of_two(head_dim), kv_block),
        *(next_power_of_two(kv_block * group), fp8.page_size),
        num_warps=2,
    )
    return q_out, k_out, v if v_out is None else v_out
