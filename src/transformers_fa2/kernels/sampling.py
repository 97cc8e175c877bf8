"""The repetition penalty, temperature, top-k, top-p and min-p, in three launches.

The first and the last spread each row over many programs. The one between them has a single program a row, but that
reads only the groups of scores whose maximum can make the cut: about k groups for top-k, and as few for top-p unless
the distribution is flat.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from .launch import launch
from .selection import (
    DEPTH,
    GROUP,
    INFINITY,
    TILE,
    list_groups,
    load_listed,
    select,
    to_key,
    to_score,
    weigh,
    weight_of,
)

BLOCK = 4096
IDS_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["ids_stride", "length"], do_not_specialize_on_alignment=["Ids"])
def rescale_kernel(
    Scores,
    Out,
    Ids,
    Maxima,
    Masses,
    scores_stride,
    ids_stride,
    length,
    penalty,
    inverse_penalty,
    inverse_temperature,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program owns `BLOCK` scores of one row. It also notes each group's maximum, and its mass beside that."""
    row = tl.program_id(0).to(tl.int64)
    Scores, Out = Scores + row * scores_stride, Out + row * SIZE
    groups = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    scores = tl.load(Scores + columns, mask=columns < SIZE, other=float("-inf")) * inverse_temperature
    tl.store(Out + columns, scores, mask=columns < SIZE)
    if Ids is not None:
        tl.debug_barrier()  # the penalized scores overwrite what other threads have stored
        for first in range(0, length, IDS_BLOCK):
            places = first + tl.arange(0, IDS_BLOCK)
            ids = tl.load(Ids + row * ids_stride + places, mask=places < length, other=SIZE)
            is_owned = (ids >= 0) & (ids < SIZE) & (ids // BLOCK == tl.program_id(1))
            seen = tl.load(Scores + ids, mask=is_owned, other=0.0)
            penalized = seen * tl.where(seen < 0, penalty, inverse_penalty)
            tl.store(Out + ids, penalized * inverse_temperature, mask=is_owned)
        if Maxima is not None:
            tl.debug_barrier()  # and other threads read them
            scores = tl.load(Out + columns, mask=columns < SIZE, other=float("-inf"))
    if Maxima is not None:
        maxima = to_score(tl.max(to_key(scores), 1))
        tl.store(Maxima + row * GROUPS + groups, maxima, mask=groups < GROUPS)
        if Masses is not None:
            finite = tl.where(maxima == float("-inf"), 0.0, maxima)
            tl.store(Masses + row * GROUPS + groups, tl.sum(weight_of(scores, finite[:, None]), 1), groups < GROUPS)


@triton.jit
def shortlist(Maxima, Groups, maxima, target, top, GROUPS: tl.constexpr):
    """List the groups that a search for `target` must read. Returns a lower bound of its key, and their count.

    Where the maxima alone reach the target, the whole row has reached it too.
    """
    bound = tl.full((), -INFINITY, tl.int32)
    if tl.sum(tl.where(maxima == float("-inf"), 0.0, weight_of(maxima, top))) >= target:
        bound = select(Maxima, None, GROUPS // GROUP, bound, tl.max(to_key(maxima)), target, top, GROUPS)[0]
    return bound, list_groups(Groups, (to_key(maxima) >= bound) & (maxima != float("-inf")))


@triton.jit
def drop_spare_ties(Scores, Groups, count, threshold, wanted, SIZE: tl.constexpr):
    """Of the scores equal to `threshold`, keep the last `wanted`, rounded up. A stable sort ranks those highest."""
    PART: tl.constexpr = DEPTH * TILE
    parts, later_ties = tl.cdiv(count, PART), 0
    for done in range(parts):
        scores, columns = load_listed(Scores, Groups, count, (parts - 1 - done) * PART + tl.arange(0, PART), SIZE)
        is_tie = (scores == threshold) & (scores > float("-inf"))
        ties = tl.sum(is_tie.to(tl.int32))
        if later_ties >= wanted:
            tl.store(Scores + columns, float("-inf"), mask=is_tie)
        elif later_ties + ties - 1 >= wanted:  # this is slow, and at most one part needs it
            so_far = tl.cumsum(is_tie.to(tl.int32).reshape(PART * GROUP), 0).reshape(scores.shape)
            tl.store(Scores + columns, float("-inf"), mask=is_tie & (later_ties + ties - so_far >= wanted))
        later_ties += ties


@triton.jit(do_not_specialize=["top_k"])
def threshold_kernel(
    Scores,
    Maxima,
    Masses,
    Groups,
    Thresholds,
    top_k,
    top_p,
    log_min_p,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
):
    """A program owns one row, and finds the lowest score that it keeps. A filter that is None is compiled out."""
    row = tl.program_id(0).to(tl.int64)
    Scores, Maxima, Groups = Scores + row * SIZE, Maxima + row * GROUPS, Groups + row * GROUPS
    groups = tl.arange(0, PADDED_GROUPS)
    maxima = tl.load(Maxima + groups, mask=groups < GROUPS, other=float("-inf"))
    highest = tl.max(to_key(maxima))
    top, lowest = to_score(highest), tl.full((), -INFINITY, tl.int32)
    if top_k is not None:
        lowest, count = shortlist(Maxima, Groups, maxima, top_k, None, GROUPS)
        lowest = select(Scores, Groups, count, lowest, highest, top_k, None, SIZE)[0]
    if tl.abs(highest) < INFINITY:  # otherwise the softmax is NaN, and stock's top-p and min-p remove nothing
        if top_p is not None:
            if top_k is not None:
                kept = weigh(Scores, Groups, count, lowest[None], lowest, highest, top, SIZE)[0]
                target = top_p * tl.sum(kept)
            else:
                masses = tl.load(Masses + row * GROUPS + groups, mask=groups < GROUPS, other=0.0)
                target = top_p * tl.sum(masses * weight_of(maxima, top))
                lowest, count = shortlist(Maxima, Groups, maxima, target, top, GROUPS)
            lowest, above = select(Scores, Groups, count, lowest, highest, target, top, SIZE)
            wanted = tl.maximum((target - above) / weight_of(to_score(lowest), top), 1.0)
            drop_spare_ties(Scores, Groups, count, to_score(lowest), wanted, SIZE)
        if log_min_p is not None:
            lowest = tl.maximum(lowest, to_key(top + log_min_p))
    tl.store(Thresholds + row, to_score(lowest))


@triton.jit
def cut_kernel(Scores, Thresholds, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns `BLOCK` scores of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(Scores + row * SIZE + columns, mask=columns < SIZE)
    scores = tl.where(scores < tl.load(Thresholds + row), float("-inf"), scores)
    tl.store(Scores + row * SIZE + columns, scores, mask=columns < SIZE)


def process_scores(
    scores: Tensor,
    ids: Tensor | None,
    penalty: float,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
) -> Tensor:
    """See `ops.sampling.process_scores`. Within a row, `scores` and `ids` are contiguous."""
    rows, size = scores.shape
    groups = cdiv(size, GROUP.value**2) * GROUP.value  # the maxima are searched in whole groups too
    grid, out = (rows, cdiv(groups * GROUP.value, BLOCK)), scores.new_empty(rows, size)
    maxima = None if top_k is None and top_p is None and min_p is None else scores.new_empty(rows, groups)
    masses = scores.new_empty(rows, groups) if top_k is None and top_p is not None else None
    layout = (scores.stride(0), 0, 0) if ids is None else (scores.stride(0), ids.stride(0), ids.shape[1])
    factors = penalty, 1 / penalty, 1 / temperature  # on a GPU, torch too divides by a number in this way
    launch(rescale_kernel, grid, scores, out, ids, maxima, masses, *layout, *factors, size, groups, BLOCK, num_warps=8)
    if maxima is None:
        return out
    listed, thresholds = scores.new_empty(rows, groups, dtype=torch.int32), scores.new_empty(rows)
    filters = top_k and min(top_k, size), top_p, math.log(min_p) if min_p else None
    # A sum that spans several warps goes through shared memory, so that all threads branch on the very same value.
    sizes = size, groups, max(next_power_of_two(groups), 64)
    launch(threshold_kernel, (rows,), out, maxima, masses, listed, thresholds, *filters, *sizes, num_warps=16)
    launch(cut_kernel, grid, out, thresholds, size, BLOCK, num_warps=8)
    return out
