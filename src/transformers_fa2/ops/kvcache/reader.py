"""Attention of a few queries a row against a KV cache that is written in place."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...integers import cdiv
from ..attention import AttentionArgs, Offsets, Options, attend
from ..attention.args import vector_aligned, within_window
from ..attention.backends.sdpa import group_by_length
from ..availability import inference_obstacle, without_autocast
from ..host_copy import upload

# Splitting pays only while each split still reads this many keys.
KEYS_PER_SPLIT = 128
# This many gathered keys that no query sees cost less than one more call.
FREE_PADDING = 512
Value = TypeVar("Value")


class _cached_property(Generic[Value]):
    """`functools.cached_property` without Python 3.11's lock, which a forked child could inherit in its held state."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        value = instance.__dict__[self.compute.__name__] = self.compute(instance)
        return value


class CacheReader:
    """Attends to one batch's keys, in the caches of any number of layers.

    A cache is `(pages, page_size, kv_heads, head_dim)`. Row `i` has `lengths[i] + extra` keys, in the pages that
    `table[i]` lists. Without a table they are in page `i`.
    """

    def __init__(
        self,
        device: torch.device,
        shape: tuple[int, int],
        options: Options,
        page_size: int,
        table: Tensor | None,
        lengths: Tensor | None,
        extra: int = 0,
        host_lengths: Tensor | None = None,
    ) -> None:
        """`shape` is the rows and the queries a row. `host_lengths`, with `extra` added, spares the device a sync."""
        self.rows, self.queries = shape
        self.device, self.options, self.page_size = device, options, page_size
        self.table, self.lengths, self.extra, self._host_lengths = table, lengths, extra, host_lengths

    def attend(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, backend: str, splits: int = 0, need_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The output for q of `(rows, queries, heads, head_dim)`, and if needed the `(rows, heads, queries)` LSE."""
        if q.dtype == k_cache.dtype and not inference_obstacle(backend, q.device, q.dtype, q.shape[-1]):
            return self._with_triton(q, k_cache, v_cache, splits, need_lse)
        if not need_lse and len(self._groups) > 1:
            out = q.new_zeros(q.shape)
            for rows, reader in self._groups:
                out[rows] = reader.attend(q[rows], k_cache, v_cache, backend)[0]
            return out, None
        if need_lse or backend in ("flash_attn", "triton"):
            return self._as_packed_batch(q, k_cache, v_cache, backend, need_lse)
        return self._with_sdpa(q, k_cache, v_cache), None

    def locate(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The page, and the place in it, of each row's `columns`."""
        if self.table is None:
            return torch.arange(self.rows, device=columns.device)[:, None].expand_as(columns), columns
        return self.table.gather(1, columns // self.page_size).long(), columns % self.page_size

    def _with_triton(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, splits: int, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        from ...kernels.attention.paged import Keys, decode, splits_to_fill
        from ...kernels.attention.portable import strides

        k_cache, v_cache = (cache if cache.stride(3) == 1 else cache.contiguous() for cache in (k_cache, v_cache))
        pages = 1 if self.table is None else self.table.shape[1]
        kv_heads, capacity = k_cache.shape[2], pages * self.page_size
        layout = strides(k_cache), strides(v_cache), kv_heads, self.page_size if pages > 1 else 0
        keys = Keys(k_cache, v_cache, *layout, self.table, self.lengths, self.extra, capacity)
        splits = splits or min(splits_to_fill(q.device, self.rows * kv_heads), cdiv(capacity, KEYS_PER_SPLIT))
        out, lse = decode(q, keys, (self.options.left, self.options.right), self.options.softmax_scale, splits)
        if not need_lse:
            return out, None
        lse = (lse * math.log(2)).logsumexp(-1).mT
        return out, lse.masked_fill(lse == -torch.inf, torch.inf).contiguous()

    @_cached_property
    def _spans(self) -> tuple[Tensor, Tensor]:
        """On the host, each row's first key that some query sees, and its length."""
        lengths = self._host_lengths
        if lengths is None:
            lengths = self.extra + (
                torch.zeros(self.rows, device="cpu") if self.lengths is None else self.lengths.cpu()
            )
        lengths = lengths.long()
        reach = self.options.left + self.queries if self.options.left >= 0 else 2**62
        return (lengths - reach).clamp(min=0), lengths

    @_cached_property
    def _groups(self) -> list[tuple[Tensor, "CacheReader"]]:
        """Rows of similar length, each group with a reader. Torch gathers all rows as wide as the longest one."""
        first, lengths = self._spans
        seen = lengths - first
        if self.rows * int(seen.max()) <= 2 * int(seen.sum()) + FREE_PADDING:
            return []
        table = torch.arange(self.rows, device=self.device)[:, None] if self.table is None else self.table
        groups = []
        for members in group_by_length(seen):
            rows, own = upload(members, self.device), lengths[members]
            shape = len(rows), self.queries
            groups.append(
                (rows, CacheReader(self.device, shape, self.options, self.page_size, table[rows], None, 0, own))
            )
        return groups

    @_cached_property
    def _window(self) -> tuple[Tensor, Tensor]:
        """On the host, `(rows, width)` columns that end at each row's last key, and which of them some query sees."""
        first, lengths = self._spans
        width = max(int((lengths - first).max()), 1)
        columns = lengths[:, None] + torch.arange(-width, 0, device="cpu")
        return columns, columns >= first[:, None]

    @_cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Where `_window` is in a cache. Columns that no query sees repeat one that is seen: others may hold NaN."""
        columns = self._window[0].maximum(self._spans[0][:, None])
        pages, places = self.locate(upload(columns, self.device))
        return pages.clamp(min=0), places  # a row with no key may have no page

    @_cached_property
    def _slots(self) -> Tensor | slice:
        """`_places` in a cache that is flattened to tokens. On a CPU it costs nothing to see that they are a range."""
        slots = (self._places[0] * self.page_size + self._places[1]).flatten()
        if slots.is_cpu and (slots.diff() == 1).all():
            return slice(int(slots[0]), int(slots[-1]) + 1)
        return slots

    @_cached_property
    def _masks(self) -> tuple[Tensor | None, Tensor | None]:
        """Which of `_window` each query sees, and which queries see nothing. Each is None where it is trivial."""
        columns, is_key = self._window
        query_places = self._spans[1][:, None, None] + torch.arange(-self.queries, 0, device="cpu")[:, None]
        seen = is_key[:, None].expand(-1, self.queries, -1) & within_window(
            query_places, columns[:, None], self.options
        )
        blind = ~seen.any(-1)
        return (
            None if seen.all() else upload(seen[:, None].contiguous(), self.device),
            upload(blind[..., None, None], self.device) if blind.any() else None,
        )

    def _gather(self, cache: Tensor, dtype: torch.dtype) -> Tensor:
        """`(rows, kv_heads, width, head_dim)`. On a CPU each call into torch counts, so there are few."""
        (page, token, head, channel), (_, page_size, kv_heads, head_dim) = cache.stride(), cache.shape
        if page != page_size * token:
            keys = cache[self._places].transpose(1, 2)
        elif isinstance(slots := self._slots, slice):
            width = (slots.stop - slots.start) // self.rows
            start = cache.storage_offset() + slots.start * token
            keys = cache.as_strided(
                (self.rows, kv_heads, width, head_dim), (width * token, head, token, channel), start
            )
        else:  # whole tokens copy much faster than elements
            keys = cache.flatten(0, 1).index_select(0, slots).view(self.rows, -1, kv_heads, head_dim).transpose(1, 2)
        return keys if keys.dtype == dtype else keys.to(dtype)

    def _with_sdpa(self, q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        k, v = self._gather(k_cache, q.dtype), self._gather(v_cache, q.dtype)
        (seen, blind), (rows, queries, heads, head_dim) = self._masks, q.shape
        # The heads of a group become more queries of their KV head, so that K and V are not repeated.
        grouped = (q if queries == 1 else q.transpose(1, 2)).reshape(rows, k.shape[1], -1, head_dim)
        if q.is_cuda:
            grouped, k, v = map(vector_aligned, (grouped, k, v))
        if seen is not None and queries > 1:
            seen = seen.repeat(1, 1, heads // k.shape[1], 1)
        with without_autocast(q.device):
            out = F.scaled_dot_product_attention(grouped, k, v, seen, scale=self.options.softmax_scale)
        out = out.reshape(q.shape) if queries == 1 else out.reshape(rows, heads, queries, head_dim).transpose(1, 2)
        return out if blind is None else out.masked_fill(blind, 0)

    def _as_packed_batch(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, backend: str, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        is_key = self._window[1]
        indices = upload(is_key.flatten().nonzero()[:, 0], self.device)
        k, v = (
            self._gather(cache, q.dtype).transpose(1, 2).flatten(0, 1)[None, indices] for cache in (k_cache, v_cache)
        )
        queries = Offsets.from_lengths(torch.full((self.rows,), self.queries, device="cpu"), self.device)
        keys = Offsets.from_lengths(is_key.sum(1), self.device)
        out, lse = attend(AttentionArgs(q.flatten(0, 1)[None], k, v, queries, keys, self.options), backend, need_lse)
        return out.reshape(q.shape), None if lse is None else lse[0].unflatten(1, q.shape[:2]).transpose(0, 1)
