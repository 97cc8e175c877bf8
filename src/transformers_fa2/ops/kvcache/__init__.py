"""Attention over a KV cache."""

from .fp8 import attend_to_fp8_pages
from .interface import flash_attn_with_kvcache
from .reader import CacheReader

__all__ = ["CacheReader", "attend_to_fp8_pages", "flash_attn_with_kvcache"]
