"""The paged cache behind transformers' cache interface."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, CacheLayerMixin, PreTrainedConfig

from ..ops.fp8 import FP8
from ..ops.host_copy import upload
from .block_manager import BlockManager
from .padded_states import PaddedStates
from .read_only import READ_ONLY_MESSAGE, ReadOnlyStates

STORAGE_TYPES = (FP8, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class FlashLayer(CacheLayerMixin):
    """One layer of a `FlashCache` in the stock shape. Flash attention does not go through it: it reads the pages."""

    is_compileable = False
    is_croppable = True
    is_sliding = False  # `update` returns every column
    supports_early_init = False

    def __init__(self, block_manager: BlockManager, index: int) -> None:
        self.block_manager, self.index = block_manager, index

    def _refuse_assignment(self, states: Tensor) -> None:
        raise AttributeError(READ_ONLY_MESSAGE)

    # Read-only copies, `(rows, kv_heads, columns, head_dim)`, with zeros at padding. Under a window, its columns only.
    keys = property(lambda self: self._read(0), _refuse_assignment)
    values = property(lambda self: self._read(1), _refuse_assignment)

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(self.block_manager.pools[self.index], "dtype", self.block_manager.dtype)

    @property
    def device(self) -> torch.device | None:
        return getattr(self.block_manager.pools[self.index], "device", None)

    def reset(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("The layers of a FlashCache share their pages' table. Reset or crop the whole cache.")

    crop = reset

    def _read(self, part: int) -> Tensor | None:
        rows, window_left = self.block_manager.rows, self.block_manager.group_of[self.index].window_left
        first_column = 0 if window_left < 0 else max(rows.columns - window_left, 0)
        states = PaddedStates(self.block_manager, rows, first_column).read(self.index, part)
        return None if states is None else states.as_subclass(ReadOnlyStates)

    @property
    def is_initialized(self) -> bool:
        return self.block_manager.pools[self.index] is not None

    @property
    def record_past(self) -> bool:
        return self.block_manager.recorded is not None

    @record_past.setter
    def record_past(self, recording: bool) -> None:
        self.block_manager.recorded = self.block_manager.rows.lengths if recording else None

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keep what a window would let go, until the next `crop`."""
        self.record_past = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing can be allocated before the first tokens are counted."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        pages = self.block_manager
        if self.index not in pages.unwritten:  # no model has announced these positions, so all of them count
            pages.open(np.ones((key_states.shape[0], key_states.shape[2]), dtype=bool), pages.windows)
        step = pages.step = pages.step or pages.advance(pages.new_columns.sum(1))
        real = upload(torch.from_numpy(np.flatnonzero(pages.new_columns)), key_states.device)
        keys, values = (states.transpose(1, 2).flatten(0, 1)[real] for states in (key_states, value_states))
        pages.write(self.index, step, keys, values)
        cached = PaddedStates(pages, pages.before)
        keys, values = (
            torch.cat((past.to(new.dtype), new), dim=2)
            for part, new in enumerate((key_states, value_states))
            if (past := cached.read(self.index, part)) is not None
        )
        return keys, values

    def get_seq_length(self) -> int:
        """In columns of the padded text, as for any cache."""
        return (
            self.block_manager.before if self.index in self.block_manager.unwritten else self.block_manager.rows
        ).columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1 if self.block_manager.max_length is None else self.block_manager.max_length


