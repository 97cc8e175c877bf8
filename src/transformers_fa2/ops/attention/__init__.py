"""Attention over dense and packed batches, and over the pages of a KV cache."""

from .args import AttentionArgs, Offsets, Options, within_window
from .checks import as_integer, check_offsets
from .dispatch import HOPPER_MIN_WORK, MAX_SDPA_ROWS, MAX_TOKENS, attend, fits_dense_sdpa, is_deterministic_by_default
from .explanation import CallKind, can_be_captured, explain
from .interface import flash_attn_func, flash_attn_varlen_func

__all__ = [
    "HOPPER_MIN_WORK",
    "MAX_SDPA_ROWS",
    "MAX_TOKENS",
    "AttentionArgs",
    "CallKind",
    "Offsets",
    "Options",
    "as_integer",
    "attend",
    "can_be_captured",
    "check_offsets",
    "explain",
    "fits_dense_sdpa",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "is_deterministic_by_default",
    "within_window",
]
