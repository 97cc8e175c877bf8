"""The loader warp of the forward kernel, and the order of key blocks that it shares with the warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..block_utils import band, column_tiles, count_tiles, nth_tile
from .barriers import FIRST_GATE, drain_gates, slot_of, wait_for_gate, wait_for_room
from .scheduling import receive
from .tma import async_load, coordinates, reinterpret

WARPGROUPS = gl.constexpr(2)
# Up to three gates each for the slots of the keys and of the values.
KEY_GATES = gl.constexpr(FIRST_GATE.value)
VALUE_GATES = gl.constexpr(FIRST_GATE.value + 3)


@gluon.jit
def key_blocks(work, window, q_buffers, k_buffers):
    """`block_utils.column_tiles`, with the last block always on the edge. A tile with no key gets one, all masked."""
    QUERIES: gl.constexpr = WARPGROUPS * q_buffers.shape[4]
    COLUMNS: gl.constexpr = k_buffers.shape[4]
    _, _, _, q_count, _, k_count, first_row = work
    low, high = band(q_count, k_count, window[0], window[1])
    begin, inner_begin, inner_end, end = column_tiles(first_row, q_count, k_count, low, high, QUERIES, COLUMNS)
    end = gl.maximum(end, begin + 1)
    inner_end = gl.minimum(inner_end, end - 1)
    return begin, gl.minimum(inner_begin, inner_end), inner_end, end


@gluon.jit
def nth_block(blocks, step):
    """The edge blocks come first, and each kind from its last down."""
    edges_left = count_tiles(blocks, True) - 1 - step
    return gl.where(edges_left >= 0, nth_tile(blocks, edges_left, True), blocks[2] + edges_left)


@gluon.jit
def _find_pieces(block, Table, paging, PIECE: gl.constexpr, COLUMNS: gl.constexpr, PAGE: gl.constexpr):
    """Each piece's page, its first slot there and its number of keys, which is 0 behind the window.

    Without a `Table` there are no pieces.
    """
    sequence, _, k_count, _, column, oldest = block
    table_width, pages, capacity = paging
    found = ()
    for piece in gl.static_range(0 if Table is None else COLUMNS // PIECE):
        row = Table + sequence.to(gl.int64) * table_width
        first = (column + piece * PIECE).to(gl.uint32)
        count = gl.minimum(gl.minimum(k_count, capacity) - first.to(gl.int32), PIECE)
        count = gl.where(first.to(gl.int32) + PIECE > oldest, gl.maximum(count, 0), 0)
        page = gl.load(row + (first // PAGE if PAGE > 0 else 0), mask=count > 0, other=0)
        slot = (first % PAGE if PAGE > 0 else first).to(gl.int32)
        found = found + ((gl.minimum(gl.maximum(page, 0), pages - 1), slot, count),)
    return found


@gluon.jit
def _load_block(descriptor, buffers, slot, full, block, pieces_found, pitch, PACKED: gl.constexpr):
    """A paged block comes in pieces of at most one page and of 64 channels, which is how shared memory holds a tile.

    To TMA each piece is a packed sequence, so slots past the row's length give zeros.
    """
    sequence, k_start, k_count, kv_head, column, _ = block
    PIECES: gl.constexpr = len(pieces_found)
    if PIECES == 0:
        place = coordinates(sequence, k_start, k_count, kv_head, column, 0, PACKED)
        async_load(descriptor, place, full, buffers.index(slot))
    else:
        STRIPS: gl.constexpr = buffers.shape[5] // 64
        SHAPE: gl.constexpr = [buffers.shape[0] * STRIPS * PIECES, 1, 1, 1, buffers.shape[4] // PIECES, 64]
        pieces = reinterpret(buffers, descriptor.dtype, SHAPE, descriptor.layout)
        for piece in gl.static_range(PIECES):
            page, first_slot, count = pieces_found[piece]
            for strip in gl.static_range(STRIPS):
                place = coordinates(sequence, page * pitch + first_slot, count, kv_head, 0, 64 * strip, True)
                async_load(descriptor, place, full, pieces.index((slot * STRIPS + strip) * PIECES + piece))


@gluon.jit
def load(shared, group, Table, paging, pitches, HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr):
    """A step's slot gets one block's keys and the values of the block before, under one `full` barrier.

    The first step's values and the last step's keys are those of a block at position 0, and nobody uses their product.
    """
    descriptors, q_ring, kv_ring, mailbox, window = shared
    Q, K, V = descriptors
    q_buffers, q_full, q_free = q_ring
    k_buffers, v_buffers, full = kv_ring
    QUERIES: gl.constexpr = q_buffers.shape[4]
    COLUMNS: gl.constexpr = k_buffers.shape[4]
    PIECE: gl.constexpr = K.block_type.shape[3]
    zero = gl.to_tensor(0)
    use, turn, q_count, last_block = zero, zero, zero + 1, (zero, zero, zero, zero, zero, zero)
    while q_count > 0:
        work = receive(mailbox, turn, 1)
        head, sequence, q_start, q_count, k_start, k_count, first_row = work
        head *= HEADS
        if q_count > 0:
            q_slot = slot_of(q_full, turn)
            wait_for_room(q_free, turn)
            mbarrier.expect(q_full.index(q_slot), WARPGROUPS * 64 * q_buffers.shape[5] * 2)
            for index in gl.static_range(WARPGROUPS):
                place = coordinates(sequence, q_start, q_count, head, first_row + index * QUERIES, 0, PACKED)
                async_load(Q, place, q_full.index(q_slot), q_buffers.index(q_slot * WARPGROUPS + index))
        blocks = key_blocks(work, window, q_buffers, k_buffers)
        kv_head, oldest = head // group, k_count - q_count - window[0]
        for step in range(blocks[3] - blocks[0]):
            block = sequence, k_start, k_count, kv_head, nth_block(blocks, step) * COLUMNS, oldest
            slot = slot_of(full, use)
            # The pages are looked up before each wait, which hides those loads.
            pieces = _find_pieces(block, Table, paging, PIECE, COLUMNS, PAGE)
            wait_for_gate(KEY_GATES, full, use)
            mbarrier.expect(full.index(slot), 2 * COLUMNS * k_buffers.shape[5] * 2)
            _load_block(K, k_buffers, slot, full.index(slot), block, pieces, pitches[0], PACKED)
            pieces = _find_pieces(last_block, Table, paging, PIECE, COLUMNS, PAGE)
            wait_for_gate(VALUE_GATES, full, use)
            _load_block(V, v_buffers, slot, full.index(slot), last_block, pieces, pitches[1], PACKED)
            last_block = block
            use += 1
        turn += 1
    drain_gates(KEY_GATES, full, use)
    drain_gates(VALUE_GATES, full, use)
