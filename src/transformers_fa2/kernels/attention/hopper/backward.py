"""The backward kernel, in one pass.

A persistent block owns 128 keys of one KV head, and walks the queries of all heads of its group, so dK and dV stay in
registers to the end. Each of its two warpgroups has 64 of the keys, and holds scores transposed, which makes P a
register operand of the product for dV. The two put dS into shared memory, take a 64 x 64 half of dQ each, and add it to
an fp32 sum in global memory by TMA. The order of those additions varies from run to run.

`full` barriers are signalled by TMA. `owned_free` and `QUERY_GATES` let the loader back in. At `EXCHANGE_GATE` both
halves of dS are there. Its two buffers need no more: a warpgroup that has reached one exchange is done with the last.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..block_utils import band, column_tiles, hide_early, hide_late
from ..scoring import (
    cap_scores,
    dropout_keys,
    exponent_scale,
    head_word,
    keep_scale,
    position_words,
    survives_dropout,
    times_cap_derivative,
)
from .barriers import (
    BOTH_WARPGROUPS,
    FIRST_GATE,
    barriers,
    drain_gates,
    pass_gate,
    release,
    signal,
    slot_of,
    wait_for,
    wait_for_gate,
    wait_for_room,
)
from .registers import accumulator, indices, opaque_zero, operand, start_scores, uniform, zeros
from .scheduling import is_folded, make_mailbox, receive, schedule
from .tma import allocate, async_atomic_add, async_load, channels, coordinates, matrix, part

KEYS = gl.constexpr(128)
GROUP_KEYS = gl.constexpr(64)
STAGES = gl.constexpr(2)
EXCHANGE_GATE = gl.constexpr(FIRST_GATE.value)
QUERY_GATES = gl.constexpr(FIRST_GATE.value + 1)


@gluon.jit
def _query_blocks(work, window, QUERIES: gl.constexpr):
    _, _, _, k_count, _, q_count, first_key = work
    low, high = band(k_count, q_count, window[1], window[0])
    begin, _, _, end = column_tiles(first_key, k_count, q_count, low, high, KEYS, QUERIES)
    return begin, end - begin


@gluon.jit
def _nth_step(work, begin, blocks, step, fold_from, GROUP: gl.constexpr):
    """The head and the block of queries.

    Blocks that start together meet in L2 if they walk from the last query down. They then end at staggered times, so
    that the mirrored tiles of a folded sequence meet if they walk up from the diagonal.
    """
    goes_up = is_folded(work.row_count, fold_from, KEYS) & (2 * work.first_row >= work.row_count)
    return work.head * GROUP + step % GROUP, begin + gl.where(goes_up, step // GROUP, blocks - 1 - step // GROUP)


@gluon.jit
def _load(descriptors, owned, walked, mailbox, window, sizes, fold_from, GROUP: gl.constexpr, PACKED: gl.constexpr):
    Q, K, V, GradOut, Statistics = descriptors
    k_buffer, v_buffer, owned_full, owned_free = owned
    q_buffers, grad_out_buffers, lse_buffers, delta_buffers, full = walked
    QUERIES: gl.constexpr = q_buffers.shape[4]
    WIDTH: gl.constexpr = q_buffers.shape[5]
    query_tokens, kv_heads = sizes[2], sizes[3]
    turn = 0
    use = 0
    work = receive(mailbox, turn, 1)
    while work.row_count > 0:
        kv_head, sequence, k_start, k_count, q_start, q_count, first_key = work
        keys = coordinates(sequence, k_start, k_count, kv_head, first_key, 0, PACKED)
        wait_for_room(owned_free, turn)
        mbarrier.expect(owned_full.index(0), 2 * KEYS * WIDTH * 2)
        async_load(K, keys, owned_full.index(0), k_buffer.index(0))
        async_load(V, keys, owned_full.index(0), v_buffer.index(0))
        first_slot = q_start // QUERIES + sequence if PACKED else sequence * gl.cdiv(query_tokens, QUERIES)
        begin, blocks = _query_blocks(work, window, QUERIES)
        for step in range(blocks * GROUP):
            head, block = _nth_step(work, begin, blocks, step, fold_from, GROUP)
            queries = coordinates(sequence, q_start, q_count, head, block * QUERIES, 0, PACKED)
            statistics = ((first_slot + block) * kv_heads * GROUP + head) * 2 * QUERIES
            slot = slot_of(full, use)
            wait_for_gate(QUERY_GATES, full, use)
            mbarrier.expect(full.index(slot), 2 * QUERIES * (WIDTH * 2 + 4))
            async_load(Q, queries, full.index(slot), q_buffers.index(slot))
            async_load(GradOut, queries, full.index(slot), grad_out_buffers.index(slot))
            async_load(Statistics, [statistics], full.index(slot), lse_buffers.index(slot))
            async_load(Statistics, [statistics + QUERIES], full.index(slot), delta_buffers.index(slot))
            use += 1
        turn += 1
        work = receive(mailbox, turn, 1)
    drain_gates(QUERY_GATES, full, use)


@gluon.jit
def _masked(scores, diagonal, key_count, low, high):
    """Counted from this tile's first key and first query. Queries past the end need no mask: their LSE is +inf."""
    QUERIES: gl.constexpr = scores.shape[1]
    if diagonal + low + GROUP_KEYS - 1 > 0:
        keys, queries, shift = indices(scores)
        scores = hide_early(scores, keys, queries, QUERIES - shift, diagonal + low - shift)
    if (diagonal + high + 1 < QUERIES) | (key_count < GROUP_KEYS):
        keys, queries, shift = indices(scores)
        scores = hide_late(scores, keys, queries, gl.where(keys < key_count, QUERIES, 0), diagonal + high - shift)
    return scores


