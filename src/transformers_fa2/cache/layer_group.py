"""The layers of one type, which hold the same tokens in the same pages."""

from ..ops.kvcache.page_copy import copy_pages
from .block_table import PAGE_SIZE, BlockTable, Counts, Flags
from .pool import Pool

# Tokens kept behind a window, so that a short crop still finds its window.
SLACK = PAGE_SIZE


class LayerGroup:
    """Sliding layers free the pages behind their window while full layers keep theirs, so each type has its own table.

    Attributes:
        index: Its place among the cache's groups.
        layers: The indices of its layers.
        window_left: How many earlier tokens a query sees, or -1 for all.
        capacity: How many pages each of its layers has.
    """

    def __init__(self, index: int, layers: list[int]) -> None:
        self.index, self.layers = index, layers
        self.window_left, self.capacity, self.table = -1, 0, BlockTable(0)

    @property
    def window_pages(self) -> int:
        """The most pages that a decoding row needs."""
        return 2**40 if self.window_left < 0 else (self.window_left + SLACK) // PAGE_SIZE + 3

    def oldest_needed(self, lengths: Counts) -> Counts:
        """The first token that rows of these lengths must hold under the window. It starts a page."""
        return (lengths - self.window_left - SLACK) // PAGE_SIZE * PAGE_SIZE

    def pages_short(self, entries: Flags) -> int:
        """By how many pages the pools must grow before `assign_pages` can serve these entries."""
        return int(entries.sum()) - len(self.table.free_pages(self.capacity))

    def grow(self, capacity: int, pools: list[Pool | None]) -> None:
        """Layer by layer, so that at most one layer is held twice. `pools` are those of all the cache's layers."""
        for pool in self._own(pools):
            pool.grow(capacity)
        self.capacity = capacity

    def assign_pages(self, entries: Flags, pools: list[Pool | None], backend: str) -> None:
        """Give each entry a free page. One that shared a page with another row gets a copy of it."""
        shared = self.table.pages(entries)
        fresh = self.table.free_pages(self.capacity)[: len(shared)]
        if (shared >= 0).any():
            copy_pages([pool.pages for pool in self._own(pools)], shared[shared >= 0], fresh[shared >= 0], backend)
        self.table.assign(entries, fresh)

    def _own(self, pools: list[Pool | None]) -> list[Pool]:
        return [pool for layer in self.layers if (pool := pools[layer]) is not None]
