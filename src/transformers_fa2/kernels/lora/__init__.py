"""LoRA's two products for linear layers that read the same input, without gradients.

`shrink` multiplies the input by the A matrices of all their adapters. The product with B then goes into the epilogue of
`streamed_linear`, or into `expand` after a GEMM. Every kernel reads A and B where they are and in their own type, so a
CUDA graph sees an optimizer's steps.

A has so few rows that its product fills the GPU only with split-K. Each split stores its own sums, and their reader
adds them up, so the result repeats exactly.
"""

from typing import NamedTuple

from torch import Tensor


class Dropout(NamedTuple):
    """Of an adapter's input. Two masks are the same if their seeds and streams are, and otherwise independent."""

    p: float
    seed: Tensor  # one int64 on the device
    stream: int


class Adapter(NamedTuple):
    """Adds `scaling * dropout(x) @ a.T @ b.T` to a linear layer's output. Both matrices are contiguous."""

    a: Tensor  # `(rank, inputs)`
    b: Tensor  # `(outputs, rank)`
    scaling: float
    dropout: Dropout | None = None


class Updates(NamedTuple):
    """What `shrink` hands to the kernel that multiplies by B, as that kernel's arguments. Tuples go by adapter."""

    Hidden: Tensor | None = None  # `(tokens, SPLITS, the sum of the ranks)` in fp32
    Bs: tuple[Tensor, ...] | None = None
    scalings: tuple[float, ...] | None = None
    OWNERS: tuple[int, ...] | None = None  # the number of the adapter's linear layer
    STARTS: tuple[int, ...] | None = None  # its first column in `Hidden`, and last of all their number
    SPLITS: int | None = None


NO_UPDATES = Updates()
