"""The KV cache: fixed-size pages, written in place, with one length a row."""

from .block_manager import BlockManager, CacheStep
from .block_table import PAGE_SIZE
from .flash_cache import FlashCache
from .pool import Fp8Pool, Pool, StaticScales

__all__ = ["PAGE_SIZE", "BlockManager", "CacheStep", "FlashCache", "Fp8Pool", "Pool", "StaticScales"]
