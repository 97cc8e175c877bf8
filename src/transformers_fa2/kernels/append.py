"""From the projections to the cache in one pass: the norms of queries and keys, RoPE, and the append."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from . import NO_NORM, Norm
from .attention.block_utils import tile_width
from .fp8.rounding import page_of, scale_for, to_codes
from .launch import launch_with_pdl, pdl_wait, resolve
from .norm import load_scale
from .rotary import load_factors, partners_of


class Fp8Cache(NamedTuple):
    """What is in FP8 about the keys and values."""

    page_size: int = 0  # of an FP8 pool, and 0 for a 16-bit one
    rounds: bool = False  # whether attention sees them rounded, wherever it reads them
    static: tuple[Tensor | None, Tensor | None] = None, None  # the two scales; else each token's head has its own


@triton.jit
def _normed(x, partner, token, heads, mask, partners, Weight, Bias, eps, HEAD_DIM: tl.constexpr, NORM: tl.constexpr):
    """Normalise a column of heads, and the same with each channel's partner in its place.

    `token` is the address of the token's first head and the stride between heads. `NORM` says how many heads are
    normalised together, whether they are centered, and whether the weight has a unit offset.
    """
    SPAN: tl.constexpr = NORM[0]
    CENTERED: tl.constexpr = NORM[1]
    UNIT_OFFSET: tl.constexpr = NORM[2]
    channels = tl.arange(0, x.shape[1])[None, :]
    first_weight = 0 if SPAN == 1 else heads * HEAD_DIM
    if SPAN == 1:
        if CENTERED:
            mean = tl.sum(x, 1, keep_dims=True) / HEAD_DIM
            x, partner = tl.where(mask, x - mean, 0.0), partner - mean
        squares, is_weight = tl.sum(x * x, 1, keep_dims=True), channels < HEAD_DIM
    else:
        every_head = tl.arange(0, tile_width(SPAN))[:, None]
        in_span = (every_head < SPAN) & (channels < HEAD_DIM)
        spanned = tl.load(token[0] + every_head * token[1] + channels, mask=in_span, other=0.0).to(tl.float32)
        squares, is_weight = tl.sum(spanned * spanned), mask
    factor = tl.rsqrt(squares / (SPAN * HEAD_DIM) + eps)
    x *= factor * load_scale(Weight + first_weight + channels, is_weight, UNIT_OFFSET)
    partner *= factor * load_scale(Weight + first_weight + partners, is_weight, UNIT_OFFSET)
    if Bias is not None:
        x += tl.load(Bias + first_weight + channels, mask=is_weight)
        partner += tl.load(Bias + first_weight + partners, mask=is_weight)
    return x, partner


@triton.jit
def _rotated(token, heads, mask, Weight, Bias, eps, rotation, HEAD_DIM: tl.constexpr, NORM: tl.constexpr):
    """Load, normalise and rotate a column of heads. `rotation` has the channels, their partners, cos and sin."""
    channels, partners, cos, sin = rotation
    starts = token[0] + heads * token[1]
    x = tl.load(starts + channels, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(starts + partners, mask=mask, other=0.0).to(tl.float32)
    if Weight is not None:
        x, partner = _normed(x, partner, token, heads, mask, partners, Weight, Bias, eps, HEAD_DIM, NORM)
    return (x * cos + partner * sin).to(starts.dtype.element_ty)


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
    Q_NORM: tl.constexpr,
    K_NORM: tl.constexpr,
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
    channels = tl.arange(0, WIDTH)[None, :]
    slot = tl.load(Slots + token)
    stored_type: tl.constexpr = tl.float8e4nv if FP8_PAGE else K.dtype.element_ty
    k_pool, v_pool = resolve(KPool, stored_type), resolve(VPool, stored_type)
    pdl_wait(PDL)
    if Cos is None:
        partners, cos, sin = channels, 1.0, 0.0
    else:
        partners = partners_of(ROTARY_DIM, WIDTH)
        cos, sin = load_factors(Cos + token * ROTARY_DIM, Sin + token * ROTARY_DIM, channels, partners, ROTARY_DIM)

    heads = first_head + tl.arange(0, KV_BLOCK)[:, None]
    mask = (heads < KV_HEADS) & (channels < HEAD_DIM)
    q_heads = first_head * GROUP + tl.arange(0, Q_BLOCK)[:, None]
    q_mask = (q_heads < tl.minimum(first_head + KV_BLOCK, KV_HEADS) * GROUP) & (channels < HEAD_DIM)
    v = tl.load(V + token * v_strides[0] + heads * v_strides[1] + channels, mask=mask)
    keys, queries = (K + token * k_strides[0], k_strides[1]), (Q + token * q_strides[0], q_strides[1])
    rotation = channels, partners, cos, sin
    k = _rotated(keys, heads, mask, KWeight, KBias, eps, rotation, HEAD_DIM, K_NORM)
    q = _rotated(queries, q_heads, q_mask, QWeight, QBias, eps, rotation, HEAD_DIM, Q_NORM)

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


def can_fuse_norms(norms: tuple[Norm, Norm], head_dim: int) -> bool:
    """Whether `rotate_append` takes these norms of queries and keys. Only an RMSNorm may span several heads."""
    return norms[0].eps == norms[1].eps and all(len(norm.weight) == head_dim or not norm.centered for norm in norms)


def rotate_append(
    states: tuple[Tensor, ...],
    rotary: tuple[Tensor, Tensor] | None,
    norms: tuple[Norm, Norm] | None,
    pools: tuple[Tensor, Tensor],
    slots: Tensor,
    fp8: Fp8Cache,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated queries and keys and the values, and write the keys and values to their slots.

    Args:
        states: q, k and v, each `(tokens, heads, head_dim)` with contiguous channels.
        rotary: cos and sin, contiguous `(tokens, rotary_dim)`, or None for a layer without RoPE.
        norms: Of q and of k. Each has a weight for one head, or for all heads, which it then normalises together.
        pools: For keys and for values, as `cache.pool` lays them out, or their addresses.
        slots: `(tokens,)` in int64, from the host.
    """
    q, k, v = states
    tokens, kv_heads, head_dim = k.shape
    group = q.shape[1] // kv_heads
    kv_block = min(next_power_of_two(kv_heads), max(8 // next_power_of_two(group), 1))
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    v_out = v.new_empty(v.shape) if fp8.rounds else None
    q_norm, k_norm = norms or (NO_NORM, NO_NORM)
    forms = [(it.weight.shape[0] // head_dim, it.centered, it.unit_offset) for it in norms] if norms else [None, None]
    rotary_dim = 0 if rotary is None else rotary[0].shape[1]
    launch_with_pdl(
        rotate_append_kernel,
        (tokens * cdiv(kv_heads, kv_block),),
        q,
        *(k, v, q_out, k_out, v_out, *pools, slots, *(rotary or (None, None)), *q_norm[:2], *k_norm[:2], *fp8.static),
        *((tensor.stride(0) if tokens > 1 else 0, tensor.stride(1)) for tensor in states),
        *(q_norm[2], *forms, kv_heads, group, head_dim, rotary_dim, next_power_of_two(head_dim), kv_block),
        *(next_power_of_two(kv_block * group), fp8.page_size),
        num_warps=2,
    )
    return q_out, k_out, v if v_out is None else v_out
