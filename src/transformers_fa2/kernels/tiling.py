"""What the attention kernels share: which rows a program owns, which columns they see, and tile loads and stores.

Tensors are `(batch, tokens, heads, head_dim)`. A dense batch has one sequence in each batch entry. A packed batch has
one entry, which `cu_seqlens` cuts into sequences.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _span(cu_seqlens, sequence, tokens):
    """Start and length of a packed sequence. The host never reads the offsets, so they are clamped here."""
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1), start), tokens)
    return start, end - start


@triton.jit
def locate(slot, cu_rows, cu_columns, sequences, rows, columns, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr):
    """Map a slot of the grid to a tile of `BLOCK` rows.

    Packed sequence `i` owns the slots from `cu_rows[i] // BLOCK + i` on. That wastes at most one slot a sequence, so
    the grid follows the token count, with no work list and no use of the longest length.

    Returns the batch entry, the sequence's start and length along rows and along columns, and the tile's first row in
    the sequence. For a wasted slot that row is past the sequence's end.
    """
    if cu_rows is None:
        tiles = tl.cdiv(rows, BLOCK)
        batch = slot // tiles
        tile = slot % tiles
        row_start, row_count, column_start, column_count = 0, rows, 0, columns
    else:
        low = slot * 0
        high = sequences
        while high - low > 1:
            middle = (low + high) // 2
            before = tl.load(cu_rows + middle) // BLOCK + middle <= slot
            low = tl.where(before, middle, low)
            high = tl.where(before, high, middle)
        batch = slot * 0
        row_start, row_count = _span(cu_rows, low, rows)
        column_start, column_count = _span(cu_columns, low, columns)
        tiles = tl.cdiv(row_count, BLOCK)
        tile = slot - (row_start // BLOCK + low)
    used = (tile >= 0) & (tile < tiles)
    if LAST_FIRST:
        tile = tiles - 1 - tile
    return batch, row_start, row_count, column_start, column_count, tl.where(used, tile, tiles) * BLOCK


@triton.jit
def band(row_count, column_count, before, after):
    """Row `i` sees the columns from `i + low` to `i + high`. The last row is aligned with the last column."""
    diagonal = column_count - row_count
    return diagonal - before, diagonal + after


@triton.jit
def column_range(first_row, row_count, column_count, low, high, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The columns that a tile of rows sees, as `begin, end`, with `begin` on the grid of column tiles."""
    begin = tl.maximum(first_row + low, 0) // COLUMNS * COLUMNS
    return begin, tl.minimum(tl.minimum(first_row + ROWS, row_count) + high, column_count)


@triton.jit
def on_edge(first_row, first_column, column_count, low, high, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Whether a tile of scores crosses the band's edge or the sequence's end, and so needs a mask."""
    last_column = first_column + COLUMNS - 1
    return (
        (first_column < first_row + ROWS - 1 + low) | (last_column > first_row + high) | (last_column >= column_count)
    )


@triton.jit
def visible(rows, columns, column_count, low, high):
    """The mask of a tile of scores."""
    last = tl.minimum(rows + high, column_count - 1)
    return (columns[None, :] >= (rows + low)[:, None]) & (columns[None, :] <= last[:, None])


@triton.jit
def survives_dropout(seed, batch, head, queries, keys, dropout_p):
    """Each score has its own Philox counter, so the backward kernels draw the same bits with other tiles."""
    zero = queries * 0 + keys * 0
    bits, _, _, _ = tl.philox(
        tl.load(seed),
        (zero + keys).to(tl.uint32),
        (zero + queries).to(tl.uint32),
        (zero + head).to(tl.uint32),
        (zero + batch).to(tl.uint32),
    )
    return tl.uint_to_uniform_float(bits) >= dropout_p


@triton.jit
def head_start(tensor, strides, batch, token, head):
    """The address of one head of one token, in 64-bit arithmetic."""
    return (
        tensor
        + tl.cast(batch, tl.int64) * strides[0]
        + tl.cast(token, tl.int64) * strides[1]
        + tl.cast(head, tl.int64) * strides[2]
    )


@triton.jit
def _tile(start, stride, first, count, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    mask = rows < count - first
    if HEAD_DIM < WIDTH:
        mask = mask & (channels < HEAD_DIM)
    return start + tl.cast(first, tl.int64) * stride + (rows * stride + channels), mask


@triton.jit
def load_tile(start, stride, first, count, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Rows from `count` on read as zeros. They belong to another sequence, whose NaN would survive a zero weight."""
    pointers, mask = _tile(start, stride, first, count, ROWS, HEAD_DIM, WIDTH)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(start, stride, first, count, tile, HEAD_DIM: tl.constexpr):
    pointers, mask = _tile(start, stride, first, count, tile.shape[0], HEAD_DIM, tile.shape[1])
    tl.store(pointers, tile.to(start.dtype.element_ty), mask=mask)


@triton.jit
def clear_tail(tensor, strides, head, first, tokens, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Zero one head of the tokens past the last offset, which no tile owns."""
    start = head_start(tensor, strides, 0, 0, head)
    for row in range(tl.maximum(first, 0), tokens, 16):
        store_tile(start, strides[1], row, tokens, tl.zeros([16, WIDTH], tl.float32), HEAD_DIM)
