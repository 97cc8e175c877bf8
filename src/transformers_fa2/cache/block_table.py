"""Which page holds which tokens of which row. All of this lives on the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..integers import cdiv
from ..ops.host_copy import upload

PAGE_SIZE = 64
Counts = NDArray[np.int64]
Flags = NDArray[np.bool_]


def pages_for(tokens: Counts) -> Counts:
    return cdiv(tokens, PAGE_SIZE)


def token_ranges(begin: Counts, end: Counts) -> tuple[Counts, Counts]:
    """The row and the index of each token from `begin[row]` to `end[row]`, row by row."""
    counts = end - begin
    if not np.count_nonzero(counts - 1):  # a decode step, which waits for the host
        return np.arange(len(counts)), begin
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) + (end - counts.cumsum())[rows]


class BlockTable:
    """Entry `[row, n]` is the page of the row's tokens from `n * PAGE_SIZE` on, or -1. Rows may share a page."""

    def __init__(self, rows: int) -> None:
        self._set(np.full((rows, 1), -1, dtype=np.int32))
        self.may_share = False  # whether a row's next token may fall into a page that another row has too

    def _set(self, entries: NDArray[np.int32]) -> None:
        self._entries = entries
        self._copies: dict[torch.device, tuple[bytes, Tensor]] = {}

    def on(self, device: torch.device, rows: Counts) -> Tensor:
        """The entries of these rows. Most steps change neither, and get the last copy."""
        which = rows.tobytes()
        if device not in self._copies or self._copies[device][0] != which:
            self._copies[device] = which, upload(torch.from_numpy(self._entries[rows]), device)
        return self._copies[device][1]

    def slots(self, rows: Counts, tokens: Counts) -> Counts:
        """Where these tokens are in a pool of pages that is flattened to tokens."""
        return self._entries[rows, tokens // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + tokens % PAGE_SIZE

    def covering(self, begin: Counts, end: Counts) -> Flags:
        """The entries for each row's tokens from `begin` to `end`."""
        numbers = np.arange(self._entries.shape[1])
        return (numbers >= (begin // PAGE_SIZE)[:, None]) & (
            numbers < np.where(end > begin, pages_for(end), 0)[:, None]
        )

    def keep(self, entries: Flags) -> None:
        """Let go of all other entries."""
        if ((self._entries >= 0) & ~entries).any():
            self._set(np.where(entries, self._entries, np.int32(-1)))

    def select(self, rows: Counts) -> None:
        self._set(self._entries[rows])
        self.may_share = True

    def note_lengths(self, lengths: Counts) -> None:
        """Once each row has a last page of its own, later steps need not look for shared ones."""
        (rows,) = np.nonzero(lengths % PAGE_SIZE)
        last_pages = self._entries[rows, lengths[rows] // PAGE_SIZE]
        self.may_share = bool((np.bincount(self._entries.ravel() + 1)[last_pages + 1] > 1).any())

    def free_pages(self, capacity: int) -> Counts:
        return np.flatnonzero(np.bincount(self._entries[self._entries >= 0], minlength=capacity) == 0)

    def lacking(self, begin: Counts, end: Counts) -> Flags:
        """The entries that need a page of their own before these tokens are written."""
        if (short := int(pages_for(end).max()) - self._entries.shape[1]) > 0:
            self._set(np.pad(self._entries, ((0, 0), (0, short)), constant_values=-1))
        written = self.covering(begin, end)
        lacking = written & (self._entries < 0)
        if self.may_share:
            # Of the rows that share a page, one that does not write to it keeps it, or else the first.
            rows, numbers = np.nonzero(written & ~lacking)
            pages = self._entries[rows, numbers]
            is_first = np.zeros(len(pages), dtype=bool)
            is_first[np.unique(pages, return_index=True)[1]] = True
            lacking[rows, numbers] = ~is_first | np.isin(pages, self._entries[~written])
        return lacking

    def pages(self, entries: Flags) -> Counts:
        return self._entries[entries].astype(np.int64)

    def assign(self, entries: Flags, pages: Counts) -> None:
        changed = self._entries.copy()
        changed[entries] = pages
        self._set(changed)
