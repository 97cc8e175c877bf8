"""Attention over dense and packed batches."""

from .args import AttentionArgs, Offsets, Options, within_window
from .backends.choice import Traits
from .checks import as_integer, check_offsets
from .dispatch import (
    HOPPER_MIN_WORK,
    MAX_SDPA_ROWS,
    MAX_TOKENS,
    attend,
    explain,
    fits_dense_sdpa,
    is_deterministic_by_default,
)
from .interface import flash_attn_func, flash_attn_varlen_func

__all__ = [
    "HOPPER_MIN_WORK",
    "MAX_SDPA_ROWS",
    "MAX_TOKENS",
    "AttentionArgs",
    "Offsets",
    "Options",
    "Traits",
    "as_integer",
    "attend",
    "check_offsets",
    "explain",
    "fits_dense_sdpa",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "is_deterministic_by_default",
    "within_window",
]
