"""The host's side of the TMA descriptors. `tma.py` explains their five dimensions."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..layout import Strides, contiguous_strides
from .tma import PACKED_ROWS

MAX_EXTENT = 2**31 - 2**16


@functools.cache
def _fields_for(dtype: torch.dtype, block: tuple[int, ...]) -> dict[str, Any]:
    layout = gl.NVMMASharedLayout(128 if len(block) > 1 else 0, 8 * dtype.itemsize, len(block))
    return vars(TensorDescriptor.from_tensor(torch.empty(block, dtype=dtype, device="cpu"), list(block), layout))


class Tiling:
    """A descriptor but for its tensor. Called with one, it skips the constructor's checks, which cost a launch."""

    def __init__(self, dtype: torch.dtype, shape: list[int], strides: list[int], block: tuple[int, ...]) -> None:
        self.fields = _fields_for(dtype, block) | {"shape": shape, "strides": strides}

    def __call__(self, tensor: Tensor) -> TensorDescriptor:
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__ = {**self.fields, "base": tensor}
        return descriptor


def state_tiles(
    dtype: torch.dtype, shape: tuple[int, ...], strides: Strides, packed: bool, block: tuple[int, int, int]
) -> Tiling:
    """For a `block` of heads, rows and channels."""
    (batch, tokens, heads, head_dim), (batch_stride, token_stride, head_stride) = (1, *shape)[-4:], strides
    if packed:
        extents = [MAX_EXTENT, MAX_EXTENT, heads, PACKED_ROWS.value, head_dim]
        steps = [2**34 - token_stride, token_stride, head_stride, token_stride, 1]
    else:
        extents, steps = [1, batch, heads, tokens, head_dim], [0, batch_stride, head_stride, token_stride, 1]
    return Tiling(dtype, extents, steps, (1, 1, *block))


def output_tiles(
    dtype: torch.dtype, shape: tuple[int, ...], own_heads: int, packed: bool, block: tuple[int, int, int]
) -> Tiling:
    """See `tma.output_coordinates`."""
    (batch, tokens, heads, head_dim), (batch_stride, token_stride, _) = (1, *shape)[-4:], contiguous_strides(shape)
    if packed:
        extents, outer_stride = [MAX_EXTENT, MAX_EXTENT, own_heads, PACKED_ROWS.value, head_dim], 2**34 - token_stride
    else:
        extents, outer_stride = [batch, heads, own_heads, tokens, head_dim], batch_stride
    return Tiling(dtype, extents, [outer_stride, head_dim, head_dim, token_stride, 1], (1, 1, *block))
