"""Attention to the pages of a KV cache, for decoding rows and for ragged queries. `splits.py` divides the work."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...integers import cdiv, next_power_of_two
from ..configs import fp8_paged_tile, paged_tile
from ..fp8.paged import fp8_paged_kernel
from ..launch import launch_with_pdl, pdl_wait, resolve
from . import Scoring, Window
from .block_utils import count_slots, head_start, tile_width
from .layout import Strides, aligned, bounded, strides
from .scoring import LOWEST_SCORE, add_alibi, alibi_slope, cap_scores, exponent_scale
from .splits import (
    MAX_SPLITS,
    merged,
    own_keys,
    own_queries,
    own_split,
    queries_per_slot,
    split_outputs,
    splits_to_fill,
    store_split,
)

# Splitting pays only while each split still reads this many keys.
KEYS_PER_SPLIT = 128


@triton.jit
def _by_pairs(left, right, sums, MANY_PAIRS: tl.constexpr):
    """`sums + left @ right`, whose columns are pairs. Many pairs become the tall side for the tensor cores."""
    return tl.dot(right.T, left.T, sums.T).T if MANY_PAIRS else tl.dot(left, right, sums)


@triton.jit(do_not_specialize=["table_stride", "capacity", "extra", "rows", "queries", "splits", "left", "right"])
def paged_kernel(
    Q,
    K,
    V,
    Table,
    Lengths,
    LeftPad,
    cu_seqlens_q,
    Out,
    Lse,
    scoring,
    q_strides,
    k_strides,
    v_strides,
    table_stride,
    capacity,
    extra,
    rows,
    queries,
    splits,
    left,
    right,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns one split of one KV head's keys in one batch row, for `ROWS` of its (query, head) pairs.

    `PAGE` is 0 where a row's keys are all in one page. Every key and value starts at a multiple of `ALIGNMENT` bytes.
    In decoding there are too few pairs to fill the tensor cores, so keys are the tall side of both products.
    """
    MANY_PAIRS: tl.constexpr = ROWS >= 64
    slot, split, kv_head = own_split(splits, KV_HEADS)
    channels, value_channels = tl.arange(0, tile_width(HEAD_DIM)), tl.arange(0, tile_width(VALUE_DIM))
    in_head = (channels < HEAD_DIM) | (tile_width(HEAD_DIM) == HEAD_DIM)
    in_value = (value_channels < VALUE_DIM) | (tile_width(VALUE_DIM) == VALUE_DIM)

    # Addresses and the lengths beside them come from the host. A caller's own tensors may come from the last kernel.
    INDIRECT: tl.constexpr = K.dtype.element_ty == tl.int64
    pdl_wait(PDL and not INDIRECT)
    keys = head_start(resolve(K, Q.dtype.element_ty), k_strides, 0, 0, kv_head)
    values = head_start(resolve(V, Q.dtype.element_ty), v_strides, 0, 0, kv_head)
    row, start, length, pairs, query_range = own_queries(slot, cu_seqlens_q, Lengths, rows, queries, GROUP, ROWS)
    query, head = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    _, end_query, query_count = query_range
    length = tl.minimum(tl.maximum(length + extra, 0), capacity)
    first_key = 0 if LeftPad is None else tl.maximum(tl.load(LeftPad + row), 0)
    oldest, begin, end = own_keys(first_key, length, query_range, left, right, split, splits, COLUMNS)
    place = length - query_count + query
    first_seen, last_seen = tl.maximum(place - left, first_key), tl.minimum(place + right, length - 1)
    page = row
    if Table is not None:
        row_stride = tl.load(Table + 1).to(tl.int32) if INDIRECT else table_stride
        pages = resolve(Table, tl.int32) + row.to(tl.int64) * row_stride
        # Each step looks up the next one's page, so that no load of keys waits for a load of its address.
        page = tl.load(pages + (begin // PAGE if PAGE > 0 else 0), mask=begin < end, other=0)
    pdl_wait(PDL and INDIRECT)

    batch, is_pair = row if cu_seqlens_q is None else row * 0, query < end_query
    q_rows = head_start(Q, q_strides, batch, start + query, head)
    q = tl.load(q_rows[:, None] + channels[None, :], mask=is_pair[:, None] & in_head[None, :], other=0.0)
    scale = exponent_scale(scoring)
    slope = alibi_slope(scoring, row, rows, head[None, :], KV_HEADS * GROUP)
    top = tl.full([ROWS], LOWEST_SCORE, tl.float32)
    # Where keys are the tall side, their sum crosses warps, and so is left to the end.
    totals = tl.zeros([1 if MANY_PAIRS else COLUMNS, ROWS], tl.float32)
    out = tl.zeros([tile_width(VALUE_DIM), ROWS], tl.float32)
    for first in range(begin, end, COLUMNS):
        steps = tl.arange(0, COLUMNS)
        columns = first + steps
        is_key = (columns >= oldest) & (columns < end)  # any other slot may hold NaN
        if PAGE == 0:
            k_rows = head_start(keys, k_strides, page, first, 0) + steps * k_strides[1]
            v_rows = head_start(values, v_strides, page, first, 0) + steps * v_strides[1]
        elif PAGE % COLUMNS == 0:
            k_rows = head_start(keys, k_strides, page, first % PAGE, 0) + steps * k_strides[1]
            v_rows = head_start(values, v_strides, page, first % PAGE, 0) + steps * v_strides[1]
            page = tl.load(pages + (first + COLUMNS) // PAGE, mask=first + COLUMNS < end, other=0)
        else:
            own_pages = tl.load(pages + columns // PAGE, mask=is_key, other=0)
            k_rows = head_start(keys, k_strides, own_pages, columns % PAGE, 0)
            v_rows = head_start(values, v_strides, own_pages, columns % PAGE, 0)
        k_pointers = tl.multiple_of(k_rows[:, None] + channels[None, :], [1, ALIGNMENT])
        v_pointers = tl.multiple_of(v_rows[:, None] + value_channels[None, :], [1, ALIGNMENT])
        k = tl.load(k_pointers, mask=is_key[:, None] & in_head[None, :], other=0.0)
        v = tl.load(v_pointers, mask=is_key[:, None] & in_value[None, :], other=0.0)
        products = _by_pairs(k, q.T, tl.zeros([COLUMNS, ROWS], tl.float32), MANY_PAIRS)
        scores = add_alibi(cap_scores(products, scoring), scoring, slope, place[None, :] - columns[:, None])
        seen = (columns[:, None] >= first_seen[None, :]) & (columns[:, None] <= last_seen[None, :])
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights = tl.exp2(scores - new_top[None, :])
        shrink = tl.exp2(top - new_top)[None, :]
        out = _by_pairs(v.T, weights.to(v.dtype), out * shrink, MANY_PAIRS)
        totals = totals * shrink + (tl.sum(weights, 0)[None, :] if MANY_PAIRS else weights)
        top = new_top

    index = ((batch.to(tl.int64) * queries + start + query) * (KV_HEADS * GROUP) + head) * splits + split
    has_sink = (split == 0) & (first_seen <= last_seen)
    store_split(Out, Lse, index, is_pair, (out, top, totals), scoring, head, has_sink, VALUE_DIM)


class Pages(NamedTuple):
    """Where a batch's cached keys and values are: `(pages, page size, kv_heads, head_dim)` with these strides.

    `k` and `v` may each be one int64 that holds the address. `table` is then two: its address and its row stride.
    FP8 pages have no strides, since `cache.pool.Fp8Pool` fixes their layout.
    """

    k: Tensor
    v: Tensor
    strides: tuple[Strides, Strides] | None
    kv_heads: int
    value_dim: int
    page_size: int  # 0 where each row has one page
    table: Tensor | None  # (rows, pages a row), int32; None if row i has page i
    lengths: Tensor | None  # (rows,): with `extra` added, each row's keys; for ragged queries, their offsets
    extra: int = 0
    capacity: int = 2**29  # lengths are clamped to this
    left_pad: Tensor | None = None  # (rows,): how many of each row's first slots hold no key

    @classmethod
    def of(cls, k: Tensor, v: Tensor, table: Tensor | None, lengths: Tensor | None, **others: Any) -> "Pages":
        k, v = (cache if cache.stride(3) == 1 else cache.contiguous() for cache in (k, v))
        (_, page_size, kv_heads, value_dim), width = v.shape, 1 if table is None else table.shape[1]
        layout = (strides(k), strides(v)), kv_heads, value_dim, page_size if width > 1 else 0
        return cls(k, v, *layout, table, lengths, capacity=min(width * page_size, 2**29), **others)

    def alignment(self, head_dim: int, itemsize: int) -> int:
        """The widest load, in bytes and at most 16, that can read every key and value."""
        assert self.strides is not None
        addresses = () if self.k.dtype == torch.int64 else (self.k.data_ptr(), self.v.data_ptr())
        elements = math.gcd(head_dim, self.value_dim, *self.strides[0], *self.strides[1])
        return math.gcd(16, itemsize * elements, *addresses)


def attend_to_pages(
    q: Tensor,
    pages: Pages,
    window: Window,
    scoring: Scoring,
    splits: int = 0,
    cu_seqlens_q: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and each split's base-2 log-sum-exp, `(rows, queries, heads, splits)`. `splits=0` fills the GPU.

    q is `(rows, queries, heads, head_dim)`, or with `cu_seqlens_q` one row that holds the queries of all.
    """
    q = aligned(q)
    batch, queries, heads, head_dim = q.shape
    rows = batch if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    group, width = heads // pages.kv_heads, next_power_of_two(max(head_dim, pages.value_dim))
    mean_pairs = batch * queries * group // rows
    own: dict[str, Any]
    if pages.strides is None:
        kernel, tile, own = fp8_paged_kernel, fp8_paged_tile(q.device, width, mean_pairs), {}
        own["STAGES"] = tile.stages
    else:
        alignment = pages.alignment(head_dim, q.itemsize)
        kernel, tile = paged_kernel, paged_tile(q.device, width, mean_pairs, alignment)
        own = {
            "LeftPad": pages.left_pad,
            "k_strides": pages.strides[0],
            "v_strides": pages.strides[1],
            "extra": pages.extra,
            "VALUE_DIM": pages.value_dim,
            "ALIGNMENT": alignment,
            "COLUMNS": tile.columns,
            "num_stages": tile.stages,
            "maxnreg": tile.registers,
        }
    slot_queries = queries if cu_seqlens_q is None else queries_per_slot(tile.rows, group)
    slots = rows if cu_seqlens_q is None else count_slots(queries, rows, True, slot_queries)
    tiles_a_slot = cdiv(slot_queries * group, tile.rows)
    if not splits:
        programs = max(rows, cdiv(batch * queries * group, tile.rows)) * pages.kv_heads
        splits = min(splits_to_fill(q.device, programs, pages.strides is None), cdiv(pages.capacity, KEYS_PER_SPLIT))
    splits = min(splits, MAX_SPLITS)
    parts, lse = split_outputs(q, pages.value_dim, splits)
    launch_with_pdl(
        kernel,
        (slots * splits * pages.kv_heads, tiles_a_slot),
        q,
        K=pages.k,
        V=pages.v,
        Table=pages.table,
        Lengths=pages.lengths,
        cu_seqlens_q=cu_seqlens_q,
        Out=parts,
        Lse=lse,
        scoring=scoring,
        q_strides=strides(q),
        table_stride=0 if pages.table is None else pages.table.stride(0),
        capacity=pages.capacity,
        rows=rows,
        queries=queries,
        splits=splits,
        left=bounded(window[0]),
        right=bounded(window[1]),
        KV_HEADS=pages.kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PAGE=pages.page_size,
        ROWS=tile.rows,
        num_warps=tile.warps,
        **own,
    )
    return merged(parts, lse, q.dtype), lse


def whole_lse(split_lse: Tensor) -> Tensor:
    """The natural log-sum-exp over all splits, `(rows, heads, queries)`, which is +inf for a query with no key."""
    lse = (split_lse * math.log(2)).logsumexp(-1).mT
    return lse.masked_fill(lse == -torch.inf, torch.inf).contiguous()
