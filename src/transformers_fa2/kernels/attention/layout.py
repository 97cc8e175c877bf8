"""What the launchers need to know about a tensor's memory."""

import torch
from torch import Tensor

# Offsets inside a tile of up to 256 rows are 32-bit.
MAX_TOKEN_STRIDE = 2**31 // 256
Strides = tuple[int, int, int]


def strides(tensor: Tensor) -> Strides:
    """Batch, token and head strides. That of a dimension of size 1 is arbitrary, and must not cause a recompile."""
    batch, tokens, heads, _ = (1, *tensor.shape)[-4:]
    batch_stride, token_stride, head_stride, _ = (0, *tensor.stride())[-4:]
    return batch_stride if batch > 1 else 0, token_stride if tokens > 1 else 0, head_stride if heads > 1 else 0


def contiguous_strides(shape: tuple[int, ...]) -> Strides:
    tokens, heads, head_dim = shape[-3:]
    return tokens * heads * head_dim if len(shape) == 4 and shape[0] > 1 else 0, heads * head_dim, head_dim


def is_aligned(tensor: Tensor) -> bool:
    """Whether the kernels can read it with 16-byte loads."""
    batch, token, head = strides(tensor)
    return tensor.stride(-1) == 1 and (batch | token | head | tensor.data_ptr()) % 16 == 0 and token < MAX_TOKEN_STRIDE


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` itself if it `is_aligned`, else a copy."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def bounded(side: int) -> int:
    """A side of a window, where -1 is unbounded, as a number that 32-bit sums can take."""
    return side if 0 <= side < 2**29 else 2**29
