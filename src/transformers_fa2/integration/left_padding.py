"""Generation continues the last position, so padding moves to the left for the call, and back in what it returns."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import Cache, cache_utils
from transformers.utils import ModelOutput

from ..attention.from_hf_cache import HISTORY_ATTRIBUTE, CacheHistory
from ..cache import FlashCache

_COLUMN_INPUTS = ("attention_mask", "position_ids", "token_type_ids", "input_ids", "inputs_embeds", "inputs_tensor")
# Their `keys` and `values` are the last columns of the text, followed in a static layer by unwritten ones.
_COLUMN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def _along(indices: Tensor, tensor: Tensor, dim: int) -> Tensor:
    """`(rows, columns)`, shaped to broadcast against a tensor that has its columns along `dim`."""
    shape = [len(indices)] + [1] * (tensor.ndim - 1)
    shape[dim] = -1
    return indices.to(tensor.device).view(shape)


@dataclass(frozen=True)
class LeftPadding:
    """Moves the padding among the prompts' positions from `start` on. The earlier ones are in the cache, and stay."""

    start: int
    real: Tensor  # (rows, columns), before the move
    order: Tensor  # (rows, columns - start): where each column comes from, counted from `start`

    @classmethod
    def needed_for(cls, mask: Tensor | None, past: int, virtual_tokens: int) -> Self | None:
        """The columns are counted as the model sees them, with PEFT's virtual tokens before the prompt."""
        if mask is None or mask.ndim != 2 or mask[:, -1].all():
            return None
        start, real = virtual_tokens + past, torch.nn.functional.pad(mask != 0, (virtual_tokens, 0), value=True)
        return cls(start, real, real[:, start:].byte().argsort(dim=1, stable=True))

    def move_inputs(self, kwargs: dict[str, Any], prompt_width: int) -> dict[str, Any]:
        rows, width = self.order.shape
        moved = {}
        for name in _COLUMN_INPUTS:
            tensor = kwargs.get(name)
            if tensor is not None and tensor.shape[1] in (prompt_width, kwargs["attention_mask"].shape[1]):
                tensor = tensor.expand(rows, *tensor.shape[1:])
                ordered = tensor[:, -width:].take_along_dim(_along(self.order, tensor, 1), dim=1)
                moved[name] = torch.cat((tensor[:, :-width], ordered), dim=1)
        return moved

    @contextlib.contextmanager
    def moving_lora_offsets(self, model: nn.Module) -> Iterator[None]:
        """Activated LoRA starts so many columns from each row's end, which PEFT has counted before the move."""
        hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
        offsets: list[int | None] = next(
            filter(None, (getattr(hook, "keywords", {}).get("alora_offsets") for hook in hooks)), []
        )
        given, moved_columns = list(offsets), self.order.shape[1]
        for row, offset in enumerate(given):
            if offset is not None and offset <= moved_columns:
                offsets[row] = int(self.real[row, self.real.shape[1] - offset :].sum())
        try:
            yield
        finally:
            offsets[:] = given  # all of PEFT's hooks share this list, which may be the caller's

    def _moved_back(self, tensor: Tensor, dim: int, first: int) -> Tensor:
        """`tensor` holds the columns from `first` on, along `dim`. Padding that it does not hold comes back as 0."""
        begin, end = max(self.start, first), self.real.shape[1]
        if begin >= end:
            return tensor
        sources = _along(self.order.argsort(dim=1)[:, begin - self.start :] + self.start - first, tensor, dim)
        middle = tensor.take_along_dim(sources.clamp(min=0), dim).masked_fill(sources < 0, 0)
        before, _, after = tensor.tensor_split([begin - first, end - first], dim)
        return torch.cat((before, middle, after), dim)

    def restore_outputs(self, output: ModelOutput) -> None:
        """Step `n` ends at column `width + n`, and reaches back over the prompt unless a cache holds that."""

        def restore(tensor: Tensor, end: int, is_weights: bool) -> Tensor:
            if not is_weights:
                return self._moved_back(tensor, 1, end - tensor.shape[1])
            tensor = self._moved_back(tensor, 2, end - tensor.shape[2])
            return self._moved_back(tensor, 3, max(end - tensor.shape[3], 0))  # a static cache has unwritten keys

        for name in ("hidden_states", "attentions"):
            if steps := output.get(name):
                output[name] = tuple(
                    tuple(None if layer is None else restore(layer, end, name == "attentions") for layer in step)
                    for end, step in enumerate(steps, start=self.real.shape[1])
                )

    def restore_cache(self, cache: Cache) -> None:
        """So that the cache goes on from the returned sequences, under their mask."""
        columns, width = int(cache.get_seq_length()), self.real.shape[1]
        if columns < width:  # the prefill failed
            return
        can_continue = isinstance(cache, FlashCache) or all(type(layer) in _COLUMN_LAYERS for layer in cache.layers)
        if isinstance(cache, FlashCache):
            cache.move_padding(self.real)
        elif can_continue:
            for states in (states for layer in cache.layers for states in (layer.keys, layer.values)):
                states.copy_(self._moved_back(states, 2, max(columns - states.shape[2], 0)))
        history = CacheHistory(-1, packed_from=None if can_continue else self.start, last_padding=width - 1)
        setattr(cache, HISTORY_ATTRIBUTE, history)