@gluon.jit
def _add_last_half(GradQ, place, buffer, use):
    """The last step's half of dQ goes out during this step's first products, when its stores have long landed."""
    if use > 0:
        fence_async_shared()
        async_atomic_add(GradQ, place, buffer)


@gluon.jit
def _store_gradient(
    Grad, work, parts, factor, sizes, INDEX: gl.constexpr, HEAD_DIM: gl.constexpr, PACKED: gl.constexpr
):
    """Straight from the registers, so that the next tile's keys can load meanwhile."""
    kv_head, sequence, k_start, k_count, _, _, first_key = work
    _, key_tokens, _, kv_heads = sizes
    for index in gl.static_range(len(parts)):
        gradient = (parts[index] * factor).to(Grad.dtype.element_ty)
        keys = first_key + INDEX * GROUP_KEYS + gl.arange(0, GROUP_KEYS, gl.SliceLayout(1, gradient.type.layout))
        columns = index * parts[0].shape[1] + gl.arange(0, gradient.shape[1], gl.SliceLayout(0, gradient.type.layout))
        tokens = (k_start if PACKED else sequence.to(gl.int64) * key_tokens) + keys.to(gl.int64)
        pointers = Grad + ((tokens * kv_heads + kv_head) * HEAD_DIM)[:, None] + columns[None, :]
        gl.store(pointers, gradient, mask=(keys < k_count)[:, None] & (columns < HEAD_DIM)[None, :])


@gluon.jit
def _start_sums(left, tile, sums, WIDTHS: gl.constexpr, IN_REGISTERS: gl.constexpr):
    """Start to add `left @ tile` to each part of `sums`. The result ends with what must stay alive meanwhile."""
    pending, operands = (), ()
    for index in gl.static_range(len(WIDTHS)):
        operands = operands + (gl.convert_layout(left, operand(WIDTHS[index])) if IN_REGISTERS else left,)
        pending = pending + (warpgroup_mma(operands[index], part(tile, WIDTHS, index), sums[index], is_async=True),)
    return pending + (operands[0],) if IN_REGISTERS else pending


@gluon.jit
def _kept_by_dropout(scoring, hash_keys, sequence, head, heads, first_key, first_query, QUERIES: gl.constexpr):
    for_heads, for_queries, for_keys = hash_keys
    keys = first_key + gl.arange(0, GROUP_KEYS, gl.SliceLayout(1, accumulator(QUERIES)))
    queries = gl.arange(0, QUERIES, gl.SliceLayout(0, accumulator(QUERIES)))
    key_words = head_word(for_heads, sequence, head, heads) * position_words(for_keys, 0, keys)
    return survives_dropout(scoring, key_words, position_words(for_queries, first_query, queries))