class FlashCache(Cache):
    """A paged KV cache that holds only real tokens. `generate` makes one for a model on flash attention.

    Args:
        config: The model's config.
        max_batch_size: The most rows, beams included.
        max_cache_len: The most real tokens in a row. With both limits the memory is allocated once, by the first
            forward pass. Otherwise it grows with the tokens.
        dtype: The type to store, which may be `torch.float8_e4m3fn`. By default it is that for a model that was
            quantized with its cache, and else the type of the model's keys.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        *,
        max_batch_size: int | None = None,
        max_cache_len: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        for name, limit in (("max_batch_size", max_batch_size), ("max_cache_len", max_cache_len)):
            if limit is not None and limit < 1:
                raise ValueError(f"{name} must be at least 1, not {limit}.")
        if dtype is not None and dtype not in STORAGE_TYPES:
            raise ValueError(f"dtype must be one of {', '.join(map(str, STORAGE_TYPES))}, not {dtype}.")
        config = config.get_text_config(decoder=True)
        count, layer_types = config.num_hidden_layers, getattr(config, "layer_types", None) or ()
        if len(layer_types) < count:
            layer_types = ["full_attention"] * count
        self.block_manager = BlockManager(layer_types[:count], max_batch_size, max_cache_len, dtype)
        self.runner: Any = None  # of the `generate` call that is using this cache
        self.skipped_pad: int | None = None  # the token that follows each row's last one, if rows left the last call
        super().__init__(layers=[FlashLayer(self.block_manager, index) for index in range(count)])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"runner": None}

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, None]]:
        """Each layer's keys and values over all columns, as `DynamicCache(cache)` takes them."""
        states = PaddedStates(self.block_manager, self.block_manager.rows)
        for layer in range(len(self.layers)):
            yield states.read(layer, 0), states.read(layer, 1), None

    @property
    def is_initialized(self) -> bool:
        """Stock's asks only the layers that can be allocated early. A layer that was deleted is never written."""
        return any(layer.is_initialized for layer in self.layers)

    @property
    def lengths(self) -> list[int]:
        """Each row's number of real tokens."""
        return self.block_manager.rows.lengths.tolist()

    @property
    def nbytes(self) -> int:
        """The memory that the pages take."""
        return sum(pool.pages.nbytes for pool in self.block_manager.pools if pool is not None)

    @property
    def batch_size(self) -> int:
        return len(self.block_manager.rows) or -1

    @property
    def max_cache_len(self) -> int:
        """-1 without a limit. PEFT reads it."""
        return self.get_max_length()

    def reset(self) -> None:
        """Forget every token. A cache with both limits keeps its memory, and any other frees it."""
        self.block_manager.reset()
        self.skipped_pad = None

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """Remove the last `-tokens_to_remove` columns."""
        if (change := int(tokens_to_remove)) > 0:
            raise ValueError(f"crop takes the number of columns to remove as a negative number, not {change}.")
        self.block_manager.crop(max(self.block_manager.rows.columns + change, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.block_manager.rows.columns:
            self.block_manager.select(np.arange(len(self.block_manager.rows))[torch.as_tensor(indices).cpu().numpy()])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.runner is not None and self.runner.skips_stock_forward:  # nothing else reads the cache meanwhile
            self.runner.rows.reorder_later(beam_idx)
        else:
            self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.block_manager.select(np.arange(len(self.block_manager.rows)).repeat(repeats))

    def move_padding(self, real: Tensor) -> None:
        """Let the same tokens stand in other columns: `real` replaces the first columns' mask."""
        padded = self.block_manager.rows.real()
        padded[:, : real.shape[1]] = real.cpu().numpy()
        self.block_manager.restate_columns(padded)

    def token_mask(self, batch_size: int, new_length: int) -> Tensor | None:
        """The mask for a pass that brings none: the cache's own padding, then real tokens. None without padding."""
        self._check_batch_size(batch_size)
        held = torch.from_numpy(self.block_manager.rows.real()[:, : self.get_seq_length()])
        return None if held.all() else torch.nn.functional.pad(held, (0, new_length), value=True)

    def holds_exactly(self, asked: Tensor) -> bool:
        """Whether a mask over the cached positions marks all the tokens that the pages hold. It may mark no others."""
        if not asked.shape[1]:
            return True
        self._check_batch_size(len(asked))
        held = torch.from_numpy(self.block_manager.rows.real())
        sees_all = torch.equal(asked, held)
        if (asked & ~held).any() or (not sees_all and self.block_manager.rows.first.any()):
            raise ValueError(
                "attention_mask asks for tokens that the cache does not hold: it differs from the earlier one."
            )
        return sees_all

    def _check_batch_size(self, batch_size: int) -> None:
        if batch_size != self.batch_size:
            raise ValueError(f"The cache holds {self.batch_size} rows, but the batch has {batch_size}.")
