"""The new tokens of one pass through the layers, and where they and the keys that they see lie in the pages."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ..ops.attention import Offsets, Options
from ..ops.attention.backends.triton import MAX_DECODE_QUERIES
from ..ops.host_copy import upload
from ..ops.kvcache import CacheReader
from .block_table import PAGE_SIZE, Counts, token_ranges
from .layer_group import LayerGroup

if TYPE_CHECKING:
    from .block_manager import BlockManager

Method = TypeVar("Method", bound=Callable[..., Any])


def _shared_by_the_layers(method: Method) -> Method:
    """Compute the result once for each set of arguments."""

    @functools.wraps(method)
    def once(step: "CacheStep", *arguments: Any) -> Any:
        key = method.__name__, arguments
        if key not in step.results:
            step.results[key] = method(step, *arguments)
        return step.results[key]

    return cast(Method, once)


class CacheStep:
    """Some new tokens of some rows, row after row. `BlockManager.advance` makes it, and attention reads it.

    Attributes:
        rows: The cache's rows that have new tokens. The step knows no others, and its lists follow this one.
        past_lengths: Each row's real tokens before the step.
        counts: Each row's new tokens.
        slot_mappings: For each layer group, each new token's slot, or -1 if the token is behind the window already.
    """

    def __init__(
        self, block_manager: "BlockManager", past_lengths: Counts, counts: Counts, slot_mappings: list[Counts]
    ) -> None:
        """`past_lengths` and `counts` are given for all of the cache's rows."""
        self.block_manager, (self.rows,) = block_manager, counts.nonzero()
        self.past_lengths, self.counts = past_lengths[self.rows], counts[self.rows]
        self.slot_mappings, self.seq_lens = slot_mappings, self.past_lengths + self.counts
        self.num_tokens = len(slot_mappings[0])
        self.results: dict[Any, Any] = {}

    @property
    @_shared_by_the_layers
    def has_past(self) -> bool:
        return bool(self.past_lengths.any())

    @property
    @_shared_by_the_layers
    def uniform_count(self) -> int:
        """How many tokens each row has, if all have as many, and else 0."""
        return int(self.counts[0]) if len(self.counts) and (self.counts == self.counts[0]).all() else 0

    @property
    @_shared_by_the_layers
    def is_decode(self) -> bool:
        """Whether the decode kernel can take it."""
        return self.block_manager.before.columns > 0 and 0 < self.uniform_count <= MAX_DECODE_QUERIES

    def block_table(self, group: LayerGroup, device: torch.device) -> Tensor:
        return group.table.on(device, self.rows)

    @_shared_by_the_layers
    def stores_every_token(self, group: LayerGroup) -> bool:
        return bool((self.slot_mappings[group.index] >= 0).all())

    @property
    @_shared_by_the_layers
    def mean_queries_per_key(self) -> float:
        """The rows' numbers of new tokens, weighted by their numbers of keys."""
        return float(np.average(self.counts, weights=self.seq_lens))

    @_shared_by_the_layers
    def cu_seqlens_k(self, device: torch.device) -> Offsets:
        return Offsets.from_lengths(torch.from_numpy(self.seq_lens), device)

    @_shared_by_the_layers
    def targets(self, group: LayerGroup, device: torch.device) -> tuple[Tensor | None, Tensor]:
        """Which tokens are stored, or None for all, and their slots."""
        slots = self.slot_mappings[group.index]
        stored = np.flatnonzero(slots >= 0)
        tokens = None if len(stored) == len(slots) else upload(torch.from_numpy(stored), device)
        return tokens, upload(torch.from_numpy(slots[stored]), device)

    @_shared_by_the_layers
    def cu_seqlens_q(self, device: torch.device) -> Offsets:
        return Offsets.from_lengths(torch.from_numpy(self.counts), device)

    @_shared_by_the_layers
    def reader(self, group: LayerGroup, device: torch.device, options: Options) -> CacheReader:
        """For a decode step."""
        lengths, table = torch.from_numpy(self.seq_lens), self.block_table(group, device)
        shape = len(lengths), self.uniform_count
        return CacheReader(
            device, shape, options, PAGE_SIZE, table, upload(lengths.int(), device), host_lengths=lengths
        )

    @_shared_by_the_layers
    def visible_slots(self, group: LayerGroup, device: torch.device) -> tuple[Offsets, Tensor, Tensor]:
        """The offsets of the keys that the new tokens see, the slots of those keys, and where the new ones go."""
        past, end, window_left = self.past_lengths, self.seq_lens, group.window_left
        start = np.zeros_like(past) if window_left < 0 else np.maximum(past - window_left, 0)
        rows, tokens = token_ranges(start, end)
        is_new = tokens >= past[rows]
        slots = np.where(is_new, 0, group.table.slots(self.rows[rows], tokens))
        indices = (upload(torch.from_numpy(array), device) for array in (slots, np.flatnonzero(is_new)))
        return Offsets.from_lengths(torch.from_numpy(end - start), device), next(indices), next(indices)