@gluon.jit
def _differentiate(
    shared,
    scoring,
    INDEX: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIMS: gl.constexpr,
    WIDTHS: gl.constexpr,
    PACKED: gl.constexpr,
):
    owned, walked, exchange, mailbox, outputs, window, sizes, fold_from = shared
    k_buffer, v_buffer, owned_full, owned_free = owned
    q_buffers, grad_out_buffers, lse_buffers, delta_buffers, full = walked
    GradQ, grad_q_buffers, GradK, GradV = outputs
    QUERIES: gl.constexpr = q_buffers.shape[4]
    PARTS: gl.constexpr = len(WIDTHS)
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, accumulator(QUERIES))
    # This warpgroup's half of a step's dQ. The whole is 64 queries by 128 channels, or 128 by 64.
    FIRST_QUERY: gl.constexpr = INDEX * (QUERIES - 64)
    FIRST_CHANNEL: gl.constexpr = INDEX * (q_buffers.shape[5] - 64)
    CHANNELS: gl.constexpr = WIDTHS[INDEX] if PARTS > 1 else min(WIDTHS[0], 64)
    # Whether the registers can keep dS for the product for dK, which spares shared memory a read.
    HAS_ROOM: gl.constexpr = PARTS > 1 or WIDTHS[0] < 64
    scale, hash_keys = exponent_scale(scoring), dropout_keys(scoring)

    turn = 0
    use = 0
    work = receive(mailbox, turn, 4)
    place = coordinates(work.sequence, work.column_start, work.column_count, work.head, work.first_row, 0, PACKED)
    while work.row_count > 0:
        _, sequence, _, k_count, q_start, q_count, first_key = work
        first_key += INDEX * GROUP_KEYS
        low, high = band(k_count, q_count, window[1], window[0])
        begin, blocks = _query_blocks(work, window, QUERIES)
        grad_k, grad_v = zeros(WIDTHS), zeros(WIDTHS)
        wait_for(owned_full, turn)
        for step in range(blocks * GROUP):
            head, block = _nth_step(work, begin, blocks, step, fold_from, GROUP)
            first_query = block * QUERIES
            only = opaque_zero(use)
            k = matrix(k_buffer, only).slice(INDEX * GROUP_KEYS, GROUP_KEYS)
            v = matrix(v_buffer, only).slice(INDEX * GROUP_KEYS, GROUP_KEYS)
            k_half = matrix(k_buffer, only).slice(FIRST_CHANNEL, CHANNELS, dim=1)
            slot = slot_of(full, use)
            q, grad_out = matrix(q_buffers, slot), matrix(grad_out_buffers, slot)
            wait_for(full, use)
            pending_scores = start_scores(k, q, WIDTHS)
            pending_grads = start_scores(v, grad_out, WIDTHS)
            _add_last_half(GradQ, place, grad_q_buffers.index(INDEX), use)
            next_use = uniform(use + 1)  # here, since at the step's end it would queue behind the stores of dQ
            scores = cap_scores(warpgroup_mma_wait(PARTS, deps=[pending_scores]), scoring)
            scores = _masked(scores, first_key - first_query, k_count - first_key, low, high)
            weights = gl.exp2(scores * scale - lse_buffers.index(slot).load(BY_QUERY)[None, :])
            derivatives = times_cap_derivative(weights, scores, scoring)
            grad_weights = warpgroup_mma_wait(0, deps=[pending_grads])
            if scoring.seed is not None:
                heads = sizes[3] * GROUP
                kept = _kept_by_dropout(scoring, hash_keys, sequence, head, heads, first_key, first_query, QUERIES)
                weights = gl.where(kept, weights, 0.0)
                grad_weights = gl.where(kept, grad_weights, 0.0) * keep_scale(scoring)
            grad_scores = (derivatives * (grad_weights - delta_buffers.index(slot).load(BY_QUERY)[None, :])).to(q.dtype)

            both = exchange.index(use & 1)
            own = both.slice(INDEX * GROUP_KEYS, GROUP_KEYS)
            own.store(grad_scores)
            pending_v = _start_sums(weights.to(q.dtype), grad_out, grad_v, WIDTHS, True)
            fence_async_shared()
            pass_gate(EXCHANGE_GATE, BOTH_WARPGROUPS)
            half = both.slice(FIRST_QUERY, 64, dim=1).permute((1, 0))
            pending_q = warpgroup_mma(half, k_half, zeros((CHANNELS,))[0], use_acc=False, is_async=True)
            pending_k = _start_sums(grad_scores if HAS_ROOM else own, q, grad_k, WIDTHS, HAS_ROOM)
            tma.store_wait(0)
            done = warpgroup_mma_wait(PARTS, deps=(pending_q,) + pending_v)
            grad_v = done[1 : 1 + PARTS]
            channels(matrix(grad_q_buffers, INDEX + only), 0, CHANNELS).store(done[0] * scoring.softmax_scale)
            place = coordinates(sequence, q_start, q_count, head, first_query + FIRST_QUERY, FIRST_CHANNEL, PACKED)
            grad_k = _as_tuple(warpgroup_mma_wait(0, deps=pending_k), len(pending_k))[:PARTS]
            release(QUERY_GATES, full, use)
            use = next_use

        signal(owned_free, turn)
        _store_gradient(GradK, work, grad_k, scoring.softmax_scale, sizes, INDEX, HEAD_DIMS[0], PACKED)
        _store_gradient(GradV, work, grad_v, keep_scale(scoring), sizes, INDEX, HEAD_DIMS[1], PACKED)
        turn += 1
        work = receive(mailbox, turn, 4)
    _add_last_half(GradQ, place, grad_q_buffers.index(INDEX), use)
    tma.store_wait(0)


