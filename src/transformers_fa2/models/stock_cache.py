"""Where the real keys are in what a stock cache's `update` returns."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..ops.attention import Offsets
from ..ops.host_copy import upload
from ..padding import Batch


@dataclass(frozen=True)
class CachedKeys:
    """`update` returns `width` columns that start at column `first` of the text. The first `written` hold tokens."""

    first: int
    width: int
    written: int
    places: Tensor | None = None  # (2, real keys): row and column, on the device; None if every key is real
    offsets: Offsets | None = None  # of each sequence's keys; None if the batch stays dense
    query_offsets: Offsets | None = None

    @classmethod
    def locate(cls, batch: Batch, first: int, width: int, window_left: int, device: torch.device) -> Self:
        """`window_left` is how many earlier real tokens a query sees, or -1 for all."""
        written = batch.past + batch.columns - first
        if written > width:
            raise ValueError(f"The cache has room for {width} columns, but {written} are needed.")
        if batch.past == 0 and batch.indices is None:
            return cls(first, width, written, None, batch.offsets, batch.offsets)
        return cls._locate_among_padding(batch, first, width, written, window_left, device)

    @classmethod
    @torch.compiler.disable
    def _locate_among_padding(
        cls, batch: Batch, first: int, width: int, written: int, window_left: int, device: torch.device
    ) -> Self:
        evicted, held, new = batch.real_columns().split([first, batch.past - first, batch.columns], dim=1)
        lacking = evicted.any(1) & new.any(1) & ((held.sum(1) < window_left) | (window_left < 0))
        if lacking.any():
            raise ValueError(
                f"The cache has evicted tokens that row {int(lacking.nonzero()[0])} still attends to: its window "
                "counts columns, and the model's counts real tokens. Pad on the left only, or pass `DynamicCache()`."
            )
        real = torch.cat((held, new), dim=1)
        if real.all():
            return cls(first, width, written)
        queries = Offsets.from_lengths(new.sum(1), device) if batch.offsets is None else batch.offsets
        keys = Offsets.from_lengths(real.sum(1), device) if batch.past else queries
        return cls(first, width, written, upload(real.nonzero().T.contiguous(), device), keys, queries)

    def select(self, states: Tensor) -> Tensor:
        """`(rows, width, heads, head_dim)` to the real keys: dense rows, or with offsets `(1, keys, ...)`."""
        if states.shape[1] < self.written or (states.shape[1] > self.width and not self.first):
            raise ValueError(f"The cache returned {states.shape[1]} columns, but it announced {self.width}.")
        # A sliding layer that records its past, for assisted decoding, may return older columns as well.
        states = states[:, max(states.shape[1] - self.width, 0) :][:, : self.written]
        if self.places is not None:
            rows, columns = self.places.to(states.device)
            return states[rows, columns].unsqueeze(0)
        return states if self.offsets is None else states.flatten(0, 1).unsqueeze(0)
