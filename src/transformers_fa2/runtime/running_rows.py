"""What the loop of `generate` decides about its rows on the device, brought to the host without stalling it."""

import numpy as np
import torch
from torch import Tensor

from ..cache import BlockManager
from ..ops.host_copy import QueuedDownload, upload


class RunningRows:
    """The rows that a decode step still computes, and the beams that they are about to continue.

    Attributes:
        flags: `(rows,)` on the host, or None while all rows run.
        indices: The same rows, on the device.
    """

    def __init__(self, cache: BlockManager) -> None:
        self._cache = cache
        self.flags: np.ndarray | None = None
        self.indices: Tensor | None = None
        self._ends: QueuedDownload | None = None
        self._beams: QueuedDownload | None = None

    def note_ends(self, is_done: Tensor) -> None:
        """Take a step's verdict on each row. A row leaves one step later, when the cache has got its last token.

        The delay is always one step, so that the steps' sizes, and with them the rounding, never depend on timing.
        """
        earlier, self._ends = self._ends, QueuedDownload(is_done)
        if earlier is None or not (ended := earlier.wait()).any():
            return
        flags = ~ended if self.flags is None else self.flags & ~ended
        if flags.any() and not np.array_equal(flags, self.flags):  # type: ignore[arg-type]
            self.flags, self.indices = flags, upload(torch.from_numpy(np.flatnonzero(flags)), is_done.device)

    def reorder_later(self, beams: Tensor) -> None:
        """Stock's loop waits for the device before its next step, and by then these have arrived."""
        self.reorder_now()
        self._beams = QueuedDownload(beams)

    def reorder_now(self) -> None:
        if self._beams is not None:
            beams, self._beams = self._beams.wait(), None
            self._cache.select(beams)
