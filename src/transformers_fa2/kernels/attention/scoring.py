"""The soft cap, ALiBi, sinks and dropout, for all attention kernels. Each helper takes a `Scoring`.

Scores stay unscaled until the softmax, which multiplies them by `exponent_scale` and takes powers of 2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so that a row whose first tile is all masked never takes inf - inf.
LOWEST_SCORE = tl.constexpr(-3.0e38)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def exponent_scale(scoring):
    return (scoring.softmax_scale if scoring.softcap is None else scoring.softcap) * LOG2_E


@triton.jit
def cap_scores(products, scoring):
    """Under a soft cap the scores are `tanh(scaled product / cap)`, and `exponent_scale` brings the cap back in."""
    if scoring.softcap is not None:
        products *= scoring.softmax_scale / scoring.softcap
        if _INTERPRETED:  # the interpreter runs no PTX
            products = 1.0 - 2.0 / (tl.exp(tl.minimum(2.0 * products, 80.0, tl.PropagateNan.ALL)) + 1.0)
        else:
            products = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [products], tl.float32, True, 1)
    return products


@triton.jit
def times_cap_derivative(weights, capped_scores, scoring):
    """The clamp gives 0 for a score that was masked with -inf."""
    if scoring.softcap is not None:
        weights *= tl.maximum(1.0 - capped_scores * capped_scores, 0.0)
    return weights


@triton.jit
def alibi_slope(scoring, sequence, sequences, head, heads):
    """The slope in the unit of the scores. The tokens past the last offset count as a sequence, but have no slopes."""
    slope = 0.0
    if scoring.alibi_slopes is not None:
        slope = tl.load(scoring.alibi_slopes + tl.minimum(sequence, sequences - 1) * heads + head)
        slope *= LOG2_E / exponent_scale(scoring)
    return slope


@triton.jit
def add_alibi(scores, scoring, slope, distance):
    if scoring.alibi_slopes is not None:
        scores -= slope * tl.abs(distance).to(tl.float32)
    return scores


@triton.jit
def keep_scale(scoring):
    """The factor on the weights that survive dropout."""
    return 1.0 if scoring.seed is None else 1.0 / (1.0 - scoring.dropout_p)


@triton.jit
def finish_softmax(top, total, scoring, head, has_sink):
    """The factor that normalises each query's output, and its base-2 log-sum-exp, which is +inf if it has no weight.

    `total` is the sum of the query's weights, taken against the exponent `top`. Where it `has_sink`, that joins it.
    """
    factor = 1.0
    if scoring.sinks is not None:
        sink = tl.load(scoring.sinks + head).to(tl.float32) * LOG2_E
        sink = tl.where(has_sink, sink, float("-inf"))
        new_top = tl.maximum(top, sink)
        factor = tl.exp2(top - new_top)
        top, total = new_top, total * factor + tl.exp2(sink - new_top)
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    return factor * keep_scale(scoring) / total, tl.where(is_empty, float("inf"), top + tl.log2(total))


# Dropout. A weight's random number is the product, modulo 2^32, of odd random words for its (sequence, head), its query
# and its key. So it is uniform, any two weights are independent, and each costs one multiplication. The rule does not
# depend on tiles or layouts, so the backward kernels draw the same numbers as the forward kernel.


@triton.jit
def _odd_word(key, index):
    """MurmurHash3's finaliser of a counter."""
    word = key + index.to(tl.uint32)
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return (word ^ (word >> 16)) | 1


@triton.jit
def dropout_keys(scoring):
    """Three 32-bit keys: for the words of the heads, of the queries and of the keys."""
    if scoring.seed is None:
        keys = 0, 0, 0
    else:
        first, second = tl.load(scoring.seed), tl.load(scoring.seed + 1)
        keys = (first >> 30).to(tl.uint32), first.to(tl.uint32), second.to(tl.uint32)
    return keys


@triton.jit
def head_word(key, sequence, head, heads):
    return _odd_word(key, sequence * heads + head)


@triton.jit
def position_words(key, first, offsets):
    """The words of the positions `first + offsets`, where `first` is a multiple of 16.

    Each is the product of a word for its block of 16 and one for its place in the block, so a tile needs few hashes.
    """
    return _odd_word(key, 16 + (first >> 4) + (offsets >> 4)) * _odd_word(key, offsets & 15)


@triton.jit
def survives_dropout(scoring, row_words, column_words):
    return row_words[:, None] * column_words[None, :] >= tl.cast(scoring.dropout_p * 4294967296.0, tl.uint32)
