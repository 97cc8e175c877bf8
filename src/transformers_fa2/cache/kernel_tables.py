"""All that the fused kernels know of a cache, in one small tensor on the device.

A CUDA graph fixes the address of this tensor and no other, so it serves a cache that has grown, or another cache.
"""

import numpy as np
import torch
from torch import Tensor

from ..ops.host_copy import upload
from .block_manager import BlockManager
from .step import CacheStep


class KernelTables:
    """The views of one int64 buffer, which `load` fills with one transfer.

    Attributes:
        block_tables: For each layer group, the address of its block table and that table's row stride.
        seq_lens: Each row's number of keys, the new ones included.
        slot_mappings: For each layer group, each new token's slot.
    """

    def __init__(self, cache: BlockManager, rows: int, tokens: int, device: torch.device) -> None:
        groups = len(cache.groups)
        # Each view starts at a multiple of 16 bytes, or Triton would compile its kernels twice.
        self._pools_at = 2 * groups
        self._lengths_at = self._pools_at + 2 * len(cache.pools)
        self._slots_at = [self._lengths_at + rows + rows % 2 + (tokens + tokens % 2) * it for it in range(groups)]
        self._size = self._slots_at[-1] + tokens
        self._values = torch.empty(self._size, dtype=torch.int64, device=device)
        self.block_tables = self._values[: self._pools_at].split(2)
        self.seq_lens = self._values[self._lengths_at : self._lengths_at + rows]
        self.slot_mappings = [self._values[start : start + tokens] for start in self._slots_at]

    def pools(self, layer: int) -> tuple[Tensor, Tensor]:
        """The addresses of the layer's keys and of its values."""
        return self._values[self._pools_at + 2 * layer], self._values[self._pools_at + 2 * layer + 1]

    def load(self, step: CacheStep) -> None:
        """Rows and tokens beyond the step's get no keys and no slot."""
        cache, values = step.block_manager, np.zeros(self._size, dtype=np.int64)
        values[self._pools_at : self._lengths_at] = cache.addresses()
        values[self._lengths_at :][: len(step.seq_lens)] = step.seq_lens
        values[self._slots_at[0] :] = -1
        for group, start, slots in zip(cache.groups, self._slots_at, step.slot_mappings, strict=True):
            table = group.table.on(self._values.device)
            values[2 * group.index :][:2] = table.data_ptr(), table.stride(0)
            values[start : start + len(slots)] = slots
        upload(torch.from_numpy(values), self._values.device, out=self._values)
