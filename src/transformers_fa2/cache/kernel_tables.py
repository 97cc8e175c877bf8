"""All that the fused kernels know of a cache, in one small tensor on the device.

A CUDA graph fixes the address of this tensor and no other, so it serves a cache that has grown, or another cache.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..integers import cdiv
from ..ops.host_copy import upload
from .block_manager import BlockManager
from .step import CacheStep


class StepSize(NamedTuple):
    """The rows and tokens that the kernels are launched for. A graph's may be more than a step has."""

    rows: int
    tokens: int
    is_ragged: bool  # whether a row may have more than one token


class KernelTables:
    """The views of one int64 buffer, which `load` fills with one transfer.

    Attributes:
        block_tables: For each layer group, the address of its block table and that table's row stride.
        cu_seqlens_q: In a ragged step, where each row's tokens start, and else None.
        seq_lens: Each row's number of keys, the new ones included. In a ragged step, the offsets of those keys.
        slot_mappings: For each layer group, each new token's slot.
        seed: Of the step's dropout.
    """

    def __init__(self, cache: BlockManager, size: StepSize, device: torch.device) -> None:
        groups, (rows, tokens, is_ragged) = len(cache.groups), size
        # Each view starts at a multiple of 16 bytes, or Triton would compile its kernels twice.
        self._seed_at, self._pools_at = 2 * groups, 2 * groups + 2
        self._lengths_at = self._pools_at + 2 * len(cache.pools)
        self._slots_at = [self._lengths_at + 4 * cdiv(rows + 1, 4) + 2 * cdiv(tokens, 2) * it for it in range(groups)]
        self._size = self._slots_at[-1] + tokens
        self._values = torch.empty(self._size, dtype=torch.int64, device=device)
        *self.block_tables, self.seed = self._values[: self._seed_at + 1].split(2)
        lengths = self._values[self._lengths_at : self._slots_at[0]]
        self.cu_seqlens_q, self.seq_lens = None, lengths[:rows]
        if is_ragged:  # the same space holds two lists of int32 offsets
            self.cu_seqlens_q, self.seq_lens = lengths.view(torch.int32).view(2, -1)[:, : rows + 1]
        self.slot_mappings = [self._values[start : start + tokens] for start in self._slots_at]

    def pools(self, layer: int) -> tuple[Tensor, Tensor]:
        """The addresses of the layer's keys and of its values."""
        return self._values[self._pools_at + 2 * layer], self._values[self._pools_at + 2 * layer + 1]

    def load(self, step: CacheStep, seed: int) -> None:
        """Rows and tokens beyond the step's get no keys and no slot."""
        cache, values, rows = step.block_manager, np.zeros(self._size, dtype=np.int64), len(step.counts)
        values[self._seed_at], values[self._pools_at : self._lengths_at] = seed, cache.addresses()
        lengths = values[self._lengths_at : self._slots_at[0]]
        if self.cu_seqlens_q is None:
            lengths[:rows] = step.seq_lens
        else:
            offsets = lengths.view(np.int32).reshape(2, -1)
            offsets[:, 1 : rows + 1] = step.counts, step.seq_lens
            offsets[:] = offsets.cumsum(1)
        values[self._slots_at[0] :] = -1
        for group, start, slots in zip(cache.groups, self._slots_at, step.slot_mappings, strict=True):
            table = step.block_table(group, self._values.device)
            values[2 * group.index :][:2] = table.data_ptr(), table.stride(0)
            values[start : start + len(slots)] = slots
        upload(torch.from_numpy(values), self._values.device, out=self._values)
