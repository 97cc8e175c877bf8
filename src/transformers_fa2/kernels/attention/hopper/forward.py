"""The forward kernel.

A persistent block has a scheduler warp, a loader warp, and two warpgroups that each own 64 of a tile's rows and share
its keys. The rows are queries of `HEADS` heads of one group, head by head. In one step a warpgroup multiplies its
queries by block `j` of the keys and the weights of block `j - 1` by their values, then takes the softmax while the
other warpgroup has the tensor cores. The steps run on from one tile into the next, in one loop, because the instruction
cache has no room for a second copy of the softmax.

Each ring of buffers has a `full` barrier a slot, which TMA signals, and gates, at which its readers let the loader in.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..block_utils import band, count_tiles, hide_early, hide_late
from ..scoring import (
    LOG2_E,
    LOWEST_SCORE,
    cap_scores,
    dropout_keys,
    exponent_scale,
    finish_softmax,
    head_word,
    position_words,
    survives_dropout,
)
from .barriers import (
    barriers,
    release,
    signal,
    slot_of,
    wait_for,
)
from .loading import KEY_GATES, VALUE_GATES, WARPGROUPS, key_blocks, load, nth_block
from .registers import (
    accumulator,
    any_in_warp_above,
    copied,
    indices,
    lane_sums,
    opaque_zero,
    pack,
    pinned,
    start_scores,
    uniform,
    unpack,
    zero_unless,
    zeros,
)
from .scheduling import Work, make_mailbox, receive, schedule
from .tma import allocate, async_store, channels, matrix, output_coordinates, part


@gluon.jit
def _scaled(outs, factor):
    scaled = ()
    for index in gl.static_range(len(outs)):
        rows = gl.convert_layout(factor, gl.SliceLayout(1, outs[index].type.layout), assert_trivial=True)
        scaled = scaled + (outs[index] * rows[:, None],)
    return scaled


@gluon.jit
def _multiply(q, kv_ring, use, weights, outs, adds, WIDTHS: gl.constexpr):
    """The scores of this step's keys, and the unfinished product of the last step's weights and their values.

    That product either `adds` to `outs` or replaces them.
    """
    k_buffers, v_buffers, full = kv_ring
    k, v = matrix(k_buffers, slot_of(full, use)), matrix(v_buffers, slot_of(full, use))
    wait_for(full, use)
    scores = start_scores(q, k, WIDTHS)
    pending, operands = (), ()
    for index in gl.static_range(len(WIDTHS)):
        operands = operands + (unpack(weights, v.dtype, WIDTHS[index]),)
        product = warpgroup_mma(operands[index], part(v, WIDTHS, index), outs[index], use_acc=adds, is_async=True)
        pending = pending + (product,)
    scores = warpgroup_mma_wait(len(WIDTHS), deps=[scores])
    release(KEY_GATES, full, use)
    return scores, pending + (operands[0],)


@gluon.jit
def _own_rows(work, LAYOUT: gl.constexpr, INDEX: gl.constexpr, QUERIES: gl.constexpr, HEADS: gl.constexpr):
    """The query and the head of each of a warpgroup's rows, and whether the head is one of the tile's."""
    rows = gl.arange(0, 64, LAYOUT)
    own_head = rows // QUERIES
    head = work.head * HEADS + gl.minimum(own_head, HEADS - 1)
    return work.first_row + INDEX * QUERIES + rows % QUERIES, head, own_head < HEADS


@gluon.jit
def _masked(scores, work, window, block, INDEX: gl.constexpr, QUERIES: gl.constexpr):
    _, _, _, q_count, _, k_count, first_row = work
    COLUMNS: gl.constexpr = scores.shape[1]
    low, high = band(q_count, k_count, window[0], window[1])
    # Counted from this block's first key.
    diagonal, key_count = first_row + INDEX * QUERIES - block * COLUMNS, k_count - block * COLUMNS
    if gl.minimum(diagonal + high + 1, key_count) < COLUMNS:
        rows, columns, shift = indices(scores)
        scores = hide_late(scores, rows % QUERIES, columns, key_count - shift, diagonal + high - shift)
    if diagonal + low + QUERIES - 1 > 0:
        rows, columns, shift = indices(scores)
        scores = hide_early(scores, rows % QUERIES, columns, key_count - shift, diagonal + low - shift)
    return scores


@gluon.jit
def _capped(scores, scoring):
    """`cap_scores` for scores that are masked already. The added term vanishes unless the score is -inf."""
    return scores if scoring.softcap is None else cap_scores(scores, scoring) + scores * 2.0**-100


@gluon.jit
def _kept_by_dropout(
    scoring,
    hash_keys,
    work,
    block,
    heads,
    INDEX: gl.constexpr,
    QUERIES: gl.constexpr,
    COLUMNS: gl.constexpr,
    HEADS: gl.constexpr,
):
    for_heads, for_queries, for_keys = hash_keys
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(COLUMNS))
    queries, head, _ = _own_rows(work, BY_ROW, INDEX, QUERIES, HEADS)
    query_words = head_word(for_heads, work.sequence, head, heads) * position_words(for_queries, 0, queries)
    keys = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator(COLUMNS)))
    return survives_dropout(scoring, query_words, position_words(for_keys, block * COLUMNS, keys))


@gluon.jit
def _store(outputs, scoring, work, outs, top, totals, INDEX: gl.constexpr, HEADS: gl.constexpr, PACKED: gl.constexpr):
    Out, buffers, Lse, heads, tokens = outputs
    _, sequence, q_start, q_count, _, _, first_row = work
    QUERIES: gl.constexpr = buffers.shape[4]
    WIDTH: gl.constexpr = buffers.shape[5]
    BY_ROW: gl.constexpr = top.type.layout
    queries, head, is_own = _own_rows(work, BY_ROW, INDEX, QUERIES, HEADS)
    total = gl.convert_layout(gl.sum(totals, 1), top.type.layout, assert_trivial=True)
    factor, lse = finish_softmax(top, total, scoring, head, total != 0)
    outs = _scaled(outs, factor)
    # Above head size 128 the buffer has room for only one part, so the parts go out in turn.
    IN_TURN: gl.constexpr = outs[0].shape[1] == WIDTH
    for index in gl.static_range(len(outs)):
        if IN_TURN or index == 0:
            tma.store_wait(0)
        target = channels(matrix(buffers, INDEX), index * outs[0].shape[1] % WIDTH, outs[index].shape[1])
        target.store(outs[index].to(Out.dtype))
        if IN_TURN or index == len(outs) - 1:
            fence_async_shared()
            row, channel = first_row + INDEX * QUERIES, index * WIDTH if IN_TURN else 0
            place = output_coordinates(sequence, q_start, q_count, work.head * HEADS, heads, row, channel, PACKED)
            async_store(Out, place, buffers.index(INDEX))
    pair = head if PACKED else sequence * heads + head
    gl.store(Lse + pair.to(gl.int64) * tokens + q_start + queries, lse * (1 / LOG2_E), is_own & (queries < q_count))


@gluon.jit
def _attend(
    shared, outputs, scoring, INDEX: gl.constexpr, HEADS: gl.constexpr, WIDTHS: gl.constexpr, PACKED: gl.constexpr
):
    """Weights are powers of 2 against a reference `top`, which need not be the maximum as long as nothing overflows.

    So only edge blocks look for their maximum. Any other block keeps the reference, and a warp repeats the block with a
    new one in the rare case that its weights have grown too large.
    """
    _, q_ring, kv_ring, mailbox, window = shared
    q_buffers, q_full, q_free = q_ring
    k_buffers, _, full = kv_ring
    QUERIES: gl.constexpr = q_buffers.shape[4]
    COLUMNS: gl.constexpr = k_buffers.shape[4]
    LARGEST_WEIGHT: gl.constexpr = 2.0**14 if q_buffers.dtype == gl.float16 else 2.0**30
    scale, hash_keys, heads = exponent_scale(scoring), dropout_keys(scoring), outputs[3]

    # The first step has no block before it, and the last one only finishes the last tile.
    nothing = gl.zeros([64, COLUMNS], gl.float32, accumulator(COLUMNS))
    outs, totals, weights, top = zeros(WIDTHS), lane_sums(nothing), pack(nothing, q_buffers.dtype), gl.max(nothing, 1)
    zero = uniform(0)
    # `use` counts all steps, `turn` the tiles, and `step` the steps of this tile. It starts on a tile with no blocks.
    use, turn, step = zero, zero - 1, zero
    blocks, work = (zero, zero, zero, zero), Work(zero, zero, zero, zero + 1, zero, zero, zero)
    summed_work = work  # the tile that `outs`, `top` and `totals` belong to
    while work.row_count > 0:
        starts_tile = step == blocks[3] - blocks[0]
        adds = step > 1  # else the last step's weights were the first of their tile
        if starts_tile:
            if turn >= 0:
                signal(q_free, turn)
            turn += 1
            work = receive(mailbox, turn, 4)
            blocks, step = key_blocks(work, window, q_buffers, k_buffers), step * 0
            if work.row_count > 0:
                wait_for(q_full, turn)
        q = matrix(q_buffers, slot_of(q_full, turn) * WARPGROUPS + INDEX + opaque_zero(use))
        scores, pending = _multiply(q, kv_ring, use, weights, outs, adds, WIDTHS)
        next_use, block = uniform(use + 1), nth_block(blocks, step)

        moves_top = step < count_tiles(blocks, True)
        if moves_top:
            scores = _masked(scores, work, window, block, INDEX, QUERIES)
        new_top, sums, new_weights, must_repeat = top, totals, weights, gl.to_tensor(True)
        while must_repeat:
            scores = pinned(scores)
            if moves_top:
                highest = _capped(gl.max(scores, 1), scoring) * scale
                new_top = gl.maximum(gl.where(starts_tile, LOWEST_SCORE, top), highest)
            powers = gl.exp2(_capped(scores, scoring) * scale - new_top[:, None])
            sums, new_weights = lane_sums(powers), pack(powers, q_buffers.dtype)
            must_repeat = any_in_warp_above(sums, LARGEST_WEIGHT) & (not moves_top)
            moves_top |= must_repeat
        if scoring.seed is not None:
            kept = _kept_by_dropout(scoring, hash_keys, work, block, heads, INDEX, QUERIES, COLUMNS, HEADS)
            new_weights = zero_unless(kept, new_weights)

        outs = warpgroup_mma_wait(0, deps=pending)[:-1]
        release(VALUE_GATES, full, use)
        weights = copied(new_weights, opaque_zero(use))
        if not moves_top:
            totals += sums
        elif starts_tile:
            if use > 0:
                _store(outputs, scoring, summed_work, outs, top, totals, INDEX, HEADS, PACKED)
            summed_work, totals = work, sums
        else:
            shrink = gl.exp2(top - new_top)
            outs, totals = _scaled(outs, shrink), _scaled((totals,), shrink)[0] + sums
        top, use, step = new_top, next_use, step + 1
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        "sequences",
        "query_tokens",
        "key_tokens",
        "heads",
        "group",
        "items",
        "section_columns",
        "draw_ahead_below",
        "from_both_ends",
        "left",
        "right",
        "table_width",
        "pages",
        "capacity",
        "k_page_pitch",
        "v_page_pitch",
    ],
    do_not_specialize_on_alignment=["cu_seqlens_q", "cu_seqlens_k", "Table"],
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
    scoring,
    sequences,
    query_tokens,
    key_tokens,
    heads,
    group,
    items,
    section_columns,
    draw_ahead_below,
    from_both_ends,
    left,
    right,
    Table,
    table_width,
    pages,
    capacity,
    k_page_pitch,
    v_page_pitch,
    HEADS: gl.constexpr,
    FIRST_PART: gl.constexpr,
    SECOND_PART: gl.constexpr,
    COLUMNS: gl.constexpr,
    PAGE: gl.constexpr,
):
    """With a `Table`, K and V are pages of `PAGE` tokens, or one for each row if that is 0.

    A page's pitch is its stride, counted in tokens.
    """
    PACKED: gl.constexpr = cu_seqlens_q is not None
    WIDTHS: gl.constexpr = (FIRST_PART, SECOND_PART) if SECOND_PART else (FIRST_PART,)
    WIDTH: gl.constexpr = Q.block_type.shape[4]
    Q_STAGES: gl.constexpr = 2 if WIDTH <= 128 else 1
    STAGES: gl.constexpr = 3 if WIDTH == 64 else 2
    q_ring = allocate(Q, Q_STAGES * WARPGROUPS), barriers(Q_STAGES, 1), barriers(Q_STAGES, WARPGROUPS)
    k_buffers = gl.allocate_shared_memory(K.dtype, [STAGES, 1, 1, 1, COLUMNS, WIDTH], K.layout)
    v_buffers = gl.allocate_shared_memory(V.dtype, [STAGES, 1, 1, 1, COLUMNS, WIDTH], V.layout)
    mailbox = make_mailbox(WARPGROUPS + 1)
    shared = (Q, K, V), q_ring, (k_buffers, v_buffers, barriers(STAGES, 1)), mailbox, (left, right)
    outputs = Out, allocate(Out, WARPGROUPS), Lse, heads, query_tokens
    paging, pitches = (table_width, pages, capacity), (k_page_pitch, v_page_pitch)
    sizes = sequences, query_tokens, key_tokens, heads // HEADS
    order = items, section_columns, group // HEADS, 2**30, draw_ahead_below, from_both_ends  # no sequence is folded
    BLOCK: gl.constexpr = WARPGROUPS * Q.block_type.shape[3]
    gl.warp_specialize(
        [
            (_attend, (shared, outputs, scoring, gl.constexpr(0), HEADS, WIDTHS, PACKED)),
            (_attend, (shared, outputs, scoring, gl.constexpr(1), HEADS, WIDTHS, PACKED)),
            (load, (shared, group, Table, paging, pitches, HEADS, PAGE, PACKED)),
            (schedule, (mailbox, counter, cu_seqlens_q, cu_seqlens_k, sizes, order, BLOCK, gl.constexpr(True))),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
