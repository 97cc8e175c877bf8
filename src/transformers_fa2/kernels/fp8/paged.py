"""Attention to FP8 pages. Both products run on the FP8 tensor cores, so no cached element is converted."""

import triton
import triton.language as tl

from ..attention.block_utils import head_start, tile_width
from ..attention.scoring import LOWEST_SCORE, add_alibi, alibi_slope, cap_scores, exponent_scale
from ..attention.splits import own_keys, own_queries, own_split, store_split
from ..launch import pdl_wait, resolve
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


@triton.jit(do_not_specialize=["table_stride", "capacity", "rows", "queries", "splits", "left", "right"])
def fp8_paged_kernel(
    Q,
    K,
    V,
    Table,
    Lengths,
    cu_seqlens_q,
    Out,
    Lse,
    scoring,
    q_strides,
    table_stride,
    capacity,
    rows,
    queries,
    splits,
    left,
    right,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Programs divide the work as in `paged_kernel`, and visit a page a step. Every code in a pool is finite.

    A value's scale joins its weight. Each page's weights are rounded against that page's largest, so that many small
    ones do not vanish beside an earlier large one, and its product is added up in fp32, outside the tensor cores.
    """
    WIDTH: tl.constexpr = 32 if HEAD_DIM < 32 else tile_width(HEAD_DIM)  # an FP8 product takes at least 32 channels
    INDIRECT: tl.constexpr = K.dtype.element_ty == tl.int64
    slot, split, kv_head = own_split(splits, KV_HEADS)
    channels, steps = tl.arange(0, WIDTH), tl.arange(0, PAGE)
    in_head = (channels < HEAD_DIM) | (HEAD_DIM == WIDTH)
    pdl_wait(PDL and not INDIRECT)
    k_pool, v_pool = resolve(K, tl.float8e4nv), resolve(V, tl.float8e4nv)
    row, start, length, pairs, query_range = own_queries(slot, cu_seqlens_q, Lengths, rows, queries, GROUP, ROWS)
    query, head = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    _, end_query, query_count = query_range
    length = tl.minimum(length, capacity)
    _, begin, end = own_keys(0, length, query_range, left, right, split, splits, PAGE)
    place = length - query_count + query
    first_seen, last_seen = tl.maximum(place - left, 0), tl.minimum(place + right, length - 1)
    pages = resolve(Table, tl.int32) + row.to(tl.int64) * (tl.load(Table + 1) if INDIRECT else table_stride)
    page = tl.load(pages + begin // PAGE, mask=begin < end, other=0)
    pdl_wait(PDL and INDIRECT)

    batch, is_pair = row if cu_seqlens_q is None else row * 0, query < end_query
    q_rows = head_start(Q, q_strides, batch, start + query, head)
    q = tl.load(q_rows[:, None] + channels[None, :], mask=is_pair[:, None] & in_head[None, :], other=0.0).to(tl.float32)
    q_scales = scale_for(tl.max(tl.abs(q), 1), None)
    q_terms = _two_terms((q / q_scales[:, None]).T)
    scale = exponent_scale(scoring)
    slope = alibi_slope(scoring, row, rows, head[None, :], KV_HEADS * GROUP)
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
        scores = cap_scores(_times(k, q_terms) * k_scales * q_scales[None, :], scoring)
        scores = add_alibi(scores, scoring, slope, place[None, :] - columns)
        seen = (columns >= first_seen[None, :]) & (columns <= last_seen[None, :])
        scores = tl.where(seen, scores * scale + tl.log2(v_scales), float("-inf"))
        page_top = tl.maximum(tl.max(scores, 0), LOWEST_SCORE) - TOP_EXPONENT
        weights = tl.exp2(scores - page_top[None, :])
        new_top = tl.maximum(top, page_top)
        shrink, share = tl.exp2(top - new_top)[None, :], tl.exp2(page_top - new_top)[None, :]
        out = out * shrink + _times(v, _two_terms(weights)) * share
        totals = totals * shrink + tl.where(seen, weights * (1.0 / v_scales), 0.0) * share
        top = new_top

    index = ((batch.to(tl.int64) * queries + start + query) * (KV_HEADS * GROUP) + head) * splits + split
    has_sink = (split == 0) & (first_seen <= last_seen)
    store_split(Out, Lse, index, is_pair, (out, top, totals), scoring, head, has_sink, HEAD_DIM)
