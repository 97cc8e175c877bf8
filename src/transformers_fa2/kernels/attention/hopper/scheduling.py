"""One warp of each persistent block draws tiles from a shared counter, and hands them on through shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..block_utils import locate
from .barriers import barriers, signal, wait_for, wait_for_room
from .registers import uniform

FIELDS = gl.constexpr(8)


class Work(NamedTuple):
    """One tile. Rows are queries in the forward kernel, and keys in the backward one. No rows means no more work."""

    head: gl.tensor
    sequence: gl.tensor
    row_start: gl.tensor
    row_count: gl.tensor
    column_start: gl.tensor
    column_count: gl.tensor
    first_row: gl.tensor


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
    """The next tile's `Work`."""
    fields, full, free = mailbox
    layout: gl.constexpr = gl.BlockedLayout([FIELDS], [32], [WARPS], [0])  # every thread holds every field
    wait_for(full, turn)
    packed, index = fields.load(layout), gl.arange(0, FIELDS, layout)
    values = ()
    for field in gl.static_range(7):
        values = values + (uniform(gl.sum(gl.where(index == field, packed, 0), 0)),)
    signal(free, turn)
    return Work(values[0], values[1], values[2], values[3], values[4], values[5], values[6])


@gluon.jit
def is_folded(row_count, fold_from, BLOCK: gl.constexpr):
    return gl.cdiv(row_count, BLOCK) >= fold_from


@gluon.jit
def _nth_in_sections(rank, tiles, heads, section, tail):
    """The head and the tile of this rank, where sections of heads follow each other and each goes tile by tile.

    The last section takes more heads, until it has `tail` tiles. Its short ones then let the blocks end together.
    """
    section = gl.minimum(section, heads)
    last_section = gl.maximum(heads - gl.cdiv(gl.maximum(tail, 0), tiles), 0) // section * section
    first_head = gl.minimum(rank // (section * tiles) * section, last_section)
    section = gl.where(first_head < last_section, section, heads - last_section)
    rank -= first_head * tiles
    return first_head + rank % section, rank // section


@gluon.jit
def schedule(mailbox, counter, cu_rows, cu_columns, sizes, order, BLOCK: gl.constexpr, LAST_FIRST: gl.constexpr):
    """Tiles go out longest first within a section of heads, whose data fits in L2.

    Each run of `section_heads` heads reads the same columns, and a section takes as many runs as `section_columns` has
    room for. It lies within one sequence of a packed batch, and may span the entries of a dense one.

    A sequence of at least `fold_from` tiles is folded: whoever draws a tile of its first half takes the mirrored one
    too. Under a causal mask all such draws are equally long, so the blocks stay in step and share what they read.

    In a sequence with fewer than `draw_ahead_below` columns, it draws the next tile before the readers take this one.

    `from_both_ends` alternates between the first and the last sequences. Decoding rows, which wait for memory, then
    run beside the prefill chunks at either end of a mixed batch, which wait for the tensor cores.
    """
    sequences, rows, columns, heads = sizes
    items, section_columns, section_heads, fold_from, draw_ahead_below, from_both_ends = order
    draw = gl.program_id(0)
    turn = 0
    while draw < items:
        item = gl.where(from_both_ends != 0, gl.where(draw % 2 == 0, draw // 2, items - 1 - draw // 2), draw)
        found = locate(item // heads, cu_rows, cu_columns, sequences, rows, columns, BLOCK, False)
        sequence, row_start, row_count, column_start, column_count, _ = found
        tiles = gl.cdiv(row_count, BLOCK)
        if cu_rows is None:
            rank, pairs = item, sequences * heads
        else:
            rank, pairs = item - (row_start // BLOCK + sequence) * heads, heads
        if (rank >= 0) & (rank < tiles * pairs):
            folded = is_folded(row_count, fold_from, BLOCK)
            later_items = items - (item - rank + tiles * pairs)
            tail = gl.where(folded, 0, 2 * gl.num_programs(0) - later_items)
            section = gl.maximum(section_columns // gl.maximum(column_count, 1), 1) * section_heads
            head, tile = _nth_in_sections(rank, tiles, pairs, section, tail)
            if cu_rows is None:
                sequence, head = head // heads, head % heads
            tile = tiles - 1 - tile if LAST_FIRST else tile
            mirrored = gl.where(folded, tiles - 1 - tile, tile)
            work = head, sequence, row_start, row_count, column_start, column_count
            if tile <= mirrored:
                _post(mailbox, turn, work + (tile * BLOCK,))
                turn += 1
            if tile < mirrored:
                _post(mailbox, turn, work + (mirrored * BLOCK,))
                turn += 1
            # A tile that is drawn ahead may wait behind a long one while other blocks are idle. Behind a short one, a
            # late draw would hold up the loader.
            if column_count >= draw_ahead_below:
                wait_for_room(mailbox[2], turn)
        # The kernel may start while the one that clears the counter drains.
        gl.inline_asm_elementwise("griddepcontrol.wait;", "=r,~{memory}", [], gl.int32, False, 1)
        draw = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    _post(mailbox, turn, (0,))
