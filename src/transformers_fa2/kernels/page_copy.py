"""Copy pages in the keys and values of all layers with one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv
from .launch import launch, resolve

BLOCK_WORDS = 4096


@triton.jit(do_not_specialize=["copies"])
def copy_pages_kernel(Table, copies, PAGE_WORDS: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns `BLOCK` 32-bit words of one copy in one layer's keys or values."""
    copy = tl.program_id(0)
    pool = resolve(Table + 2 * copies + tl.program_id(1), tl.int32)
    source, target = tl.load(Table + copy), tl.load(Table + copies + copy)
    words = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    contents = tl.load(pool + source * PAGE_WORDS + words, mask=words < PAGE_WORDS)
    tl.store(pool + target * PAGE_WORDS + words, contents, mask=words < PAGE_WORDS)


def copy_pages_at(table: Tensor, copies: int, page_bytes: int) -> None:
    """The int64 `table` holds the source pages, then the target pages, and then the addresses of the pools."""
    grid = copies, len(table) - 2 * copies, cdiv(page_bytes // 4, BLOCK_WORDS)
    launch(copy_pages_kernel, grid, table, copies, page_bytes // 4, BLOCK_WORDS)