@gluon.jit
def _as_tuple(results, COUNT: gl.constexpr):
    """`warpgroup_mma_wait` unwraps a single result."""
    return (results,) if COUNT == 1 else results


@gluon.jit(
    do_not_specialize=[
        "sequences",
        "query_tokens",
        "key_tokens",
        "kv_heads",
        "items",
        "left",
        "right",
        "fold_from",
    ],
    do_not_specialize_on_alignment=["cu_seqlens_q", "cu_seqlens_k"],
)
def hopper_backward_kernel(
    Q,
    K,
    V,
    GradOut,
    Statistics,
    GradQ,
    GradK,
    GradV,
    counter,
    cu_seqlens_q,
    cu_seqlens_k,
    sequences,
    query_tokens,
    key_tokens,
    kv_heads,
    items,
    fold_from,
    left,
    right,
    scoring,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    FIRST_PART: gl.constexpr,
    SECOND_PART: gl.constexpr,
):
    HEAD_DIMS: gl.constexpr = HEAD_DIM, VALUE_DIM
    WIDTHS: gl.constexpr = (FIRST_PART, SECOND_PART) if SECOND_PART else (FIRST_PART,)
    PACKED: gl.constexpr = cu_seqlens_q is not None
    QUERIES: gl.constexpr = Q.block_type.shape[3]
    owned = allocate(K, 1), allocate(V, 1), barriers(1, 1), barriers(1, 2)
    walked = (
        allocate(Q, STAGES),
        allocate(GradOut, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, QUERIES], Statistics.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, QUERIES], Statistics.layout),
        barriers(STAGES, 1),
    )
    exchange = gl.allocate_shared_memory(Q.dtype, [2, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    mailbox = make_mailbox(3)
    outputs = GradQ, allocate(GradQ, 2), GradK, GradV
    window, sizes = (left, right), (sequences, key_tokens, query_tokens, kv_heads)
    order = items, 0, 1, fold_from, 0, 0  # a section is one head, and no tile is drawn ahead
    shared = owned, walked, exchange, mailbox, outputs, window, sizes, fold_from
    gl.warp_specialize(
        [
            (_differentiate, (shared, scoring, gl.constexpr(0), GROUP, HEAD_DIMS, WIDTHS, PACKED)),
            (_differentiate, (shared, scoring, gl.constexpr(1), GROUP, HEAD_DIMS, WIDTHS, PACKED)),
            (_load, ((Q, K, V, GradOut, Statistics), owned, walked, mailbox, window, sizes, fold_from, GROUP, PACKED)),
            (schedule, (mailbox, counter, cu_seqlens_k, cu_seqlens_q, sizes, order, KEYS, gl.constexpr(False))),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
