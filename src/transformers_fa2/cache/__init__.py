"""The KV cache: fixed-size pages, written in place, with one length a row."""

from .block_manager import BlockManager, Windows
from .block_table import PAGE_SIZE
from .flash_cache import FlashCache
from .kernel_tables import KernelTables, StepSize
from .layer_group import LayerGroup
from .pool import Fp8Pool, Pool, StaticScales
from .step import CacheStep

__all__ = [
    "PAGE_SIZE",
    "BlockManager",
    "CacheStep",
    "FlashCache",
    "Fp8Pool",
    "KernelTables",
    "LayerGroup",
    "Pool",
    "StaticScales",
    "StepSize",
    "Windows",
]
