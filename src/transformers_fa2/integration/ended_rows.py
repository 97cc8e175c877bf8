"""Tell the `ModelRunner` which rows of stock's sampling loop have ended, so that it stops computing them."""

from typing import Any

from torch import Tensor
from transformers import StoppingCriteriaList

from ..runtime.model_runner import ModelRunner
from ..runtime.running_rows import RunningRows


class _ReportingCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, rows: RunningRows) -> None:
        super().__init__(criteria)
        self._criteria, self._rows = criteria, rows

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        is_done = self._criteria(*args, **kwargs)
        self._rows.note_ends(is_done)
        return is_done


def letting_rows_leave(runner: ModelRunner, criteria: StoppingCriteriaList, rows: int) -> StoppingCriteriaList:
    """Without an end token stock has no pad to write, and an ended row's tokens go on.

    Dynamic RoPE follows the highest position of the batch, which an ended row may hold.
    """
    writes_pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    if rows == 1 or not writes_pads or runner.has_dynamic_rope:
        return criteria
    return _ReportingCriteria(criteria, runner.rows)
