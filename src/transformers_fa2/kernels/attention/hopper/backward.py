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

from ..block_utils import LOG2_E, band, column_tiles, hide_early, hide_late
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
from .registers import accumulator, indices, opaque_zero, operand, uniform
from .scheduling import is_folded, make_mailbox, receive, schedule
from .tma import allocate, async_atomic_add, async_load, coordinates, matrix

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
    goes_up = is_folded(work[3], fold_from, KEYS) & (2 * work[6] >= work[3])
    return work[0] * GROUP + step % GROUP, begin + gl.where(goes_up, step // GROUP, blocks - 1 - step // GROUP)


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
    while work[3] > 0:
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
def _store_gradient(Grad, work, gradient, sizes, INDEX: gl.constexpr, HEAD_DIM: gl.constexpr, PACKED: gl.constexpr):
    """Straight from the registers, so that the next tile's keys can load meanwhile."""
    kv_head, sequence, k_start, k_count, _, _, first_key = work
    key_tokens, kv_heads = sizes[1], sizes[3]
    layout: gl.constexpr = gradient.type.layout
    keys = first_key + INDEX * GROUP_KEYS + gl.arange(0, GROUP_KEYS, gl.SliceLayout(1, layout))
    channels = gl.arange(0, gradient.shape[1], gl.SliceLayout(0, layout))
    tokens = (k_start if PACKED else sequence.to(gl.int64) * key_tokens) + keys.to(gl.int64)
    pointers = Grad + ((tokens * kv_heads + kv_head) * HEAD_DIM)[:, None] + channels[None, :]
    gl.store(
        pointers, gradient.to(Grad.dtype.element_ty), mask=(keys < k_count)[:, None] & (channels < HEAD_DIM)[None, :]
    )


@gluon.jit
def _differentiate(shared, INDEX: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr, PACKED: gl.constexpr):
    owned, walked, exchange, mailbox, outputs, window, sizes, fold_from, softmax_scale = shared
    k_buffer, v_buffer, owned_full, owned_free = owned
    q_buffers, grad_out_buffers, lse_buffers, delta_buffers, full = walked
    GradQ, grad_q_buffers, GradK, GradV = outputs
    QUERIES: gl.constexpr = q_buffers.shape[4]
    WIDTH: gl.constexpr = q_buffers.shape[5]
    SCORES: gl.constexpr = accumulator(QUERIES)
    GRADIENT: gl.constexpr = accumulator(WIDTH)
    HALF: gl.constexpr = accumulator(64)
    OPERAND: gl.constexpr = operand(WIDTH)
    # This warpgroup's half of dQ, which is 64 x 128 or 128 x 64.
    FIRST_QUERY: gl.constexpr = INDEX * (QUERIES - 64)
    FIRST_CHANNEL: gl.constexpr = INDEX * (WIDTH - 64)
    zeros = gl.zeros([GROUP_KEYS, QUERIES], gl.float32, SCORES)
    scale = softmax_scale * LOG2_E

    turn = 0
    use = 0
    work = receive(mailbox, turn, 4)
    place = coordinates(work[1], work[4], work[5], work[0], work[6], 0, PACKED)
    while work[3] > 0:
        _, sequence, _, k_count, q_start, q_count, first_key = work
        first_key += INDEX * GROUP_KEYS
        low, high = band(k_count, q_count, window[1], window[0])
        begin, blocks = _query_blocks(work, window, QUERIES)
        grad_k = gl.zeros([GROUP_KEYS, WIDTH], gl.float32, GRADIENT)
        grad_v = gl.zeros([GROUP_KEYS, WIDTH], gl.float32, GRADIENT)
        wait_for(owned_full, turn)
        for step in range(blocks * GROUP):
            head, block = _nth_step(work, begin, blocks, step, fold_from, GROUP)
            first_query = block * QUERIES
            only = opaque_zero(use)
            k = matrix(k_buffer, only).slice(INDEX * GROUP_KEYS, GROUP_KEYS)
            v = matrix(v_buffer, only).slice(INDEX * GROUP_KEYS, GROUP_KEYS)
            k_half = matrix(k_buffer, only).slice(FIRST_CHANNEL, 64, dim=1)
            slot = slot_of(full, use)
            q, grad_out = matrix(q_buffers, slot), matrix(grad_out_buffers, slot)
            wait_for(full, use)
            pending_scores = warpgroup_mma(k, q.permute((1, 0)), zeros, use_acc=False, is_async=True)
            pending_grads = warpgroup_mma(v, grad_out.permute((1, 0)), zeros, use_acc=False, is_async=True)
            _add_last_half(GradQ, place, grad_q_buffers.index(INDEX), use)
            next_use = uniform(use + 1)  # here, since at the step's end it would queue behind the stores of dQ
            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            scores = _masked(scores, first_key - first_query, k_count - first_key, low, high)
            weights = gl.exp2(scores * scale - lse_buffers.index(slot).load(gl.SliceLayout(0, SCORES))[None, :])
            grad_weights = warpgroup_mma_wait(0, deps=[pending_grads])
            grad_scores = weights * (grad_weights - delta_buffers.index(slot).load(gl.SliceLayout(0, SCORES))[None, :])
            grad_scores = grad_scores.to(q.dtype)

            both = exchange.index(use & 1)
            own = both.slice(INDEX * GROUP_KEYS, GROUP_KEYS)
            own.store(grad_scores)
            weight_operand = gl.convert_layout(weights.to(q.dtype), OPERAND)
            pending_v = warpgroup_mma(weight_operand, grad_out, grad_v, is_async=True)
            fence_async_shared()
            pass_gate(EXCHANGE_GATE, BOTH_WARPGROUPS)
            half = both.slice(FIRST_QUERY, 64, dim=1).permute((1, 0))
            pending_q = warpgroup_mma(half, k_half, gl.zeros([64, 64], gl.float32, HALF), use_acc=False, is_async=True)
            pending_k = warpgroup_mma(own, q, grad_k, is_async=True)
            tma.store_wait(0)
            grad_v, grad_q = warpgroup_mma_wait(1, deps=[pending_v, pending_q, weight_operand])[:2]
            matrix(grad_q_buffers, INDEX + only).store(grad_q * softmax_scale)
            place = coordinates(sequence, q_start, q_count, head, first_query + FIRST_QUERY, FIRST_CHANNEL, PACKED)
            grad_k = warpgroup_mma_wait(0, deps=[pending_k])
            release(QUERY_GATES, full, use)
            use = next_use

        signal(owned_free, turn)
        _store_gradient(GradK, work, grad_k * softmax_scale, sizes, INDEX, HEAD_DIM, PACKED)
        _store_gradient(GradV, work, grad_v, sizes, INDEX, HEAD_DIM, PACKED)
        turn += 1
        work = receive(mailbox, turn, 4)
    _add_last_half(GradQ, place, grad_q_buffers.index(INDEX), use)
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        "sequences",
        "query_tokens",
        "key_tokens",
        "kv_heads",
        "items",
        "section",
        "last_section",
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
    section,
    last_section,
    fold_from,
    left,
    right,
    softmax_scale,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
):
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
    order = items, section, last_section, fold_from
    shared = owned, walked, exchange, mailbox, outputs, window, sizes, fold_from, softmax_scale
    gl.warp_specialize(
        [
            (_differentiate, (shared, gl.constexpr(0), GROUP, HEAD_DIM, PACKED)),
            (_differentiate, (shared, gl.constexpr(1), GROUP, HEAD_DIM, PACKED)),
            (_load, ((Q, K, V, GradOut, Statistics), owned, walked, mailbox, window, sizes, fold_from, GROUP, PACKED)),
            (schedule, (mailbox, counter, cu_seqlens_k, cu_seqlens_q, sizes, order, KEYS, gl.constexpr(False))),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
