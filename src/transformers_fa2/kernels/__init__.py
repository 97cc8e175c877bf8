"""Triton kernels and their launchers. Its modules need Triton, so `ops` imports them on first use."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """What several kernels take of a norm module."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm, and otherwise RMSNorm
