"""The portable backward kernels. Each gradient element has one owner and no atomics, so results repeat bit for bit."""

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
)
from .scoring import (
    LOG2_E,
    add_alibi,
    alibi_slope,
    cap_scores,
    dropout_keys,
    exponent_scale,
    head_word,
    keep_scale,
    position_words,
    survives_dropout,
    times_cap_derivative,
)


@triton.jit(**FOR_ANY_BATCH)
def query_gradient_kernel(
    Q,
    K,
    V,
    Out,
    GradOut,
    GradQ,
    Lse,
    Delta,
    q_strides,
    k_strides,
    v_strides,
    out_strides,
    grad_out_strides,
    grad_q_strides,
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
    """A program owns `ROWS` queries of one head, and walks their keys as the forward kernel does.

    It also writes `Delta`, each query's `sum(out * grad_out)`, so it must run before `key_gradient_kernel`.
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
    outputs = head_start(Out, out_strides, batch, q_start, head)
    output_grads = head_start(GradOut, grad_out_strides, batch, q_start, head)
    q = load_tile(queries, q_strides[1], first_row, q_count, ROWS, HEAD_DIM)
    out = load_tile(outputs, out_strides[1], first_row, q_count, ROWS, VALUE_DIM)
    grad_out = load_tile(output_grads, grad_out_strides[1], first_row, q_count, ROWS, VALUE_DIM)
    statistics = (batch.to(tl.int64) * heads + head) * query_tokens + q_start + rows
    lse = tl.load(Lse + statistics, mask=rows < q_count, other=float("inf")) * LOG2_E
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    tl.store(Delta + statistics, delta, mask=rows < q_count)

    scale = exponent_scale(scoring)
    slope = alibi_slope(scoring, sequence, sequences, head, heads)
    if scoring.seed is not None:
        for_heads, for_queries, for_keys = dropout_keys(scoring)
        query_words = head_word(for_heads, sequence, head, heads) * position_words(for_queries, 0, rows)
    grad_q = tl.zeros(q.shape, tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(count_tiles(tiles, EDGE)):
            first_column = nth_tile(tiles, step, EDGE) * COLUMNS
            columns = first_column + tl.arange(0, COLUMNS)
            k = load_tile(keys, k_strides[1], first_column, k_count, COLUMNS, HEAD_DIM, EDGE)
            v = load_tile(values, v_strides[1], first_column, k_count, COLUMNS, VALUE_DIM, EDGE)
            capped = cap_scores(tl.dot(q, k.T), scoring)
            scores = add_alibi(capped, scoring, slope, (rows + k_count - q_count)[:, None] - columns[None, :])
            if EDGE:
                scores = hide_early(scores, rows, columns, k_count, low)
                scores = hide_late(scores, rows, columns, k_count, high)
            grad_weights = tl.dot(grad_out, v.T)
            weights = tl.exp2(scores * scale - lse[:, None])
            if scoring.seed is not None:
                key_words = position_words(for_keys, first_column, tl.arange(0, COLUMNS))
                kept = survives_dropout(scoring, query_words, key_words)
                grad_weights = tl.where(kept, grad_weights * keep_scale(scoring), 0.0)
            grad_scores = times_cap_derivative(weights, capped, scoring) * (grad_weights - delta[:, None])
            grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q)

    query_grads = head_start(GradQ, grad_q_strides, batch, q_start, head)
    store_tile(query_grads, grad_q_strides[1], first_row, q_count, grad_q * scoring.softmax_scale, HEAD_DIM)


@triton.jit(**FOR_ANY_BATCH)
def key_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    GradK,
    GradV,
    Lse,
    Delta,
    q_strides,
    k_strides,
    v_strides,
    grad_out_strides,
    grad_k_strides,
    grad_v_strides,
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
    """A program owns `ROWS` keys and values of one KV head, and walks the queries of every head in its group.

    Scores are transposed here: rows are keys and columns are queries, so the window's two sides trade places.
    Where both gradients would not fit in the registers, it runs twice, with `GradK` or `GradV` None.
    """
    kv_head = tl.program_id(0) % (heads // GROUP)
    slot = tl.program_id(0) // (heads // GROUP)
    sequence, k_start, k_count, q_start, q_count, first_row = locate(
        slot, cu_seqlens_k, cu_seqlens_q, sequences, key_tokens, query_tokens, ROWS, False
    )
    if first_row >= k_count:
        return

    batch = sequence if cu_seqlens_q is None else sequence * 0
    rows = first_row + tl.arange(0, ROWS)
    low, high = band(k_count, q_count, right, left)
    tiles = column_tiles(first_row, k_count, q_count, low, high, ROWS, COLUMNS)
    keys = head_start(K, k_strides, batch, k_start, kv_head)
    values = head_start(V, v_strides, batch, k_start, kv_head)
    k = load_tile(keys, k_strides[1], first_row, k_count, ROWS, HEAD_DIM)
    v = load_tile(values, v_strides[1], first_row, k_count, ROWS, VALUE_DIM)

    scale = exponent_scale(scoring)
    if scoring.seed is not None:
        for_heads, for_queries, for_keys = dropout_keys(scoring)
        key_words = position_words(for_keys, 0, rows)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    # One flat loop over tiles and heads keeps the load pipeline full from head to head.
    for EDGE in tl.static_range(2):
        for step in range(count_tiles(tiles, EDGE) * GROUP):
            head = kv_head * GROUP + step % GROUP
            first_column = nth_tile(tiles, step // GROUP, EDGE) * COLUMNS
            columns = first_column + tl.arange(0, COLUMNS)
            queries = head_start(Q, q_strides, batch, q_start, head)
            output_grads = head_start(GradOut, grad_out_strides, batch, q_start, head)
            q = load_tile(queries, q_strides[1], first_column, q_count, COLUMNS, HEAD_DIM, EDGE)
            grad_out = load_tile(output_grads, grad_out_strides[1], first_column, q_count, COLUMNS, VALUE_DIM, EDGE)
            statistics = (batch.to(tl.int64) * heads + head) * query_tokens + q_start
            in_sequence = (columns < q_count) | (EDGE == 0)
            lse = tl.load(Lse + statistics + columns, mask=in_sequence, other=0.0) * LOG2_E
            delta = tl.load(Delta + statistics + columns, mask=in_sequence, other=0.0)

            capped = cap_scores(tl.dot(k, q.T), scoring)
            slope = alibi_slope(scoring, sequence, sequences, head, heads)
            scores = add_alibi(capped, scoring, slope, (rows + q_count - k_count)[:, None] - columns[None, :])
            if EDGE:
                scores = hide_early(scores, rows, columns, q_count, low)
                scores = hide_late(scores, rows, columns, q_count, high)
            grad_weights = tl.dot(v, grad_out.T)
            weights = tl.exp2(scores * scale - lse[None, :])
            kept_weights = weights
            if scoring.seed is not None:
                query_words = position_words(for_queries, first_column, tl.arange(0, COLUMNS))
                kept = survives_dropout(scoring, head_word(for_heads, sequence, head, heads) * key_words, query_words)
                kept_weights = tl.where(kept, weights, 0.0)
                grad_weights = tl.where(kept, grad_weights * keep_scale(scoring), 0.0)
            if GradV is not None:
                grad_v = tl.dot(kept_weights.to(q.dtype), grad_out, grad_v)
            if GradK is not None:
                grad_scores = times_cap_derivative(weights, capped, scoring) * (grad_weights - delta[None, :])
                grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k)

    if GradK is not None:
        key_grads = head_start(GradK, grad_k_strides, batch, k_start, kv_head)
        store_tile(key_grads, grad_k_strides[1], first_row, k_count, grad_k * scoring.softmax_scale, HEAD_DIM)
    if GradV is not None:
        value_grads = head_start(GradV, grad_v_strides, batch, k_start, kv_head)
        store_tile(value_grads, grad_v_strides[1], first_row, k_count, grad_v * keep_scale(scoring), VALUE_DIM)
