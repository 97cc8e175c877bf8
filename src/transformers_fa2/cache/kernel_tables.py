"""All that the fused kernels know of a cache, in one small tensor on the device.

A CUDA graph fixes the address of this tensor and no other, so it serves a cache that has grown, or another cache.
"""

import numpy as np
import torch
from torch import Tensor

from ..ops.host_copy import upload
from .step import CacheStep


class KernelTables:
    """The views of one int64 buffer, which `load` fills with one transfer.

    Attributes:
        block_table: The address of the block table, and its row stride.
        seq_lens: Each row's number of keys, the new ones included.
        slot_mapping: Each new token's slot.
    """

    def __init__(self, layers: int, rows: int, tokens: int, device: torch.device) -> None:
        self._lengths_at = 2 + 2 * layers
        self._slots_at = self._lengths_at + rows + rows % 2  # 16-byte aligned, or Triton would compile twice
        self._size = self._slots_at + tokens
        self._values = torch.empty(self._size, dtype=torch.int64, device=device)
        self.block_table = self._values[:2]
        self.seq_lens = self._values[self._lengths_at : self._lengths_at + rows]
        self.slot_mapping = self._values[self._slots_at :]

    def pools(self, layer: int) -> tuple[Tensor, Tensor]:
        """The addresses of the layer's keys and of its values."""
        return self._values[2 + 2 * layer], self._values[3 + 2 * layer]

    def load(self, step: CacheStep) -> None:
        """Rows and tokens beyond the step's get no keys and no slot."""
        table = step.block_manager.table.on(self._values.device)
        values = np.zeros(self._size, dtype=np.int64)
        values[:2] = table.data_ptr(), table.stride(0)
        values[2 : self._lengths_at] = step.block_manager.addresses()
        values[self._lengths_at :][: len(step.seq_lens)] = step.seq_lens
        values[self._slots_at :] = -1
        values[self._slots_at :][: len(step.slot_mapping)] = step.slot_mapping
        upload(torch.from_numpy(values), self._values.device, out=self._values)
