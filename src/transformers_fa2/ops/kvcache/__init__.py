"""Attention over a KV cache."""

from .interface import flash_attn_with_kvcache
from .reader import CacheReader

__all__ = ["CacheReader", "flash_attn_with_kvcache"]
