"""Attention of a few queries a row against a KV cache that is written in place."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import AttentionArgs, Offsets, Options, attend
from ..attention.args import vector_aligned, within_window
from ..attention.backends import sdpa
from ..attention.backends.triton import MAX_DECODE_QUERIES, scoring_of
from ..attention.pages import gather_keys
from ..availability import inference_obstacle, without_autocast
from ..host_copy import upload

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
    `table[i]` lists. Without a table they are in page `i`. Its first `left_pad[i]` slots are counted but hold none.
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
        left_pad: Tensor | None = None,
    ) -> None:
        """`shape` is the rows and the queries a row. `host_lengths`, with `extra` added, spares the device a sync."""
        self.rows, self.queries = shape
        self.device, self.options, self.page_size = device, options, page_size
        self.table, self.lengths, self.extra, self._host_lengths = table, lengths, extra, host_lengths
        self.left_pad = left_pad

    def attend(
        self, args: AttentionArgs, backend: str, splits: int = 0, need_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and if needed the `(rows, heads, queries)` LSE. In `args`, q is dense, and k and v are pages."""
        q, head_dim = args.q, max(args.q.shape[3], args.v.shape[3])
        if q.dtype == args.k.dtype and not inference_obstacle(backend, q.device, q.dtype, head_dim):
            if self.queries > MAX_DECODE_QUERIES and not splits and self.left_pad is None:
                paged = args._replace(keys=self._key_offsets, block_table=self._table)
                return self._as_ragged(paged, backend, need_lse)
            return self._with_triton(args, splits, need_lse)
        if need_lse or backend in ("flash_attn", "triton") or self.left_pad is not None or sdpa.obstacle(args):
            return self._as_ragged(gather_keys(args, self._table, *self._spans), backend, need_lse)
        if len(self._groups) > 1:
            out = q.new_zeros((*q.shape[:3], args.v.shape[3]))
            for rows, reader in self._groups:
                out[rows] = reader.attend(args._replace(q=q[rows]), backend)[0]
            return out, None
        return self._with_sdpa(q, args.k, args.v), None

    def locate(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The page, and the place in it, of each row's `columns`."""
        if self.table is None:
            return torch.arange(self.rows, device=columns.device)[:, None].expand_as(columns), columns
        return self.table.gather(1, columns // self.page_size).long(), columns % self.page_size

    def _with_triton(self, args: AttentionArgs, splits: int, need_lse: bool) -> tuple[Tensor, Tensor | None]:
        from ...kernels.attention.paged import Pages, attend_to_pages, whole_lse

        pages = Pages.of(args.k, args.v, self.table, self.lengths, extra=self.extra, left_pad=self.left_pad)
        out, split_lse = attend_to_pages(args.q, pages, self.options.window, scoring_of(args), splits)
        return out, whole_lse(split_lse) if need_lse else None

    def _as_ragged(self, args: AttentionArgs, backend: str, need_lse: bool) -> tuple[Tensor, Tensor | None]:
        """Go through the entry of the other functions. `args` has the offsets of its keys already."""
        shape, queries = (self.rows, self.queries), Offsets.evenly_spaced(self.rows, self.queries, self.device)
        out, lse = attend(args._replace(q=args.q.flatten(0, 1)[None], queries=queries), backend, need_lse)
        return out[0].unflatten(0, shape), None if lse is None else lse[0].unflatten(1, shape).transpose(0, 1)

    @_cached_property
    def _table(self) -> Tensor:
        if self.table is not None:
            return self.table
        return torch.arange(self.rows, dtype=torch.int32, device=self.device)[:, None]

    @_cached_property
    def _key_offsets(self) -> Offsets:
        """Made on the device, without a sync."""
        capacity = self.page_size * self._table.shape[1]
        lengths = self._table.new_zeros(self.rows) if self.lengths is None else self.lengths
        ends = (lengths + self.extra).clamp_(0, capacity).cumsum(0, dtype=torch.int32)
        return Offsets(F.pad(ends, (1, 0)), capacity)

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
        first = (lengths - reach).clamp(min=0)
        return first if self.left_pad is None else first.maximum(self.left_pad.cpu()), lengths

    @_cached_property
    def _groups(self) -> list[tuple[Tensor, "CacheReader"]]:
        """Rows of similar length, each group with a reader. Torch gathers all rows as wide as the longest one."""
        first, lengths = self._spans
        seen = lengths - first
        if self.rows * int(seen.max()) <= 2 * int(seen.sum()) + FREE_PADDING:
            return []
        groups = []
        for members in sdpa.group_by_length(seen):
            rows, own = upload(members, self.device), lengths[members]
            shape = len(rows), self.queries
            groups.append(
                (rows, CacheReader(self.device, shape, self.options, self.page_size, self._table[rows], None, 0, own))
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
        out = out.reshape(rows, 1, heads, -1) if queries == 1 else out.reshape(rows, heads, queries, -1).transpose(1, 2)
        return out if blind is None else out.masked_fill(blind, 0)
