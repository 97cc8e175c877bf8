"""Flash decoding: a few queries a row against a KV cache, with the keys split across the GPU and merged."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...integers import cdiv, next_power_of_two
from ..configs import decode_tile
from ..devices import multiprocessors
from ..launch import launch_with_pdl, pdl_wait, resolve
from .block_utils import LOG2_E, head_start
from .forward import LOWEST_SCORE
from .portable import aligned, strides

MAX_SPLITS = 64


@triton.jit
def own_pairs(splits, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """This program's batch row, split and KV head, and the query and the head of each of its pairs."""
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(0) // KV_HEADS % splits
    pairs = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    return tl.program_id(0) // KV_HEADS // splits, split, kv_head, pairs // GROUP, kv_head * GROUP + pairs % GROUP


@triton.jit
def own_keys(length, queries, left, split, splits, COLUMNS: tl.constexpr):
    """The oldest key that any query sees, and where this split begins, on a tile's edge, and ends."""
    oldest = tl.maximum(length - queries - left, 0)
    tiles_a_split = tl.cdiv(tl.cdiv(length, COLUMNS) - oldest // COLUMNS, splits)
    begin = (oldest // COLUMNS + split * tiles_a_split) * COLUMNS
    return oldest, begin, tl.minimum(begin + tiles_a_split * COLUMNS, length)


@triton.jit
def store_split(Out, Lse, index, is_pair, out, top, totals, HEAD_DIM: tl.constexpr):
    """`out` is `(channels, pairs)`, and `totals` is `(keys, pairs)`. A split with no key writes 0 and -inf."""
    channels = tl.arange(0, out.shape[0])[None, :]
    total = tl.sum(totals, 0)
    no_key = total == 0
    total = tl.where(no_key, 1.0, total)
    out = (out / total[None, :]).T.to(Out.dtype.element_ty)
    in_head = (channels < HEAD_DIM) | (out.shape[1] == HEAD_DIM)
    tl.store(Out + index[:, None] * HEAD_DIM + channels, out, mask=is_pair[:, None] & in_head)
    tl.store(Lse + index, tl.where(no_key, float("-inf"), top + tl.log2(total)), mask=is_pair)


@triton.jit(do_not_specialize=["table_stride", "capacity", "extra", "queries", "splits", "left", "right"])
def decode_kernel(
    Q,
    K,
    V,
    Table,
    Lengths,
    Out,
    Lse,
    q_strides,
    k_strides,
    v_strides,
    table_stride,
    capacity,
    extra,
    queries,
    splits,
    left,
    right,
    softmax_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns one split of one KV head's keys in one batch row, for `ROWS` of its (query, head) pairs.

    It writes that split's normalised output and log-sum-exp. Each row divides its own length, so the grid does not
    depend on the lengths. `PAGE` is 0 where a row's keys are all in one page, and every key and value starts at a
    multiple of `ALIGNMENT` bytes.
    Keys are the tall side of both products, since there are too few pairs to fill the tensor cores.
    """
    row, split, kv_head, query, head = own_pairs(splits, KV_HEADS, GROUP, ROWS)
    channels = tl.arange(0, WIDTH)
    in_head = (channels < HEAD_DIM) | (HEAD_DIM == WIDTH)

    # Addresses and the lengths beside them come from the host. A caller's own tensors may come from the last kernel.
    INDIRECT: tl.constexpr = K.dtype.element_ty == tl.int64
    pdl_wait(PDL and not INDIRECT)
    keys = head_start(resolve(K, Q.dtype.element_ty), k_strides, 0, 0, kv_head)
    values = head_start(resolve(V, Q.dtype.element_ty), v_strides, 0, 0, kv_head)
    length = extra
    if Lengths is not None:
        length += tl.load(Lengths + row).to(tl.int32)
    length = tl.minimum(tl.maximum(length, 0), capacity)
    page = row
    if Table is not None:
        row_stride = tl.load(Table + 1).to(tl.int32) if INDIRECT else table_stride
        pages = resolve(Table, tl.int32) + row.to(tl.int64) * row_stride
        if PAGE == 0:
            page = tl.load(pages)
    oldest, begin, end = own_keys(length, queries, left, split, splits, COLUMNS)
    first_seen = length - queries + query - left
    last_seen = tl.minimum(length - queries + query + right, end - 1)
    if PAGE > 0:  # each step looks up the next one's page, so that no load of keys waits for a load of its address
        page = tl.load(pages + begin // PAGE, mask=begin < end, other=0)
    pdl_wait(PDL and INDIRECT)

    is_pair = (query < queries)[:, None] & in_head[None, :]
    q = tl.load(head_start(Q, q_strides, row, query, head)[:, None] + channels[None, :], mask=is_pair, other=0.0)
    scale = softmax_scale * LOG2_E
    top = tl.full([ROWS], LOWEST_SCORE, tl.float32)
    totals = tl.zeros([COLUMNS, ROWS], tl.float32)  # summed over keys at the end, since that crosses warps
    out = tl.zeros([WIDTH, ROWS], tl.float32)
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
        mask = is_key[:, None] & in_head[None, :]
        k = tl.load(tl.multiple_of(k_rows[:, None] + channels[None, :], [1, ALIGNMENT]), mask=mask, other=0.0)
        v = tl.load(tl.multiple_of(v_rows[:, None] + channels[None, :], [1, ALIGNMENT]), mask=mask, other=0.0)
        seen = (columns[:, None] >= first_seen[None, :]) & (columns[:, None] <= last_seen[None, :])
        scores = tl.where(seen, tl.dot(k, q.T) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights = tl.exp2(scores - new_top[None, :])
        shrink = tl.exp2(top - new_top)[None, :]
        out = tl.dot(v.T, weights.to(v.dtype), out * shrink)
        totals = totals * shrink + weights
        top = new_top

    index = ((row.to(tl.int64) * queries + query) * (KV_HEADS * GROUP) + head) * splits + split
    store_split(Out, Lse, index, query < queries, out, top, totals, HEAD_DIM)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    Parts,
    PartLse,
    Out,
    splits,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns `WIDTH` channels of one head of one query, and weighs the splits by their log-sum-exp."""
    pair = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    index = pair * splits + tl.arange(0, SPLITS)
    is_split = tl.arange(0, SPLITS) < splits
    pdl_wait(PDL)
    lse = tl.load(PartLse + index, mask=is_split, other=float("-inf"))
    mask = is_split[:, None] & (channels < HEAD_DIM)[None, :]
    parts = tl.load(Parts + index[:, None] * HEAD_DIM + channels[None, :], mask=mask, other=0.0)
    weights = tl.exp2(lse - tl.maximum(tl.max(lse), LOWEST_SCORE))
    total = tl.sum(weights)
    out = tl.sum(parts * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(Out + pair * HEAD_DIM + channels, out.to(Out.dtype.element_ty), mask=channels < HEAD_DIM)


class Keys(NamedTuple):
    """Where a batch's cached keys and values are: `(pages, page size, kv_heads, head_dim)` with these strides.

    `k` and `v` may each be one int64 that holds the address. `table` is then two: its address and its row stride.
    """

    k: Tensor
    v: Tensor
    k_strides: tuple[int, ...]
    v_strides: tuple[int, ...]
    kv_heads: int
    page_size: int  # 0 where each row has one page
    table: Tensor | None  # (rows, pages a row), int32; None if row i has page i
    lengths: Tensor | None  # (rows,): with `extra` added, each row's number of keys
    extra: int = 0
    capacity: int = 2**29  # lengths are clamped to this

    def alignment(self, head_dim: int, itemsize: int) -> int:
        """The widest load, in bytes and at most 16, that can read every key and value."""
        addresses = () if self.k.dtype == torch.int64 else (self.k.data_ptr(), self.v.data_ptr())
        return math.gcd(16, itemsize * math.gcd(head_dim, *self.k_strides, *self.v_strides), *addresses)


def splits_to_fill(device: torch.device, programs: int) -> int:
    """A multiprocessor holds two programs. Several rows get a second wave, which evens out their lengths."""
    waves = 1 if programs < 48 else 2
    return max(1, min(2 * waves * multiprocessors(device) // programs, MAX_SPLITS))


def bounded(side: int) -> int:
    """A side of a window, where -1 is unbounded, as a number that 32-bit sums can take."""
    return 2**29 if side < 0 else min(side, 2**29)


def split_outputs(q: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Room for each split's output and log-sum-exp. A single split's output is the result."""
    lse = q.new_empty((*q.shape[:-1], splits), dtype=torch.float32)
    return q.new_empty(q.shape) if splits == 1 else lse.new_empty((*lse.shape, q.shape[-1])), lse


def merged(q: Tensor, parts: Tensor, lse: Tensor) -> Tensor:
    head_dim, splits = q.shape[-1], lse.shape[-1]
    if splits == 1:
        return parts
    out, padded = q.new_empty(q.shape), max(next_power_of_two(splits), 8)
    channels = min(max(next_power_of_two(head_dim), 16), 1024 // padded)  # one warp a program: no sum crosses warps
    grid = lse.numel() // splits, cdiv(head_dim, channels)
    launch_with_pdl(merge_kernel, grid, parts, lse, out, splits, head_dim, padded, channels, num_warps=1)
    return out


def decode(q: Tensor, keys: Keys, window: tuple[int, int], softmax_scale: float, splits: int) -> tuple[Tensor, Tensor]:
    """For q of `(rows, queries, heads, head_dim)`: the output, and each split's base-2 log-sum-exp."""
    q = aligned(q)
    rows, queries, heads, head_dim = q.shape
    group, width = heads // keys.kv_heads, max(next_power_of_two(head_dim), 16)
    alignment = keys.alignment(head_dim, q.itemsize)
    tile = decode_tile(width, queries * group, alignment)
    splits = min(splits, MAX_SPLITS)
    parts, lse = split_outputs(q, splits)
    left, right = map(bounded, window)
    launch_with_pdl(
        decode_kernel,
        (rows * splits * keys.kv_heads, cdiv(queries * group, tile.rows)),
        *(q, keys.k, keys.v, keys.table, keys.lengths, parts, lse, strides(q), keys.k_strides, keys.v_strides),
        *(0 if keys.table is None else keys.table.stride(0), keys.capacity, keys.extra, queries, splits, left, right),
        *(softmax_scale, keys.kv_heads, group, head_dim, width, alignment, keys.page_size, tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return merged(q, parts, lse), lse
