"""Attention for one step of a `FlashCache`. What all layers share is worked out once for each device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..cache import PAGE_SIZE, BlockManager, CacheStep, Fp8Pool, Pool
from ..cache.block_table import token_ranges
from ..ops.attention import AttentionArgs, Offsets, Options, attend
from ..ops.host_copy import upload
from ..ops.kvcache import CacheReader

# Up to this many new tokens a row, attention reads the pages in place. For more it gathers them first.
MAX_DECODE_QUERIES = 16
# On a GPU a dense batch goes to cuDNN, which plans anew for each length. That pays only for long prompts.
MIN_DENSE_LENGTH = 4096


class PagedAttention:
    """States are `(tokens, heads, head_dim)`, row after row. `documents` replaces the rows in a packed prefill."""

    def __init__(self, block_manager: BlockManager, step: CacheStep, documents: Offsets | None = None) -> None:
        self.block_manager, self.step, self.documents = block_manager, step, documents
        self.active = np.flatnonzero(step.counts)
        counts = step.counts[self.active]
        self.has_past = bool(step.before[self.active].any())
        self.queries = int(counts[0]) if len(counts) and (counts == counts[0]).all() else 0  # if all rows have as many
        every_row = len(counts) == len(step.counts)
        self.is_decode = self.has_past and every_row and 0 < self.queries <= MAX_DECODE_QUERIES
        self._shared: dict[Any, Any] = {}

    def _once(self, make: Callable[..., Any], *arguments: Any) -> Any:
        key = make.__name__, arguments
        if key not in self._shared:
            self._shared[key] = make(*arguments)
        return self._shared[key]

    def write_and_attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str) -> Tensor:
        pool = self.block_manager.write(layer, self.step, k, v)
        needs_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        if self.is_decode and not needs_gradient and not options.dropout_p and not isinstance(pool, Fp8Pool):
            reader = self._once(self._reader, q.device, options)
            k_pages, v_pages = pool.pages.unbind()
            return reader.attend(q.view(-1, self.queries, *q.shape[1:]), k_pages, v_pages, backend)[0].flatten(0, 1)
        return self.attend_gathered(pool, q, k, v, options, backend)

    def attend_gathered(self, pool: Pool, q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str) -> Tensor:
        """The new keys come from `k` and `v`: they carry gradients, and a window may not have stored them all."""
        queries, keys, slots, new = self._once(self._layout, q.device, options.left)
        if self.has_past:
            k, v = (
                pool.read(part, slots).to(fresh.dtype).index_copy_(0, new, fresh) for part, fresh in enumerate((k, v))
            )
        rows = len(self.active) if queries is None else 1
        q, k, v = (states.unflatten(0, (rows, len(states) // rows)) for states in (q, k, v))
        return attend(AttentionArgs(q, k, v, queries, keys, options), backend)[0].flatten(0, 1)

    def _reader(self, device: torch.device, options: Options) -> CacheReader:
        lengths = torch.from_numpy(self.step.before + self.step.counts)
        shape, table = (len(lengths), self.queries), self.block_manager.table.on(device)
        return CacheReader(
            device, shape, options, PAGE_SIZE, table, upload(lengths.int(), device), host_lengths=lengths
        )

    def _layout(
        self, device: torch.device, window_left: int
    ) -> tuple[Offsets | None, Offsets | None, Tensor | None, Tensor | None]:
        """The offsets of queries and keys, the slots to gather, and where among those the new keys go."""
        before, counts = self.step.before[self.active], self.step.counts[self.active]
        if not self.has_past:
            if self.documents is not None:
                return self.documents.to(device), self.documents.to(device), None, None
            if self.queries >= (MIN_DENSE_LENGTH if device.type == "cuda" else 1):
                return None, None, None, None
        queries = Offsets.from_lengths(torch.from_numpy(counts), device)
        if not self.has_past:
            return queries, queries, None, None
        first = np.zeros_like(before) if window_left < 0 else np.maximum(before - window_left, 0)
        rows, tokens = token_ranges(first, before + counts)
        is_new = tokens >= before[rows]
        slots = np.where(is_new, 0, self.block_manager.table.slots(self.active[rows], tokens))
        keys = Offsets.from_lengths(torch.from_numpy(before + counts - first), device)
        return (
            queries,
            keys,
            upload(torch.from_numpy(slots), device),
            upload(torch.from_numpy(np.flatnonzero(is_new)), device),
        )
