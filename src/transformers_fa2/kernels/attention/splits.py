"""How the kernels for paged keys divide their work, and the kernel that merges their splits.

A program owns `ROWS` (query, head) pairs of one batch row and one KV head, which all read the same keys, and one split
of those keys. Each row divides its own length, so the grid does not depend on the lengths and a CUDA graph can hold it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...integers import cdiv, next_power_of_two
from ..devices import multiprocessors
from ..launch import launch_with_pdl, pdl_wait
from .block_utils import locate
from .scoring import LOWEST_SCORE, finish_softmax

MAX_SPLITS = 64
LARGEST_OFFSET = tl.constexpr(2**31 - 1)


@triton.constexpr_function
def queries_per_slot(rows, group):
    return max(rows // group, 1)


@triton.jit
def own_split(splits, KV_HEADS: tl.constexpr):
    """This program's slot of the grid, its split and its KV head."""
    slot_and_split = tl.program_id(0) // KV_HEADS
    return slot_and_split // splits, slot_and_split % splits, tl.program_id(0) % KV_HEADS


@triton.jit
def own_queries(slot, cu_seqlens_q, Lengths, rows, queries, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The batch row, its first token and its number of keys, and then this program's pairs and its range of queries.

    Without `cu_seqlens_q` a slot is a row of `queries` queries, and `Lengths` may count each row's keys. With it,
    `queries` counts all tokens, slots are as in `block_utils.locate`, and `Lengths` holds the offsets of the keys.
    """
    first_pair = tl.program_id(1) * ROWS
    if cu_seqlens_q is None:
        row, start, count, end = slot, slot * 0, queries, queries
        length = slot * 0 if Lengths is None else tl.load(Lengths + row).to(tl.int32)
    else:
        BLOCK: tl.constexpr = queries_per_slot(ROWS, GROUP)
        row, start, count, _, length, first = locate(
            slot, cu_seqlens_q, Lengths, rows, queries, LARGEST_OFFSET, BLOCK, True
        )
        end = tl.minimum(first + BLOCK, count)
        length = tl.where(first < count, length, 0)
        first_pair += first * GROUP
    end = tl.minimum(tl.cdiv(first_pair + ROWS, GROUP), end)
    return row, start, length, first_pair + tl.arange(0, ROWS), (first_pair // GROUP, end, count)


@triton.jit
def own_keys(first_key, length, query_range, left, right, split, splits, COLUMNS: tl.constexpr):
    """The oldest key that any of the queries sees, and where this split begins, on a tile's edge, and ends."""
    first_query, end_query, count = query_range
    oldest = tl.maximum(length - count + first_query - left, first_key)
    end = tl.minimum(tl.maximum(length - count + end_query + right, 0), length)
    tiles_a_split = tl.cdiv(tl.maximum(tl.cdiv(end, COLUMNS) - oldest // COLUMNS, 0), splits)
    begin = (oldest // COLUMNS + split * tiles_a_split) * COLUMNS
    return oldest, begin, tl.minimum(begin + tiles_a_split * COLUMNS, end)


@triton.jit
def store_split(Out, Lse, index, is_pair, softmax, scoring, head, has_sink, VALUE_DIM: tl.constexpr):
    """Write the normalised output and the base-2 log-sum-exp, which are 0 and -inf for a split with no weight.

    `softmax` holds the output as `(channels, pairs)`, the running maximum, and the sums as `(keys, pairs)`.
    """
    out, top, totals = softmax
    factor, lse = finish_softmax(top, tl.sum(totals, 0), scoring, head, has_sink)
    channels = tl.arange(0, out.shape[0])[None, :]
    in_head = (channels < VALUE_DIM) | (out.shape[0] == VALUE_DIM)
    out = (out * factor[None, :]).T.to(Out.dtype.element_ty)
    tl.store(Out + index[:, None] * VALUE_DIM + channels, out, mask=is_pair[:, None] & in_head)
    tl.store(Lse + index, tl.where(lse == float("inf"), float("-inf"), lse), mask=is_pair)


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


def splits_to_fill(device: torch.device, programs: int, is_fp8: bool) -> int:
    """Into how many parts to split the keys of this many programs, so that they fill the GPU.

    An SM holds four FP8 programs, or two others. Of those, several rows get a second wave to even out their lengths.
    """
    per_multiprocessor = 4 if is_fp8 or programs >= 48 else 2
    return max(1, min(per_multiprocessor * multiprocessors(device) // programs, MAX_SPLITS))


def split_outputs(q: Tensor, value_dim: int, splits: int) -> tuple[Tensor, Tensor]:
    """Room for each split's output and log-sum-exp. A single split's output is the result."""
    lse = q.new_empty((*q.shape[:-1], splits), dtype=torch.float32)
    return q.new_empty((*q.shape[:-1], value_dim)) if splits == 1 else lse.new_empty((*lse.shape, value_dim)), lse


def merged(parts: Tensor, lse: Tensor, dtype: torch.dtype) -> Tensor:
    value_dim, splits = parts.shape[-1], lse.shape[-1]
    if splits == 1:
        return parts
    out, padded = parts.new_empty((*lse.shape[:-1], value_dim), dtype=dtype), max(next_power_of_two(splits), 8)
    channels = min(max(next_power_of_two(value_dim), 16), 1024 // padded)  # one warp a program: no sum crosses warps
    grid = lse.numel() // splits, cdiv(value_dim, channels)
    launch_with_pdl(merge_kernel, grid, parts, lse, out, splits, value_dim, padded, channels, num_warps=1)
    return out
