"""The pages of all layers, and their bookkeeping through a forward pass.

A pass calls `open` with its columns, then `advance` for each chunk of its tokens, and writes each layer's share of that
step. Every limit is checked before the first write, and `roll_back` undoes a pass that fails.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..integers import cdiv
from ..ops.fp8 import FP8
from ..ops.host_copy import upload
from .block_table import PAGE_SIZE, BlockTable, Counts, Flags, pages_for, token_ranges
from .pool import Fp8Pool, Pool, StaticScales
from .rows import Rows
from .step import CacheStep

# Tokens kept behind a window, so that a short crop still finds its window.
SLACK = PAGE_SIZE


class BlockManager:
    """Owns each layer's pool of pages and the block table that all layers share. `FlashCache` is its public face.

    Attributes:
        rows: The tokens that the cache holds, those of an open pass included.
        before: The same before the open pass, to roll back to.
        window_left: How many earlier tokens a query sees, or -1 for all. Pages behind that are freed.
    """

    def __init__(self, layers: int, max_rows: int | None, max_length: int | None, dtype: torch.dtype | None) -> None:
        self.max_rows, self.max_length, self.dtype = max_rows, max_length, dtype
        self.pools: list[Pool | None] = [None] * layers  # each is made by its layer's first write
        self.static_scales: list[StaticScales] = [(None, None)] * layers  # the model's, for FP8 pools
        self._model_rounds = False
        self.capacity = 0
        self._addresses: Counts | None = None
        self.window_left = -1
        self.final_columns: int | None = None  # where `generate` will stop at the latest, to bound the growth
        self.reset()

    @property
    def is_fixed(self) -> bool:
        return self.max_rows is not None and self.max_length is not None

    @property
    def is_fp8(self) -> bool:
        return self.dtype == FP8 or (self.dtype is None and self._model_rounds)

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """None while the model's keys are still to decide it."""
        return FP8 if self.is_fp8 else next((pool.dtype for pool in self.pools if pool is not None), self.dtype)

    def expect(self, scales: dict[int, StaticScales | None]) -> None:
        """The FP8 scales of the model that is about to write, by layer index. They are None where it does not round."""
        model_rounds = bool(scales) and all(scales.values())
        if self.dtype is None and not self.rows.columns and model_rounds != self._model_rounds:
            self.pools, self._model_rounds = [None] * len(self.pools), model_rounds
        self.static_scales = [scales.get(layer) or (None, None) for layer in range(len(self.pools))]

    def reset(self) -> None:
        if not self.is_fixed:
            self.pools, self.capacity = [None] * len(self.pools), 0
        self.rows = self.before = Rows.empty(0)
        self.table = BlockTable(0)
        self.recorded: Counts | None = None  # lengths that a crop may return to, however far back
        self.unwritten: set[int] = set()  # the layers that the open pass has not reached
        self.new_columns: Flags = self.rows.padded
        self.step: CacheStep | None = None  # of an open pass whose layers call `FlashLayer.update`
        self._decoded = 0
        self._detached_from = math.inf  # the first column whose keys had a gradient, which pages cannot carry

    def open(self, real: Flags, window_left: int) -> None:
        """Start a pass over new columns. `real` is `(rows, columns)`."""
        count = len(real)
        if self.rows.columns and count != len(self.rows):
            raise ValueError(f"The cache holds {len(self.rows)} rows, but the batch has {count}.")
        self._check_rows(count)
        rows = self.rows if self.rows.columns else Rows.empty(count)
        if self.max_length is not None and (needed := (rows.lengths + real.sum(1)).max()) > self.max_length:
            raise ValueError(
                f"The cache has room for max_cache_len={self.max_length} tokens a row, but {needed} are needed."
            )
        if window_left != self.window_left and not rows.holds_window(window_left):
            raise ValueError("The cache has let go of tokens that this model still attends to.")
        if not rows.columns:
            self.table, self.recorded = BlockTable(count), None if self.recorded is None else rows.lengths
        self.window_left, self.new_columns = window_left, real
        self._decoded = self._decoded + 1 if real.shape[1] == 1 else 0
        self.before, self.rows = rows, rows.with_columns(real)
        self.unwritten, self.step = set(range(len(self.pools))), None

    @contextlib.contextmanager
    def appending(self, real: Flags, window_left: int) -> Iterator[None]:
        """Open a pass. If it fails, the cache is left as it was."""
        self.open(real, window_left)
        try:
            yield
        except BaseException:
            self.roll_back()
            raise
        if len(self.unwritten) == len(self.pools):  # gradient checkpointing has kept the cache from the layers
            self.roll_back()
        self.unwritten, self.step = set(), None

    def advance(self, counts: Counts) -> CacheStep:
        """Make room for each row's next `counts` tokens of the open pass."""
        before, first = self.rows.lengths, self.rows.first
        after = before + counts
        if self.window_left >= 0:
            self.table.keep(
                self.table.covering(first, before) | self.table.covering(self.before.first, self.before.lengths)
            )
            newest = after if self.recorded is None else np.minimum(after, self.recorded)
            first = np.maximum(first, (newest - self.window_left - SLACK) // PAGE_SIZE * PAGE_SIZE)
        if self.table.may_share or (pages_for(after) > pages_for(before)).any():  # few decode steps start a page
            self._give_pages(self.table.lacking(np.maximum(before, first), after), after)
        self.rows = Rows(after, first, self.rows.padded, self.rows.columns)
        rows, tokens = token_ranges(before, after)
        slots = self.table.slots(rows, tokens)
        if self.window_left >= 0:
            slots[tokens < first[rows]] = -1
        return CacheStep(self, before, counts, slots)

    def roll_back(self) -> None:
        self.unwritten, self.step = set(), None
        self._shrink_to(self.before)

    def _shrink_to(self, rows: Rows) -> None:
        if not rows.columns:
            recording = self.recorded is not None
            self.reset()
            self.recorded = self.rows.lengths if recording else None
        else:
            self.rows = self.before = rows
            self.table.keep(self.table.covering(rows.first, rows.lengths))

    def crop(self, columns: int) -> None:
        """Keep the first `columns`."""
        if columns < self.rows.columns:
            self._go_back(self.rows.cropped(columns))
        if self.recorded is not None:
            self.recorded = self.rows.lengths

    def drop_tails(self, real: Flags) -> None:
        """Forget the tokens after each row's last one that `real` has, such as the pads of a row that ended early."""
        held = self.rows.real()
        kept = held & (real[:, ::-1].cumsum(1)[:, ::-1] > 0)
        if (kept != held).any():
            self._go_back(replace(self.rows, padded=kept).cropped(self.rows.columns))

    def _go_back(self, rows: Rows) -> None:
        if not rows.holds_window(self.window_left):
            raise ValueError("The cache cannot go back that far: its window has moved on.")
        self._shrink_to(rows)

    def select(self, rows: Counts) -> None:
        """Reorder, repeat or drop rows. No page is copied until a row writes to one that it shares."""
        if self.rows.columns:
            self._check_rows(len(rows))
            self.rows = self.before = self.rows.select(rows)
            self.table.select(rows)
            self.recorded = None if self.recorded is None else self.recorded[rows]

    def _check_rows(self, count: int) -> None:
        if self.max_rows is not None and count > self.max_rows:
            raise ValueError(f"The cache has room for max_batch_size={self.max_rows} rows, but {count} are needed.")

    def _give_pages(self, entries: Flags, lengths: Counts) -> None:
        shared = self.table.pages(entries)
        if not len(shared):
            return
        free = self.table.free_pages(self.capacity)
        if len(free) < len(shared):
            self._grow(self.capacity - len(free) + len(shared), lengths)
            free = self.table.free_pages(self.capacity)
        fresh = free[: len(shared)]
        if (shared >= 0).any():
            pairs = torch.from_numpy(np.stack((shared, fresh))[:, shared >= 0])
            pools = [pool for pool in self.pools if pool is not None]
            copies = {device: upload(pairs, device) for device in {pool.device for pool in pools}}
            for pool in pools:
                sources, targets = copies[pool.device]
                pool.pages.index_copy_(1, targets, pool.pages.index_select(1, sources))
        self.table.assign(entries, fresh)

    def _grow(self, needed: int, lengths: Counts) -> None:
        """Layer by layer, so that at most one layer is held twice."""
        window = 2**40 if self.window_left < 0 else (self.window_left + SLACK) // PAGE_SIZE + 3
        if self.max_rows is not None and self.max_length is not None:
            # During a chunked prefill a row may need the pages of three windows at once: the window from before the
            # pass, to roll back to, the one that the chunk reads, and the one that the chunk writes.
            capacity = self.capacity or self.max_rows * min(cdiv(self.max_length, PAGE_SIZE), 3 * window)
            if needed > capacity:
                raise ValueError(f"The cache was sized for a window, with {capacity} pages, but {needed} are needed.")
        else:
            # Room for the rest of this pass, and for as many tokens again as have been decoded.
            goal = self.before.lengths + self.new_columns.sum(1)
            spare = np.maximum(goal // 16, max(self._decoded, PAGE_SIZE))
            if self.final_columns is not None:
                spare = np.minimum(spare, max(self.final_columns - self.rows.columns, 0))
            room = np.minimum(pages_for(goal + spare), window) - pages_for(lengths)
            capacity = needed + int(np.maximum(room, 0).sum())
        self._addresses = None
        for pool in filter(None, self.pools):
            pool.grow(capacity)
        self.capacity = capacity

    def pool(self, layer: int, heads: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Pool:
        """The layer's pages, for keys whose last two sizes are `heads`."""
        pool = self.pools[layer]
        if pool is None:
            kind, dtype = (Fp8Pool, dtype) if self.is_fp8 else (Pool, self.dtype or dtype)
            pool = kind(self.capacity, heads, dtype, device)
            self.pools[layer], self._addresses = pool, None
        if pool.heads != heads or pool.device != device:
            raise ValueError(
                f"The cache holds heads of shape {pool.heads} on {pool.device}, but the model has "
                f"{tuple(heads)} on {device}."
            )
        return pool

    def addresses(self) -> Counts:
        """Of each layer's keys and of its values, in turn. They are 0 for a layer that the model no longer has."""
        if self._addresses is None:
            pairs = [[0, 0] if pool is None else [part.data_ptr() for part in pool.pages] for pool in self.pools]
            self._addresses = np.array(pairs, dtype=np.int64).flatten()
        return self._addresses

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_addresses": None}

    def write(self, layer: int, step: CacheStep, keys: Tensor, values: Tensor) -> Pool:
        """Store the step's `(tokens, kv_heads, head_dim)` keys and values, and return the layer's pages."""
        pool = self.pool(layer, keys.shape[1:], keys.dtype, keys.device)
        tokens, slots = step.targets(pool.device)
        for states in (states for states in (keys, values) if states.requires_grad):
            if self._detached_from < self.before.columns:
                states.register_hook(_refuse_gradient)
            self._detached_from = min(self._detached_from, self.before.columns)
        both = torch.stack((keys, values))
        if tokens is not None:
            both = both.index_select(1, tokens)
        pool.write(slots, both, self.static_scales[layer])
        self.unwritten.discard(layer)
        if not self.unwritten:
            self.step = None  # it refers to this object, whose memory should not wait for the garbage collector
        return pool

    def read(self, layer: int, part: int, rows: Rows, first_column: int = 0) -> Tensor | None:
        """Keys (`part` 0) or values as `(rows, kv_heads, columns, head_dim)`, with zeros where no token is held."""
        pool = self.pools[layer]
        if pool is None:
            return None
        real = rows.real()
        tokens = (real.cumsum(1) - 1)[:, first_column:]
        held = real[:, first_column:] & (tokens >= rows.first[:, None])
        places = np.stack((np.flatnonzero(held), self.table.slots(np.nonzero(held)[0], tokens[held])))
        targets, slots = upload(torch.from_numpy(places), pool.device)
        states = pool.read(part, slots)
        states = states.new_zeros(held.size, *pool.heads).index_copy_(0, targets, states)
        return states.unflatten(0, held.shape).transpose(1, 2)


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError(
        "A FlashCache carries no gradient back to earlier passes. Fill it under torch.no_grad(), or use a DynamicCache."
    )
