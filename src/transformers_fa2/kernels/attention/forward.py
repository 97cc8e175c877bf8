"""The portable forward kernel."""

import triton
import triton.language as tl

from .block_utils import (
    FOR_ANY_BATCH,
    band,
    column_tiles,
    count_tiles,
    head_start,
    hide_early,
    hide_late,
    load_tile,
    locate,
    nth_tile,
    store_tile,
    tile_width,
)
from .scoring import (
    LOG2_E,
    LOWEST_SCORE,
    add_alibi,
    alibi_slope,
    cap_scores,
    dropout_keys,
    exponent_scale,
    finish_softmax,
    head_word,
    position_words,
    survives_dropout,
)


@triton.jit(**FOR_ANY_BATCH)
def forward_kernel(
    Q,
    K,
    V,
    Out,
    Lse,
    q_strides,
    k_strides,
    v_strides,
    out_strides,
    cu_seqlens_q,
    cu_seqlens_k,
    scoring,
    sequences,
    query_tokens,
    key_tokens,
    heads,
    left,
    right,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program owns `ROWS` queries of one head, and walks the keys that they see with an online softmax.

    Heads vary fastest in the grid, so the heads of a group find their keys in L2. A sequence's last tile comes first,
    since under a causal mask it runs longest. Programs share nothing.
    """
    head = tl.program_id(0) % heads
    slot = tl.program_id(0) // heads
    sequence, q_start, q_count, k_start, k_count, first_row = locate(
        slot, cu_seqlens_q, cu_seqlens_k, sequences, query_tokens, key_tokens, ROWS, True
    )
    if first_row >= q_count:
        return

    batch = sequence if cu_seqlens_q is None else sequence * 0
    rows = first_row + tl.arange(0, ROWS)
    low, high = band(q_count, k_count, left, right)
    tiles = column_tiles(first_row, q_count, k_count, low, high, ROWS, COLUMNS)
    keys = head_start(K, k_strides, batch, k_start, head // GROUP)
    values = head_start(V, v_strides, batch, k_start, head // GROUP)
    queries = head_start(Q, q_strides, batch, q_start, head)
    q = load_tile(queries, q_strides[1], first_row, q_count, ROWS, HEAD_DIM)

    scale = exponent_scale(scoring)
    slope = alibi_slope(scoring, sequence, sequences, head, heads)
    if scoring.seed is not None:
        for_heads, for_queries, for_keys = dropout_keys(scoring)
        query_words = head_word(for_heads, sequence, head, heads) * position_words(for_queries, 0, rows)
    top = tl.full([ROWS], LOWEST_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, tile_width(VALUE_DIM)], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(count_tiles(tiles, EDGE)):
            first_column = nth_tile(tiles, step, EDGE) * COLUMNS
            columns = first_column + tl.arange(0, COLUMNS)
            k = load_tile(keys, k_strides[1], first_column, k_count, COLUMNS, HEAD_DIM, EDGE)
            v = load_tile(values, v_strides[1], first_column, k_count, COLUMNS, VALUE_DIM, EDGE)
            scores = cap_scores(tl.dot(q, k.T), scoring)
            scores = add_alibi(scores, scoring, slope, (rows + k_count - q_count)[:, None] - columns[None, :])
            if EDGE:
                scores = hide_early(scores, rows, columns, k_count, low)
                scores = hide_late(scores, rows, columns, k_count, high)
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_top[:, None])
            shrink = tl.exp2(top - new_top)
            total = total * shrink + tl.sum(weights, 1)
            top = new_top
            if scoring.seed is not None:
                key_words = position_words(for_keys, first_column, tl.arange(0, COLUMNS))
                weights = tl.where(survives_dropout(scoring, query_words, key_words), weights, 0.0)
            out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None])

    # A query with no key gives 0, and a log-sum-exp of +inf, which zeroes its weights in the backward pass.
    factor, lse = finish_softmax(top, total, scoring, head, total != 0)
    outputs = head_start(Out, out_strides, batch, q_start, head)
    store_tile(outputs, out_strides[1], first_row, q_count, out * factor[:, None], VALUE_DIM)
    statistics = (batch.to(tl.int64) * heads + head) * query_tokens + q_start + rows
    tl.store(Lse + statistics, lse / LOG2_E, mask=rows < q_count)
