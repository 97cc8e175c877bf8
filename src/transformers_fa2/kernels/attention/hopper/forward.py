"""The forward kernel.

A persistent block has a scheduler warp, a loader warp, and two warpgroups that each own 64 of a tile's queries
and share its keys. In one step a warpgroup multiplies its queries by block `j` of the keys and the weights of block
`j - 1` by their values, then takes the softmax while the other warpgroup has the tensor cores. The steps run on from
one tile into the next.

Each ring of buffers has a `full` barrier a slot, which TMA signals, and a gate, at which its readers let the loader in.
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

from ..block_utils import LOG2_E, band, column_tiles, count_tiles, hide_early, hide_late, nth_tile
from ..forward import LOWEST_SCORE
from .barriers import (
    BOTH_WARPGROUPS,
    FIRST_GATE,
    arrive_at_gate,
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
from .registers import (
    accumulator,
    exp2_partly_by_polynomial,
    indices,
    lane_sums,
    opaque_zero,
    pack,
    scale_unless_one,
    uniform,
    unpack,
)
from .scheduling import make_mailbox, receive, schedule
from .tma import allocate, async_load, async_store, coordinates, matrix

WARPGROUPS = gl.constexpr(2)
GROUP_ROWS = gl.constexpr(64)
ROWS = gl.constexpr(128)
COLUMNS = gl.constexpr(128)
# At head size 128, weights are taken against an old maximum until one would pass 2 to this power, so the output is
# seldom rescaled. For narrower outputs the branch costs more than it saves.
TOP_SLACK = gl.constexpr(8.0)
# Up to three gates each for the slots of the keys and of the values, then two for the warpgroups' turns.
KEY_GATES = gl.constexpr(FIRST_GATE.value)
VALUE_GATES = gl.constexpr(FIRST_GATE.value + 3)
TURN_GATES = gl.constexpr(FIRST_GATE.value + 6)


@gluon.jit
def _key_blocks(work, window):
    """`tiling.column_tiles`, with the last block always on the edge. A tile with no key gets one, all masked."""
    _, _, _, q_count, _, k_count, first_row = work
    low, high = band(q_count, k_count, window[0], window[1])
    begin, inner_begin, inner_end, end = column_tiles(first_row, q_count, k_count, low, high, ROWS, COLUMNS)
    end = gl.maximum(end, begin + 1)
    inner_end = gl.minimum(inner_end, end - 1)
    return begin, gl.minimum(inner_begin, inner_end), inner_end, end


@gluon.jit
def _nth_column(blocks, step, EDGE: gl.constexpr):
    """The edge blocks come first, and each kind from its last down."""
    return nth_tile(blocks, count_tiles(blocks, EDGE) - 1 - step, EDGE) * COLUMNS


@gluon.jit
def _load_block(descriptor, ring, use, place, GATES: gl.constexpr):
    buffers, full = ring
    slot = slot_of(full, use)
    wait_for_gate(GATES, full, use)
    mbarrier.expect(full.index(slot), COLUMNS * buffers.shape[5] * 2)
    async_load(descriptor, place, full.index(slot), buffers.index(slot))


@gluon.jit
def _load(descriptors, rings, mailbox, window, group, PACKED: gl.constexpr):
    """In the order of use: a block's values come after the next block's keys."""
    Q, K, V = descriptors
    q_buffers, q_full, q_free = rings[0]
    turn = 0
    use = 0
    work = receive(mailbox, turn, 1)
    values = coordinates(work[1], work[4], work[5], work[0], work[6], 0, PACKED)
    while work[3] > 0:
        head, sequence, q_start, q_count, k_start, k_count, first_row = work
        wait_for_room(q_free, turn)
        mbarrier.expect(q_full.index(turn & 1), ROWS * q_buffers.shape[5] * 2)
        for index in gl.static_range(WARPGROUPS):
            place = coordinates(sequence, q_start, q_count, head, first_row + index * GROUP_ROWS, 0, PACKED)
            async_load(Q, place, q_full.index(turn & 1), q_buffers.index((turn & 1) * WARPGROUPS + index))
        blocks = _key_blocks(work, window)
        edges = count_tiles(blocks, True)
        for step in range(blocks[3] - blocks[0]):
            column = gl.where(step < edges, _nth_column(blocks, step, True), _nth_column(blocks, step - edges, False))
            keys = coordinates(sequence, k_start, k_count, head // group, column, 0, PACKED)
            _load_block(K, rings[1], use, keys, KEY_GATES)
            if use > 0:
                _load_block(V, rings[2], use - 1, values, VALUE_GATES)
            values = keys
            use += 1
        turn += 1
        work = receive(mailbox, turn, 1)
    if use > 0:
        _load_block(V, rings[2], use - 1, values, VALUE_GATES)
    drain_gates(KEY_GATES, rings[1][1], use)
    drain_gates(VALUE_GATES, rings[2][1], use)


@gluon.jit
def _part(tile, WIDTHS: gl.constexpr, INDEX: gl.constexpr):
    """Head sizes 80 and 96 are loaded 128 wide, and multiplied as 64 channels and the rest."""
    return tile if len(WIDTHS) == 1 else tile.slice(64 * INDEX, WIDTHS[INDEX], dim=1)


@gluon.jit
def _zeros(WIDTHS: gl.constexpr):
    outs = ()
    for index in gl.static_range(len(WIDTHS)):
        outs = outs + (gl.zeros([GROUP_ROWS, WIDTHS[index]], gl.float32, accumulator(WIDTHS[index])),)
    return outs


@gluon.jit
def _scaled(outs, factor, LAZY: gl.constexpr = False):
    scaled = ()
    for index in gl.static_range(len(outs)):
        rows = gl.convert_layout(factor, gl.SliceLayout(1, outs[index].type.layout), assert_trivial=True)
        scaled = scaled + (scale_unless_one(outs[index], rows) if LAZY else outs[index] * rows[:, None],)
    return scaled


@gluon.jit
def _start_scores(rings, turn, use, INDEX: gl.constexpr, WIDTHS: gl.constexpr):
    q_buffers, k_ring = rings[0][0], rings[1]
    q = matrix(q_buffers, (turn & 1) * WARPGROUPS + INDEX + opaque_zero(use))
    k = matrix(k_ring[0], slot_of(k_ring[1], use))
    scores = gl.zeros([GROUP_ROWS, COLUMNS], gl.float32, accumulator(COLUMNS))
    for index in gl.static_range(len(WIDTHS)):
        keys = _part(k, WIDTHS, index).permute((1, 0))
        scores = warpgroup_mma(_part(q, WIDTHS, index), keys, scores, use_acc=index > 0, is_async=True)
    return scores


@gluon.jit
def _multiply(rings, turn, use, weights, outs, has_keys, INDEX: gl.constexpr, WIDTHS: gl.constexpr):
    """One turn at the tensor cores: the scores of block `use + 1`, and the weights of block `use` by their values."""
    v_buffers, v_full = rings[2]
    pass_gate(TURN_GATES + INDEX, BOTH_WARPGROUPS)
    scores = _start_scores(rings, turn, use + 1, INDEX, WIDTHS)
    wait_for(v_full, use)
    v = matrix(v_buffers, slot_of(v_full, use))
    pending, operands = (), ()
    for index in gl.static_range(len(WIDTHS)):
        operands = operands + (unpack(weights, v.dtype, WIDTHS[index]),)
        pending = pending + (warpgroup_mma(operands[index], _part(v, WIDTHS, index), outs[index], is_async=True),)
    arrive_at_gate(TURN_GATES + (INDEX + 1) % WARPGROUPS, BOTH_WARPGROUPS)
    scores = warpgroup_mma_wait(len(WIDTHS), deps=[scores])
    if has_keys:
        release(KEY_GATES, rings[1][1], use + 1)
    return scores, pending + (operands[0],)


@gluon.jit
def _finish_product(rings, use, pending):
    outs = warpgroup_mma_wait(0, deps=pending)[:-1]
    release(VALUE_GATES, rings[2][1], use)
    return outs


@gluon.jit
def _masked(scores, work, window, first_column, INDEX: gl.constexpr):
    low, high = band(work[3], work[5], window[0], window[1])
    # Counted from this block's first key.
    diagonal, key_count = work[6] + INDEX * GROUP_ROWS - first_column, work[5] - first_column
    if gl.minimum(diagonal + high + 1, key_count) < COLUMNS:
        rows, columns, shift = indices(scores)
        scores = hide_late(scores, rows, columns, key_count - shift, diagonal + high - shift)
    if diagonal + low + GROUP_ROWS - 1 > 0:
        rows, columns, shift = indices(scores)
        scores = hide_early(scores, rows, columns, key_count - shift, diagonal + low - shift)
    return scores


@gluon.jit
def _softmax(scores, top, scale, LAZY: gl.constexpr = False, SPARE_UNITS: gl.constexpr = False):
    """The new reference for the scores, and the weights."""
    highest = gl.max(scores, 1) * scale
    top = gl.where(highest > top + TOP_SLACK, highest, top) if LAZY else gl.maximum(top, highest)
    exponents = scores * scale - top[:, None]
    return top, exp2_partly_by_polynomial(exponents) if SPARE_UNITS else gl.exp2(exponents)


@gluon.jit
def _store(outputs, work, outs, top, totals, INDEX: gl.constexpr, WIDTHS: gl.constexpr, PACKED: gl.constexpr):
    Out, buffers, Lse, heads, tokens = outputs
    head, sequence, q_start, q_count, _, _, first_row = work
    first_row += INDEX * GROUP_ROWS
    total = gl.convert_layout(gl.sum(totals, 1), top.type.layout, assert_trivial=True)
    no_key = total == 0
    total = gl.where(no_key, 1.0, total)
    outs = _scaled(outs, 1.0 / total)
    tma.store_wait(0)
    for index in gl.static_range(len(WIDTHS)):
        _part(matrix(buffers, INDEX), WIDTHS, index).store(outs[index].to(Out.dtype))
    fence_async_shared()
    async_store(Out, coordinates(sequence, q_start, q_count, head, first_row, 0, PACKED), buffers.index(INDEX))
    rows = first_row + gl.arange(0, GROUP_ROWS, top.type.layout)
    lse = gl.where(no_key, float("inf"), (top + gl.log2(total)) * (1 / LOG2_E))
    pair = head if PACKED else sequence * heads + head
    gl.store(Lse + pair.to(gl.int64) * tokens + q_start + rows, lse, mask=rows < q_count)


@gluon.jit
def _attend(shared, INDEX: gl.constexpr, WIDTHS: gl.constexpr, PACKED: gl.constexpr):
    rings, mailbox, outputs, window, scale = shared
    q_buffers, q_full, q_free = rings[0]
    k_full = rings[1][1]
    LAZY: gl.constexpr = WIDTHS[0] == 128  # see TOP_SLACK
    lowest = gl.full([GROUP_ROWS], LOWEST_SCORE, gl.float32, gl.SliceLayout(1, accumulator(COLUMNS)))
    if INDEX == WARPGROUPS - 1:
        arrive_at_gate(TURN_GATES, BOTH_WARPGROUPS)

    turn = 0
    use = 0  # of the rings, by the block that `weights` belongs to
    work = receive(mailbox, turn, 4)
    blocks = _key_blocks(work, window)
    if work[3] > 0:
        wait_for(q_full, turn)
        wait_for(k_full, use)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(rings, turn, use, INDEX, WIDTHS)])
    if work[3] > 0:
        release(KEY_GATES, k_full, use)
    top, exponentials = _softmax(_masked(scores, work, window, _nth_column(blocks, 0, True), INDEX), lowest, scale)
    totals, weights = lane_sums(exponentials), pack(exponentials, q_buffers.dtype)

    while work[3] > 0:
        outs = _zeros(WIDTHS)
        for INNER in gl.static_range(2):
            for step in range(1 - INNER, count_tiles(blocks, INNER == 0)):
                wait_for(k_full, use + 1)
                scores, pending = _multiply(rings, turn, use, weights, outs, True, INDEX, WIDTHS)
                next_use = uniform(use + 1)
                if INNER == 0:
                    scores = _masked(scores, work, window, _nth_column(blocks, step, True), INDEX)
                new_top, exponentials = _softmax(scores, top, scale, LAZY, INNER == 1 and WIDTHS == (64,))
                shrink = gl.exp2(top - new_top)
                top, totals = new_top, _scaled((totals,), shrink)[0] + lane_sums(exponentials)
                outs = _finish_product(rings, use, pending)
                outs = _scaled(outs, shrink, LAZY)
                weights = pack(exponentials, q_buffers.dtype)
                use = next_use

        # The tile's last product shares a step with the next tile's first. After the last tile that reads stale data.
        signal(q_free, turn)
        turn += 1
        next_work = receive(mailbox, turn, 4)
        if next_work[3] > 0:
            wait_for(q_full, turn)
            wait_for(k_full, use + 1)
        scores, pending = _multiply(rings, turn, use, weights, outs, next_work[3] > 0, INDEX, WIDTHS)
        blocks = _key_blocks(next_work, window)
        scores = _masked(scores, next_work, window, _nth_column(blocks, 0, True), INDEX)
        outs = _finish_product(rings, use, pending)
        new_top, exponentials = _softmax(scores, lowest, scale)
        weights = pack(exponentials, q_buffers.dtype)
        new_totals = lane_sums(exponentials)
        _store(outputs, work, outs, top, totals, INDEX, WIDTHS, PACKED)
        work, top, totals = next_work, new_top, new_totals
        use = uniform(use + 1)
    if INDEX == 0:
        pass_gate(TURN_GATES, BOTH_WARPGROUPS)
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        "sequences",
        "query_tokens",
        "key_tokens",
        "heads",
        "items",
        "section",
        "last_section",
        "fold_from",
        "left",
        "right",
        "group",
    ],
    do_not_specialize_on_alignment=["cu_seqlens_q", "cu_seqlens_k"],
)
def hopper_forward_kernel(
    Q,
    K,
    V,
    Out,
    Lse,
    counter,
    cu_seqlens_q,
    cu_seqlens_k,
    sequences,
    query_tokens,
    key_tokens,
    heads,
    items,
    section,
    last_section,
    fold_from,
    left,
    right,
    softmax_scale,
    group,
    HEAD_DIM: gl.constexpr,
):
    PACKED: gl.constexpr = cu_seqlens_q is not None
    WIDTHS: gl.constexpr = (HEAD_DIM,) if HEAD_DIM % 64 == 0 else (64, HEAD_DIM - 64)
    STAGES: gl.constexpr = 3 if HEAD_DIM == 64 else 2
    rings = (
        (allocate(Q, 2 * WARPGROUPS), barriers(2, 1), barriers(2, WARPGROUPS)),
        (allocate(K, STAGES), barriers(STAGES, 1)),
        (allocate(V, STAGES), barriers(STAGES, 1)),
    )
    mailbox, window = make_mailbox(WARPGROUPS + 1), (left, right)
    outputs = Out, allocate(Out, WARPGROUPS), Lse, heads, query_tokens
    shared = rings, mailbox, outputs, window, softmax_scale * LOG2_E
    sizes = sequences, query_tokens, key_tokens, heads
    order = items, section, last_section, fold_from
    gl.warp_specialize(
        [
            (_attend, (shared, gl.constexpr(0), WIDTHS, PACKED)),
            (_attend, (shared, gl.constexpr(1), WIDTHS, PACKED)),
            (_load, ((Q, K, V), rings, mailbox, window, group, PACKED)),
            (schedule, (mailbox, counter, cu_seqlens_q, cu_seqlens_k, sizes, order, ROWS, gl.constexpr(True))),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
