"""Triton kernels and their launchers. Its modules need Triton, so `ops` imports them on first use."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """What several kernels take of a norm module."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm, and otherwise RMSNorm
    unit_offset: bool = False  # the scale is `1 + weight`, as in Gemma


# The fields of a `Norm` for a kernel that is to apply none.
NO_NORM = None, None, 0.0, False, False
