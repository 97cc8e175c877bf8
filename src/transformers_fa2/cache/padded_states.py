"""Copy keys and values out of their pages, into the padded shape of stock's caches."""

import numpy as np
import torch
from torch import Tensor

from ..ops.host_copy import upload
from .block_manager import BlockManager
from .rows import Rows


class PaddedStates:
    """Reads the tokens of `rows` from `first_column` on. Layers of one type look up their slots only once."""

    def __init__(self, cache: BlockManager, rows: Rows, first_column: int = 0) -> None:
        self._cache, self._rows, self._first_column = cache, rows, first_column
        self._places: dict[tuple[int, torch.device], tuple[Tensor | None, Tensor]] = {}

    def read(self, layer: int, part: int) -> Tensor | None:
        """Keys (`part` 0) or values as `(rows, kv_heads, columns, head_dim)`, with zeros where no token is held."""
        pool, rows = self._cache.pools[layer], self._rows
        if pool is None:
            return None
        targets, slots = self._find(layer, pool.device)
        states, shape = pool.read(part, slots), (len(rows), rows.columns - self._first_column)
        if targets is not None:
            states = states.new_zeros(shape[0] * shape[1], *pool.heads).index_copy_(0, targets, states)
        return states.unflatten(0, shape).transpose(1, 2)

    def _find(self, layer: int, device: torch.device) -> tuple[Tensor | None, Tensor]:
        """Which of the flattened columns hold a token, or None for all, and those tokens' slots."""
        group = self._cache.group_of[layer]
        if (group.index, device) not in self._places:
            real = self._rows.real()
            tokens = (real.cumsum(1) - 1)[:, self._first_column :]
            held = real[:, self._first_column :] & (tokens >= self._rows.first[group.index, :, None])
            places = np.stack((np.flatnonzero(held), group.table.slots(np.nonzero(held)[0], tokens[held])))
            targets, slots = upload(torch.from_numpy(places), device)
            self._places[group.index, device] = None if held.all() else targets, slots
        return self._places[group.index, device]
