"""Attention over dense and packed batches."""

from .args import AttentionArgs, Offsets, Options
from .backends.choice import Traits
from .checks import as_integer, check_offsets
from .dispatch import attend, explain
from .interface import flash_attn_func, flash_attn_varlen_func

__all__ = [
    "AttentionArgs",
    "Offsets",
    "Options",
    "Traits",
    "as_integer",
    "attend",
    "check_offsets",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
]
