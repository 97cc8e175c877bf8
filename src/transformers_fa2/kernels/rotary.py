"""From the projections to the cache in one pass: the norms of queries and keys, RoPE, and the append."""

import triton
import triton.language as tl
from torch import Tensor

from .chaining import join_chain, launch, power_of_two, resolve

# A LayerNorm's weight and bias.
HeadNorm = tuple[Tensor, Tensor] | tuple[None, None]


@triton.jit
def _rotated(heads, mask, Weight, Bias, eps, cos, sin, channels, partners, HEAD_DIM: tl.constexpr):
    """`heads` holds a column of pointers. `sin` is negated in the first half, and 0 past the rotary channels."""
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
def rotate_append_kernel(
    Q,
    K,
    V,
    QOut,
    KOut,
    KPool,
    VPool,
    Slots,
    Cos,
    Sin,
    QWeight,
    QBias,
    KWeight,
    KBias,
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
    CHAINED: tl.constexpr,
):
    """A program owns `KV_BLOCK` KV heads of one token, and their query heads. A slot of -1 is not stored."""
    blocks: tl.constexpr = (KV_HEADS + KV_BLOCK - 1) // KV_BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first_head = tl.program_id(0) % blocks * KV_BLOCK
    channels = tl.arange(0, WIDTH)[None, :]
    half: tl.constexpr = ROTARY_DIM // 2
    rotates = channels < ROTARY_DIM
    partners = tl.where(channels < half, channels + half, tl.where(rotates, channels - half, channels))
    slot = tl.load(Slots + token)
    k_pool, v_pool = resolve(KPool, K.dtype.element_ty), resolve(VPool, K.dtype.element_ty)
    join_chain(CHAINED)
    cos = tl.load(Cos + token * ROTARY_DIM + channels, mask=rotates, other=1.0).to(tl.float32)
    sin = tl.load(Sin + token * ROTARY_DIM + channels, mask=rotates, other=0.0).to(tl.float32)
    sin = tl.where(channels < half, -sin, sin)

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
    tl.store(KOut + (token * KV_HEADS + heads) * HEAD_DIM + channels, k, mask=mask)
    stored = (slot * KV_HEADS + heads) * HEAD_DIM + channels
    tl.store(k_pool + stored, k, mask=mask & (stored >= 0))
    tl.store(v_pool + stored, v, mask=mask & (stored >= 0))


def rotate_append(
    states: tuple[Tensor, ...],
    rotary: tuple[Tensor, Tensor],
    norms: tuple[HeadNorm, HeadNorm],
    eps: float,
    pools: tuple[Tensor, Tensor],
    slots: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the rotated queries and keys, and write the keys and values to their slots.

    Args:
        states: q, k and v, each `(tokens, heads, head_dim)` with contiguous channels.
        rotary: cos and sin, contiguous `(tokens, rotary_dim)`.
        pools: Contiguous `(slots, kv_heads, head_dim)` for keys and for values, or their addresses.
        slots: `(tokens,)` in int64, from the host.
    """
    q, k, _ = states
    tokens, kv_heads, head_dim = k.shape
    group = q.shape[1] // kv_heads
    kv_block = min(power_of_two(kv_heads), max(8 // power_of_two(group), 1))
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    launch(
        rotate_append_kernel,
        (tokens * -(-kv_heads // kv_block),),
        *(*states, q_out, k_out, *pools, slots, *rotary, *norms[0], *norms[1]),
        *((tensor.stride(0) if tokens > 1 else 0, tensor.stride(1)) for tensor in states),
        *(eps, kv_heads, group, head_dim, rotary[0].shape[1], power_of_two(head_dim), kv_block),
        power_of_two(kv_block * group),
        num_warps=2,
    )
    return q_out, k_out
