"""Rows of stock's sampling loop that have ended are no longer computed. A later pass may still ask for their pads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ..attention.from_hf_cache import HISTORY_ATTRIBUTE
from ..cache import FlashCache
from ..cache.rows import up_to_the_last
from ..compat import CACHE
from ..runtime.model_runner import ModelRunner


class _ReportingCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, runner: ModelRunner, returns_cache: bool) -> None:
        super().__init__(criteria)
        self._criteria, self._runner, self._returns_cache = criteria, runner, returns_cache

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        is_done = self._criteria(*args, **kwargs)
        if self._runner.positions_count_tokens or not self._returns_cache:  # `add_skipped_pads` must know the positions
            self._runner.rows.note_ends(is_done)
        return is_done


def letting_rows_leave(runner: ModelRunner, kwargs: dict[str, Any]) -> StoppingCriteriaList:
    """The stopping criteria for the loop that has these keywords.

    Without an end token stock has no pad to write, and an ended row's tokens go on. Dynamic RoPE follows the highest
    position of the batch, which an ended row may hold.
    """
    criteria, is_users = kwargs["stopping_criteria"], getattr(kwargs[CACHE], "_is_user_defined", False)
    writes_pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    if len(kwargs["input_ids"]) == 1 or not writes_pads or runner.has_dynamic_rope:
        return criteria
    return _ReportingCriteria(criteria, runner, is_users or kwargs["generation_config"].return_dict_in_generate)


@torch.no_grad()
def add_skipped_pads(
    cache: FlashCache, mask: Any, device: torch.device, forward: Callable[[dict[str, Any]], object]
) -> None:
    """Before the first pass after `generate`, compute those pads of the ended rows that `mask` does not hide.

    `forward` runs the decoder on the given keywords.
    """
    pages, pad, history = cache.block_manager, cache.skipped_pad, getattr(cache, HISTORY_ATTRIBUTE, None)
    held, cache.skipped_pad = pages.rows.real(), None
    wanted = ~up_to_the_last(held)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        asked = (mask[:, : held.shape[1]] != 0).cpu().numpy()
        if asked.shape != held.shape:
            return  # the pass itself reports that
        wanted &= up_to_the_last(asked)
    if not wanted.any():
        return
    counts = wanted.sum(1)
    steps = np.arange(counts.max())
    inputs = {
        "input_ids": np.full((len(held), len(steps)), pad),
        "attention_mask": np.concatenate((held, steps < counts[:, None]), axis=1),
        "position_ids": pages.rows.lengths[:, None] + steps,
    }
    try:
        forward({name: torch.from_numpy(array).to(device) for name, array in inputs.items()} | {CACHE: cache})
    except BaseException:
        cache.skipped_pad = pad
        raise
    pages.restate_columns(held | wanted)
    setattr(cache, HISTORY_ATTRIBUTE, history)
