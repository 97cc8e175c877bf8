"""All that the fused kernels know of a cache, in one small tensor on the device.

A graph fixes the address of this tensor and no other, so it serves a cache that has grown, or another cache.
"""

import numpy as np
import torch
from torch import Tensor

from ..cache import BlockManager, CacheStep
from ..ops.host_copy import upload


class Descriptor:
    """In int64: the page table's address and row stride, each layer's two addresses, the lengths and the slots."""

    def __init__(self, layers: int, rows: int, tokens: int, device: torch.device) -> None:
        self._lengths_at = 2 + 2 * layers
        self._slots_at = self._lengths_at + rows + rows % 2  # 16-byte aligned, or Triton would compile twice
        self._size = self._slots_at + tokens
        self._values = torch.empty(self._size, dtype=torch.int64, device=device)
        self.table = self._values[:2]
        self.lengths = self._values[self._lengths_at : self._lengths_at + rows]
        self.slots = self._values[self._slots_at :]

    def pools(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._values[2 + 2 * layer], self._values[3 + 2 * layer]

    def load(self, block_manager: BlockManager, step: CacheStep) -> None:
        """Rows and tokens beyond the step's get no keys and no slot."""
        table = block_manager.table.on(self._values.device)
        values = np.zeros(self._size, dtype=np.int64)
        values[:2] = table.data_ptr(), table.stride(0)
        values[2 : self._lengths_at] = block_manager.addresses()
        values[self._lengths_at :][: len(step.counts)] = step.before + step.counts
        values[self._slots_at :] = -1
        values[self._slots_at :][: len(step.slots)] = step.slots
        upload(torch.from_numpy(values), self._values.device, out=self._values)
