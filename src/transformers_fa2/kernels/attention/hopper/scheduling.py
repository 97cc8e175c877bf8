"""One warp of each persistent block draws tiles from a shared counter, and hands them on through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..block_utils import locate
from .barriers import barriers, signal, wait_for, wait_for_room
from .registers import uniform

FIELDS = gl.constexpr(8)


@gluon.jit
def make_mailbox(READERS: gl.constexpr):
    """The fields of one tile, a barrier for their arrival, and one for every reader's having taken them."""
    fields = gl.allocate_shared_memory(gl.int32, [FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return fields, barriers(1, 1), barriers(1, READERS)


@gluon.jit
def _post(mailbox, turn, values):
    fields, full, free = mailbox
    index = gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [1], [0]))
    packed = index * 0
    for field in gl.static_range(len(values)):
        packed = gl.where(index == field, values[field], packed)
    wait_for_room(free, turn)
    fields.store(packed)
    signal(full, turn)


@gluon.jit
def receive(mailbox, turn, WARPS: gl.constexpr):
    """The head, and what `tiling.locate` returns. A row count of 0 ends the block's work."""
    fields, full, free = mailbox
    layout: gl.constexpr = gl.BlockedLayout([FIELDS], [32], [WARPS], [0])  # every thread holds every field
    wait_for(full, turn)
    packed, index = fields.load(layout), gl.arange(0, FIELDS, layout)
    values = ()
    for field in gl.static_range(7):
        values = values + (uniform(gl.sum(gl.where(index == field, packed, 0), 0)),)
    signal(free, turn)
    return values


@gluon.jit
def is_folded(row_count, fold_from, BLOCK: gl.constexpr):
    return gl.cdiv(row_count, BLOCK) >= fold_from


@gluon.jit
def _hand_on(mailbox, turn, head, tile, first_row):
    _post(mailbox, turn, (head, tile[0], tile[1], tile[2], tile[3], tile[4], first_row))
    # Draw no further ahead: a tile might wait behind a long one while other blocks are idle.
    wait_for_room(mailbox[2], turn + 1)
    return turn + 1


@gluon.jit
def schedule(mailbox, counter, cu_rows, cu_columns, sizes, order, BLOCK: gl.constexpr, LAST_FIRST: gl.constexpr):
    """Tiles go out longest first within a section, whose heads' data fits in L2.

    A packed batch's sections are its sequences. A dense batch's are `section` of its (batch entry, head) pairs, and
    all from the pair `last_section` on are one, with enough short tiles to let the blocks end together.

    A sequence of at least `fold_from` tiles is folded: whoever draws a tile of its first half takes the mirrored one
    too. Under a causal mask all such draws are equally long, so the blocks stay in step and share what they read.
    """
    sequences, rows, columns, heads = sizes
    items, section, last_section, fold_from = order
    item = gl.program_id(0)
    turn = 0
    while item < items:
        if cu_rows is None:
            tiles = gl.cdiv(rows, BLOCK)
            first_pair = gl.minimum(item // (section * tiles) * section, last_section)
            pairs = gl.where(first_pair < last_section, section, sequences * heads - last_section)
            rank = item - first_pair * tiles
            pair = first_pair + rank % pairs
            slot, head = pair // heads * tiles + rank // pairs, pair % heads
        else:
            slot, head = item // heads, item % heads
        tile = locate(slot, cu_rows, cu_columns, sequences, rows, columns, BLOCK, LAST_FIRST)
        row_count, first_row = tile[2], tile[5]
        mirrored = gl.where(
            is_folded(row_count, fold_from, BLOCK), (row_count - 1) // BLOCK * BLOCK - first_row, first_row
        )
        if (first_row < row_count) & (first_row <= mirrored):
            turn = _hand_on(mailbox, turn, head, tile, first_row)
            if first_row < mirrored:
                turn = _hand_on(mailbox, turn, head, tile, mirrored)
        # The kernel may start while the one that clears the counter drains.
        gl.inline_asm_elementwise("griddepcontrol.wait;", "=r,~{memory}", [], gl.int32, False, 1)
        item = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    _post(mailbox, turn, (0,))
