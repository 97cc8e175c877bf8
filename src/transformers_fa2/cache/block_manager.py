"""The pages of all layers, and their bookkeeping through a forward pass.

A pass calls `open` with its columns, then `advance` for each chunk of its tokens, and writes each layer's share of that
step. Every limit is checked before the first write, and `roll_back` undoes a pass that fails.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..integers import cdiv
from ..ops.fp8 import FP8
from ..ops.kvcache.page_copy import addresses_of
from .block_table import PAGE_SIZE, BlockTable, Counts, Flags, pages_for, token_ranges
from .layer_group import LayerGroup
from .pool import Fp8Pool, Pool, StaticScales
from .rows import Rows, up_to_the_last
from .step import CacheStep

# For each layer, how many earlier tokens a query sees, or -1 for all.
Windows = tuple[int, ...]


class BlockManager:
    """Owns each layer's pool of pages, and a block table for each type of layer. `FlashCache` is its public face.

    Attributes:
        rows: The tokens that the cache holds, those of an open pass included.
        before: The same before the open pass, to roll back to.
        windows: Those of the last pass. A group frees the pages that are behind the windows of all its layers.
        group_of: Each layer's group.
        is_scratch: The cache serves a single step, and is never read. Each layer then writes over the last one's pages.
        backend: What may copy pages. It is that of the last model whose fused decoder ran on this cache.
    """

    def __init__(
        self, layer_types: Sequence[str], max_rows: int | None, max_length: int | None, dtype: torch.dtype | None
    ) -> None:
        layers = len(layer_types)
        groups = {
            name: LayerGroup(index, [layer for layer in range(layers) if layer_types[layer] == name])
            for index, name in enumerate(dict.fromkeys(layer_types))
        }
        self.groups, self.group_of = list(groups.values()), [groups[name] for name in layer_types]
        self.max_rows, self.max_length, self.dtype = max_rows, max_length, dtype
        self.pools: list[Pool | None] = [None] * layers  # each is made by its layer's first write
        self.static_scales: list[StaticScales] = [(None, None)] * layers  # the model's, for FP8 pools
        self._model_rounds = False
        self._addresses: Counts | None = None
        self.windows: Windows = (-1,) * layers
        self.backend, self.is_scratch = "torch", False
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
            self.pools = [None] * len(self.pools)
        for group in self.groups:
            group.table, group.capacity = BlockTable(0), group.capacity if self.is_fixed else 0
        self.rows = self.before = Rows.empty(0, len(self.groups))
        self.recorded: Counts | None = None  # lengths that a crop may return to, however far back
        self.unwritten: set[int] = set()  # the layers that the open pass has not reached
        self.new_columns: Flags = self.rows.padded
        self.step: CacheStep | None = None  # of an open pass whose layers call `FlashLayer.update`
        self._decoded = 0
        self._forked: Counts | int = 0
        self._detached_from = math.inf  # the first column whose keys had a gradient, which pages cannot carry

    def open(self, real: Flags, windows: Windows) -> None:
        """Start a pass over new columns. `real` is `(rows, columns)`."""
        count = len(real)
        if self.rows.columns and count != len(self.rows):
            raise ValueError(f"The cache holds {len(self.rows)} rows, but the batch has {count}.")
        self._check_rows(count)
        rows = self.rows if self.rows.columns else Rows.empty(count, len(self.groups))
        if self.max_length is not None and (needed := (rows.lengths + real.sum(1)).max()) > self.max_length:
            raise ValueError(
                f"The cache has room for max_cache_len={self.max_length} tokens a row, but {needed} are needed."
            )
        if windows != self.windows:
            self._set_windows(windows, rows)
        if not rows.columns:
            self.recorded = None if self.recorded is None else rows.lengths
            for group in self.groups:
                group.table = BlockTable(count)
        self.new_columns, self._forked = real, 0
        self._decoded = self._decoded + 1 if real.shape[1] == 1 else 0
        self.before, self.rows = rows, rows.with_columns(real)
        self.unwritten, self.step = set(range(len(self.pools))), None

    def _set_windows(self, windows: Windows, rows: Rows) -> None:
        by_group = ([windows[layer] for layer in group.layers] for group in self.groups)
        widest = [-1 if -1 in sizes else max(sizes) for sizes in by_group]
        if not rows.holds_windows(widest):
            raise ValueError("The cache has let go of tokens that this model still attends to.")
        self.windows = windows
        for group, window_left in zip(self.groups, widest, strict=True):
            group.window_left = window_left

    @contextlib.contextmanager
    def appending(self, real: Flags, windows: Windows) -> Iterator[None]:
        """Open a pass. If it fails, the cache is left as it was."""
        self.open(real, windows)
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
        before, first = self.rows.lengths, self.rows.first.copy()
        after = before + counts
        (rows, tokens), slot_mappings = token_ranges(before, after), []
        starts_a_page = np.count_nonzero(tokens % PAGE_SIZE) < len(tokens)  # few decode steps do
        for group, oldest in zip(self.groups, first, strict=True):
            table = group.table
            if group.window_left >= 0:
                at_the_start = table.covering(self.before.first[group.index], self.before.lengths)
                table.keep(table.covering(oldest, before) | at_the_start)
                newest = after if self.recorded is None else np.minimum(after, self.recorded)
                np.maximum(oldest, group.oldest_needed(newest), out=oldest)
            if table.may_share or starts_a_page:
                self._give_pages(group, table.lacking(np.maximum(before, oldest), after), after)
            if table.may_share:
                table.note_lengths(after)
            slot_mappings.append(table.slots(rows, tokens))
            if group.window_left >= 0:
                slot_mappings[-1][tokens < oldest[rows]] = -1
        self.rows = Rows(after, first, self.rows.padded, self.rows.columns)
        return CacheStep(self, before, counts, slot_mappings)

    def _give_pages(self, group: LayerGroup, entries: Flags, lengths: Counts) -> None:
        if entries.any():
            if (short := group.pages_short(entries)) > 0:
                self._grow(group, group.capacity + short, lengths)
            group.assign_pages(entries, self.pools, self.backend)

    def expect_forks(self, tokens: Counts) -> None:
        """How many of the open pass's tokens each row will take over from others, and so needs no pages for."""
        self._forked = tokens // PAGE_SIZE * PAGE_SIZE

    def fork(self, sources: Counts) -> None:
        """Within a pass over an empty cache, let each row share the tokens that row `sources[row]` has so far."""
        if (sources != np.arange(len(sources))).any():
            self.rows = replace(self.rows.select(sources), padded=self.rows.padded)
            for group in self.groups:
                group.table.select(sources)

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
            for group in self.groups:
                group.table.keep(group.table.covering(rows.first[group.index], rows.lengths))
                group.table.note_lengths(rows.lengths)

    def crop(self, columns: int) -> None:
        """Keep the first `columns`."""
        if columns < self.rows.columns:
            self._go_back(self.rows.cropped(columns))
        if self.recorded is not None:
            self.recorded = self.rows.lengths

    def drop_tails(self, real: Flags) -> None:
        """Forget the tokens after each row's last one that `real` has, such as the pads of a row that ended early."""
        held = self.rows.real()
        kept = held & up_to_the_last(real)
        if (kept != held).any():
            self._go_back(replace(self.rows, padded=kept).cropped(self.rows.columns))

    def restate_columns(self, real: Flags) -> None:
        """Let the same tokens stand in other columns. `real` marks as many in each row as the row holds."""
        self.rows = self.before = replace(self.rows, padded=real, columns=real.shape[1])

    def _go_back(self, rows: Rows) -> None:
        if not rows.holds_windows([group.window_left for group in self.groups]):
            raise ValueError("The cache cannot go back that far: its window has moved on.")
        self._shrink_to(rows)

    def select(self, rows: Counts) -> None:
        """Reorder, repeat or drop rows. No page is copied until a row writes to one that it shares."""
        if self.rows.columns:
            self._check_rows(len(rows))
            self.rows = self.before = self.rows.select(rows)
            for group in self.groups:
                group.table.select(rows)
            self.recorded = None if self.recorded is None else self.recorded[rows]

    def _check_rows(self, count: int) -> None:
        if self.max_rows is not None and count > self.max_rows:
            raise ValueError(f"The cache has room for max_batch_size={self.max_rows} rows, but {count} are needed.")

    def _grow(self, group: LayerGroup, needed: int, lengths: Counts) -> None:
        if self.max_rows is not None and self.max_length is not None:
            # During a chunked prefill a row may need the pages of three windows at once: the window from before the
            # pass, to roll back to, the one that the chunk reads, and the one that the chunk writes.
            capacity = group.capacity or self.max_rows * min(cdiv(self.max_length, PAGE_SIZE), 3 * group.window_pages)
            if needed > capacity:
                raise ValueError(f"The cache was sized for a window, with {capacity} pages, but {needed} are needed.")
        else:
            # Room for the rest of this pass, and for as many tokens again as have been decoded.
            goal = self.before.lengths + self.new_columns.sum(1)
            spare = np.maximum(goal // 16, max(self._decoded, PAGE_SIZE))
            if self.final_columns is not None:
                spare = np.minimum(spare, max(self.final_columns - self.rows.columns, 0))
            has_pages = pages_for(np.maximum(lengths, self._forked))
            room = np.minimum(pages_for(goal + spare), group.window_pages) - has_pages
            capacity = needed + int(np.maximum(room, 0)[self.new_columns.any(1)].sum())
        self._addresses = None
        group.grow(capacity, self.pools)

    def pool(self, layer: int, heads: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Pool:
        """The layer's pages, for keys whose last two sizes are `heads`."""
        pool = self.pools[layer]
        if pool is None:
            kind, dtype = (Fp8Pool, dtype) if self.is_fp8 else (Pool, self.dtype or dtype)
            group = self.group_of[layer]
            pool = self.pools[group.layers[0]] if self.is_scratch else None
            if pool is None or pool.heads != heads:
                pool = kind(group.capacity, heads, dtype, device)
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
            pairs = [(0, 0) if pool is None else addresses_of(pool.pages) for pool in self.pools]
            self._addresses = np.array(pairs, dtype=np.int64).flatten()
        return self._addresses

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_addresses": None}

    def write(self, layer: int, step: CacheStep, keys: Tensor, values: Tensor) -> Pool:
        """Store the step's `(tokens, kv_heads, head_dim)` keys and values, and return the layer's pages."""
        pool = self.pool(layer, keys.shape[1:], keys.dtype, keys.device)
        tokens, slots = step.targets(self.group_of[layer], pool.device)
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


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError(
        "A FlashCache carries no gradient back to earlier passes. Fill it under torch.no_grad(), or use a DynamicCache."
    )
