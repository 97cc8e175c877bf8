"""The KV cache: fixed-size pages, written in place, with one length a row."""

from .flash_cache import FlashCache
from .pages import PAGE_SIZE
from .pool import Fp8Pool, Pool, StaticScales
from .store import Step, Store

__all__ = ["PAGE_SIZE", "FlashCache", "Fp8Pool", "Pool", "StaticScales", "Step", "Store"]
