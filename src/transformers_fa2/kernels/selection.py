"""Find the score at which the best scores of a row reach a given count or probability mass, without sorting them.

The search runs over keys, which are integers in the order of the scores. A row is cut into groups of `GROUP`
neighbours, and a search reads only the groups that are listed for it. Sums are taken in a fixed order and without
atomics, so every result repeats bit for bit.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(32)
INFINITY = tl.constexpr(0x7F800000)  # as a key
# A pass over the scores tries this many keys at once.
PIVOTS = tl.constexpr(8)
# A tile has this many groups, which gives each thread of 16 warps one 16-byte load. `DEPTH` tiles are read at once.
TILE, DEPTH = tl.constexpr(64), tl.constexpr(4)


@triton.jit
def to_key(score):
    """Both zeros have one key. So have all NaNs, which rank above infinity, as they do in `torch.topk`."""
    magnitude = tl.minimum(score.to(tl.int32, bitcast=True) & 0x7FFFFFFF, INFINITY + 1)
    return tl.where(score < 0, -magnitude, magnitude)


@triton.jit
def to_score(key):
    return tl.where(key < 0, -key | -0x80000000, key).to(tl.float32, bitcast=True)


@triton.jit
def weight_of(scores, top):
    """Each score's mass beside that of the `top` score. Without a `top`, each counts as 1."""
    return tl.full(scores.shape, 1.0, tl.float32) if top is None else tl.exp(scores - top)


@triton.jit
def list_groups(Groups, is_listed):
    """Write the numbers of these groups in ascending order, and return their count."""
    flags = is_listed.to(tl.int32)
    tl.store(Groups + tl.cumsum(flags, 0) - 1, tl.arange(0, flags.shape[0]), mask=is_listed)
    tl.debug_barrier()  # other threads read the list
    return tl.sum(flags)


@triton.jit
def load_listed(Scores, Groups, count, places, SIZE: tl.constexpr):
    """The groups at these places in the list, or -inf beyond its end, and their columns. No list means all groups.

    Both are `(1, places, GROUP)`, so that comparing them with several pivots moves nothing between threads.
    """
    groups = places if Groups is None else tl.load(Groups + places, mask=places < count, other=0)
    columns = groups[None, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    is_score = (places[None, :, None] < count) & (columns < SIZE)
    return tl.load(Scores + columns, mask=is_score, other=float("-inf")), columns


@triton.jit
def weigh(Scores, Groups, count, pivots, low, high, top, SIZE: tl.constexpr):
    """One pass: the weight at or above each pivot, and the least and the greatest key from `low` to `high`."""
    sums = tl.zeros((pivots.shape[0], TILE, GROUP), tl.float32)
    # As unsigned distances from the two ends, the keys outside the range are larger than any inside it.
    over_low = tl.full((1, TILE, GROUP), 0xFFFFFFFF, tl.uint32)
    under_high = over_low
    TILES: tl.constexpr = min(DEPTH, (SIZE - 1) // (TILE * GROUP) + 1)
    for first in range(0, count, TILES * TILE):
        tiles = ()  # all loads start before the first is used
        for tile in tl.static_range(TILES):
            places = tl.arange(0, TILE) + first + tile * TILE
            tiles += (load_listed(Scores, Groups, count, places, SIZE)[0],)  # type: ignore[assignment]
        for tile in tl.static_range(TILES):
            keys = to_key(tiles[tile])
            sums = tl.where(keys >= pivots[:, None, None], sums + weight_of(tiles[tile], top), sums)
            over_low = tl.minimum(over_low, (keys - low).to(tl.uint32, bitcast=True))
            under_high = tl.minimum(under_high, (high - keys).to(tl.uint32, bitcast=True))
    return tl.sum(tl.sum(sums, 2), 1), low + tl.min(over_low).to(tl.int32), high - tl.min(under_high).to(tl.int32)


@triton.jit
def select(Scores, Groups, count, low, high, target, top, SIZE: tl.constexpr):
    """The greatest key at or above which the scores weigh `target`, and the weight strictly above that key.

    It must lie from `low` to `high`. Each pass leaves a ninth of that range, so there are at most 11. There are fewer
    where the scores came from 16-bit logits, since the search ends once all the scores in the range are equal.
    """
    above = 0.0
    while low < high:
        steps = (high.to(tl.int64) - low) * (tl.arange(0, PIVOTS) + 1) // (PIVOTS + 1)
        pivots = (steps + low + 1).to(tl.int32)
        weights, least, greatest = weigh(Scores, Groups, count, pivots, low, high, top, SIZE)
        # Rounding can leave the whole range a little short of the target. Then its least key is the answer.
        is_enough = (weights >= target) | (pivots <= least)
        low = tl.max(tl.where(is_enough, tl.maximum(pivots, least), least))
        high = tl.min(tl.where(is_enough, greatest, tl.minimum(pivots - 1, greatest)))
        above = tl.max(tl.where(is_enough, above, weights))
    return low, above
