"""Flash decoding over FP8 pages. Both products run on the FP8 tensor cores, so no cached element is converted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...integers import cdiv, next_power_of_two
from ..attention.block_utils import LOG2_E
from ..attention.forward import LOWEST_SCORE
from ..attention.paged import MAX_SPLITS, bounded, merged, own_keys, own_pairs, split_outputs, store_split
from ..configs import fp8_decode_tile
from ..devices import multiprocessors
from ..launch import launch_with_pdl, pdl_wait, resolve
from .rounding import page_of, scale_for, to_codes

# A page's largest weight is 2 to this power, which e4m3 holds exactly.
TOP_EXPONENT = tl.constexpr(8.0)


@triton.jit
def _times(cached, x):
    """`x` is split into a high and a low e4m3 term, which together keep about as many bits as bf16."""
    return tl.dot(cached, x[1], tl.dot(cached, x[0]))


@triton.jit
def _two_terms(x):
    high = to_codes(x)
    return high, to_codes(x - high.to(tl.float32))


@triton.jit(do_not_specialize=["queries", "splits", "left"])
def fp8_decode_kernel(
    Q,
    K,
    V,
    Table,
    Lengths,
    Out,
    Lse,
    queries,
    splits,
    left,
    softmax_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Programs divide the work as in `decode_kernel`, and visit a page a step. Every code in a pool is finite.

    A value's scale joins its weight. Each page's weights are rounded against that page's largest, so that many small
    ones do not vanish beside an earlier large one, and its product is added up in fp32, outside the tensor cores.
    """
    row, split, kv_head, query, head = own_pairs(splits, KV_HEADS, GROUP, ROWS)
    channels, steps = tl.arange(0, WIDTH), tl.arange(0, PAGE)
    in_head = (channels < HEAD_DIM) | (HEAD_DIM == WIDTH)
    k_pool, v_pool = resolve(K, tl.float8e4nv), resolve(V, tl.float8e4nv)
    pages = resolve(Table, tl.int32) + row * tl.load(Table + 1)
    length = tl.load(Lengths + row).to(tl.int32)
    _, begin, end = own_keys(length, queries, left, split, splits, PAGE)
    last_seen = length - queries + query
    page = tl.load(pages + begin // PAGE, mask=begin < end, other=0)
    pdl_wait(PDL)

    pair = (row.to(tl.int64) * queries + query) * (KV_HEADS * GROUP) + head
    is_pair = (query < queries)[:, None] & in_head[None, :]
    q = tl.load(Q + pair[:, None] * HEAD_DIM + channels[None, :], mask=is_pair, other=0.0).to(tl.float32)
    q_scales = scale_for(tl.max(tl.abs(q), 1), None)
    q_terms = _two_terms((q / q_scales[:, None]).T)
    q_scales *= softmax_scale * LOG2_E
    top = tl.full([ROWS], LOWEST_SCORE, tl.float32)
    totals = tl.zeros([PAGE, ROWS], tl.float32)
    out = tl.zeros([WIDTH, ROWS], tl.float32)
    for first in tl.range(begin, end, PAGE, num_stages=STAGES):
        keys, key_scales = page_of(k_pool, page, kv_head, KV_HEADS, HEAD_DIM, PAGE)
        values, value_scales = page_of(v_pool, page, kv_head, KV_HEADS, HEAD_DIM, PAGE)
        page = tl.load(pages + first // PAGE + 1, mask=first + PAGE < end, other=0)
        k = tl.load(keys + steps[:, None] * HEAD_DIM + channels[None, :], mask=in_head[None, :], other=0.0)
        v = tl.load(values + channels[:, None] * PAGE + steps[None, :], mask=in_head[:, None], other=0.0)
        k_scales, v_scales = tl.load(key_scales + steps)[:, None], tl.load(value_scales + steps)[:, None]
        columns = (first + steps)[:, None]
        seen = (columns >= (last_seen - left)[None, :]) & (columns <= last_seen[None, :])
        scores = tl.where(seen, _times(k, q_terms) * k_scales * q_scales[None, :] + tl.log2(v_scales), float("-inf"))
        page_top = tl.maximum(tl.max(scores, 0), LOWEST_SCORE) - TOP_EXPONENT
        weights = tl.exp2(scores - page_top[None, :])
        new_top = tl.maximum(top, page_top)
        shrink, share = tl.exp2(top - new_top)[None, :], tl.exp2(page_top - new_top)[None, :]
        out = out * shrink + _times(v, _two_terms(weights)) * share
        totals = totals * shrink + tl.where(seen, weights * (1.0 / v_scales), 0.0) * share
        top = new_top
    store_split(Out, Lse, pair * splits + split, query < queries, out, top, totals, HEAD_DIM)


def fp8_splits_to_fill(device: torch.device, programs: int) -> int:
    """A multiprocessor holds four programs."""
    return max(1, min(4 * multiprocessors(device) // programs, MAX_SPLITS))


def fp8_decode(
    q: Tensor,
    pools: tuple[Tensor, Tensor],
    table: Tensor,
    lengths: Tensor,
    kv_heads: int,
    page_size: int,
    left: int,
    softmax_scale: float,
    splits: int,
) -> Tensor:
    """Causal attention for q of `(rows, queries, heads, head_dim)`. `pools` and `table` are addresses, as in `Keys`."""
    assert table.dtype == torch.int64
    q = q.contiguous()
    rows, queries, heads, head_dim = q.shape
    group, width, splits = heads // kv_heads, max(next_power_of_two(head_dim), 32), min(splits, MAX_SPLITS)
    tile = fp8_decode_tile(q.device, width, queries * group)
    parts, lse = split_outputs(q, splits)
    launch_with_pdl(
        fp8_decode_kernel,
        (rows * splits * kv_heads, cdiv(queries * group, tile.rows)),
        *(q, *pools, table, lengths, parts, lse, queries, splits, bounded(left), softmax_scale),
        *(kv_heads, group, head_dim, width, page_size, tile.rows, tile.stages),
        num_warps=tile.warps,
    )
    return merged(q, parts, lse)
