"""TMA copies that stop at a sequence's end.

A tile that ran on into the next sequence would bring that one's NaN along, so every descriptor has five dimensions,
`(outer, inner, head, row, channel)`, and ends where the sequence does. Loads past the end give zeros, and stores are
dropped. For a dense batch, `inner` is the batch entry. For a packed one, a sequence is placed so that it ends at the
last of `PACKED_ROWS` rows, and the two outer strides undo that shift: the method of `triton.tools.ragged_tma`.
"""

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

PACKED_ROWS = gl.constexpr(2**30)


@builtin
def _async_atomic_add(descriptor, coordinates, source, _semantic=None):
    values = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, values, source.handle)


# Triton 3.6 has other names for these, and the atomic addition only in its IR builder.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_atomic_add = getattr(tma, "async_atomic_add", _async_atomic_add)
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.jit
def coordinates(sequence, start, count, head, row, channel, PACKED: gl.constexpr):
    if PACKED:
        place = start * 0 + PACKED_ROWS, start + count, head, PACKED_ROWS - count + row, start * 0 + channel
    else:
        place = start * 0, sequence, head, row, start * 0 + channel
    return place


@gluon.jit
def output_coordinates(sequence, start, count, head, heads, row, channel, PACKED: gl.constexpr):
    """The output is contiguous, so `inner` can count heads. The third dimension then ends with a tile's own heads."""
    if PACKED:
        inner = (start + count) * heads + head
        place = start * 0 + PACKED_ROWS, inner, start * 0, PACKED_ROWS - count + row, start * 0 + channel
    else:
        place = sequence, head, start * 0, row, start * 0 + channel
    return place


@gluon.jit
def allocate(descriptor, COUNT: gl.constexpr):
    """`COUNT` buffers for the descriptor's tiles."""
    shape: gl.constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, 1, 1, shape[2], shape[3], shape[4]], descriptor.layout)


@gluon.jit
def matrix(buffers, index):
    return buffers.index(index).reshape([buffers.shape[3] * buffers.shape[4], buffers.shape[5]])


@gluon.jit
def part(tile, WIDTHS: gl.constexpr, INDEX: gl.constexpr):
    """A tile is loaded a power of two wide, and multiplied in one or two parts that leave out the zeros."""
    return channels(tile, WIDTHS[0] * INDEX, WIDTHS[INDEX])


@gluon.jit
def channels(tile, FIRST: gl.constexpr, COUNT: gl.constexpr):
    return tile if tile.shape[1] == COUNT else tile.slice(FIRST, COUNT, dim=1)
