"""What the attention kernels share: which rows a program owns, which columns they see, and tile loads and stores.

Tensors are `(batch, tokens, heads, head_dim)`. A dense batch has one sequence in each batch entry. A packed batch has
one entry, which `cu_seqlens` cuts into sequences.
"""

import triton
import triton.language as tl

from ...integers import cdiv

# With these settings a portable kernel is not compiled again for other lengths, or for a view of the offsets.
FOR_ANY_BATCH = {
    "do_not_specialize": ["sequences", "query_tokens", "key_tokens", "heads", "left", "right"],
    "do_not_specialize_on_alignment": ["Lse", "cu_seqlens_q", "cu_seqlens_k"],
}


@triton.jit
def _span(cu_seqlens, sequence, sequences, tokens):
    """Start and length of a packed sequence. The host never reads the offsets, so they are clamped here."""
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), tokens)
    end = tl.load(cu_seqlens + sequence + 1, mask=sequence < sequences, other=tokens)
    return start, tl.minimum(tl.maximum(end, start), tokens) - start


@triton.jit
def locate(slot, cu_rows, cu_columns, sequences, rows, columns, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr):
    """Map a slot of the grid to a tile of `BLOCK` rows.

    Packed sequence `i` owns the slots from `cu_rows[i] // BLOCK + i` on. That wastes at most one slot a sequence, so
    the grid follows the token count, with no work list and no use of the longest length. The rows past the last offset
    are one more sequence, which sees no columns.

    Returns the sequence, its start and length along rows and along columns, and the tile's first row in it. For a
    wasted slot that row is past the sequence's end.
    """
    if cu_rows is None:
        tiles = tl.cdiv(rows, BLOCK)
        sequence = slot // tiles
        tile = slot % tiles
        row_start, row_count, column_start, column_count = slot * 0, rows, slot * 0, columns
    else:
        sequence = slot * 0
        high = sequences + 1
        while high - sequence > 1:
            middle = (sequence + high) // 2
            before = tl.load(cu_rows + middle) // BLOCK + middle <= slot
            sequence = tl.where(before, middle, sequence)
            high = tl.where(before, high, middle)
        row_start, row_count = _span(cu_rows, sequence, sequences, rows)
        column_start, column_count = _span(cu_columns, sequence, sequences, columns)
        column_count = tl.where(sequence < sequences, column_count, 0)
        tiles = tl.cdiv(row_count, BLOCK)
        tile = slot - (row_start // BLOCK + sequence)
    used = (tile >= 0) & (tile < tiles)
    if LAST_FIRST:
        tile = tiles - 1 - tile
    return sequence, row_start, row_count, column_start, column_count, tl.where(used, tile, tiles) * BLOCK


def count_slots(tokens: int, sequences: int, packed: bool, block: int) -> int:
    return tokens // block + sequences + 1 if packed else cdiv(tokens, block) * sequences


@triton.jit
def band(row_count, column_count, before, after):
    """Row `i` sees the columns from `i + low` to `i + high`. The last row is aligned with the last column."""
    diagonal = column_count - row_count
    return diagonal - before, diagonal + after


@triton.jit
def column_tiles(first_row, row_count, column_count, low, high, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The tiles of columns that a tile of rows sees, as `begin, inner_begin, inner_end, end`.

    The inner ones lie wholly inside the band and the sequence, and need no mask. The others are edge tiles.
    """
    begin = tl.maximum(first_row + low, 0) // COLUMNS
    end_column = tl.minimum(tl.minimum(first_row + ROWS, row_count) + high, column_count)
    end = tl.maximum(tl.cdiv(tl.maximum(end_column, 0), COLUMNS), begin)
    inner_begin = tl.minimum(tl.cdiv(tl.maximum(first_row + ROWS - 1 + low, 0), COLUMNS), end)
    inner_end = tl.maximum(tl.minimum(first_row + high + 1, column_count) // COLUMNS, inner_begin)
    return begin, inner_begin, inner_end, end


@triton.jit
def count_tiles(tiles, EDGE: tl.constexpr):
    begin, inner_begin, inner_end, end = tiles
    return end - begin - (inner_end - inner_begin) if EDGE else inner_end - inner_begin


@triton.jit
def nth_tile(tiles, step, EDGE: tl.constexpr):
    """One loop takes the edge tiles of both sides, by jumping over the inner ones."""
    begin, inner_begin, inner_end, _ = tiles
    if EDGE:
        tile = begin + step + tl.where(begin + step < inner_begin, 0, inner_end - inner_begin)
    else:
        tile = inner_begin + step
    return tile


@triton.jit
def hide_early(scores, rows, columns, column_count, low):
    """Mask the scores before the band. The clamp keeps the compiler from hoisting a difference for each score."""
    return tl.where(columns[None, :] >= tl.minimum(rows + low, column_count)[:, None], scores, float("-inf"))


@triton.jit
def hide_late(scores, rows, columns, column_count, high):
    """Mask the scores after the band, or past the sequence's end."""
    return tl.where(columns[None, :] <= tl.minimum(rows + high, column_count - 1)[:, None], scores, float("-inf"))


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
def _tile(start, stride, first, count, SHAPE: tl.constexpr, HEAD_DIM: tl.constexpr, EDGE: tl.constexpr):
    rows = tl.arange(0, SHAPE[0])[:, None]
    channels = tl.arange(0, SHAPE[1])[None, :]
    mask = rows < count - first if EDGE else tl.full([SHAPE[0], 1], True, tl.int1)
    if SHAPE[1] > HEAD_DIM:
        mask = mask & (channels < HEAD_DIM)
    return start + tl.cast(first, tl.int64) * stride + (rows * stride + channels), mask


@triton.constexpr_function
def tile_width(head_dim):
    """Tiles are a power of two wide, and the tensor cores take at least 16 channels."""
    return max(1 << (head_dim - 1).bit_length(), 16)


@triton.jit
def load_tile(start, stride, first, count, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, EDGE: tl.constexpr = True):
    """Rows from `count` on read as zeros. They belong to another sequence, whose NaN would survive a zero weight."""
    WIDTH: tl.constexpr = tile_width(HEAD_DIM)
    pointers, mask = _tile(start, stride, first, count, (ROWS, WIDTH), HEAD_DIM, EDGE)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(start, stride, first, count, tile, HEAD_DIM: tl.constexpr):
    pointers, mask = _tile(start, stride, first, count, tile.shape, HEAD_DIM, True)
    tl.store(pointers, tile.to(start.dtype.element_ty), mask=mask)
