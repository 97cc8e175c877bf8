"""The logits processors of a `generate` call. Neighbours among stock's common ones run together on the kernels."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation import logits_process as stock

from ..layers.user_code import is_library_code
from ..ops.sampling import can_process, process_scores
from .padded_prompts import HidingPadding, hide_padding, own_copy

# The classes that the kernels stand in for, each with its attribute, which is also the option of `process_scores`.
_OPTIONS = {
    stock.RepetitionPenaltyLogitsProcessor: "penalty",
    stock.TemperatureLogitsWarper: "temperature",
    stock.TopKLogitsWarper: "top_k",
    stock.TopPLogitsWarper: "top_p",
    stock.MinPLogitsWarper: "min_p",
}
# The kernels apply them in this order, which is also the one that `generate` builds.
_ORDER = list(_OPTIONS.values())


def without_padding(
    processors: LogitsProcessorList,
    config: GenerationConfig,
    input_ids: Tensor,
    mask: Tensor | None,
    vocab_size: int,
    backend: str = "auto",
) -> LogitsProcessorList:
    """The list for stock's loop. `mask` covers the columns of `input_ids`, and is None where those hold no padding."""
    copies = [own_copy(processor, config) for processor in processors]
    return _Processors(copies, hide_padding(copies, config, input_ids, mask, vocab_size), backend)


class _Processors(LogitsProcessorList):
    """A list of stock's processors that, when it is called, runs `steps` in their place.

    Its items must keep their classes. Assisted decoding hands them to the draft model's `generate`, which adds a
    second repetition penalty, for example, unless it finds that class among them.
    """

    def __init__(self, processors: list[Any], steps: list[Any], backend: str) -> None:
        super().__init__(processors)
        self._steps, self._backend = steps, backend

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        # A user's callback may change a processor between tokens, so the options are read each time.
        for steps, options in _runs(self._steps):
            is_worth_fusing = options.keys() - {"temperature"}  # that alone is one operation in torch too
            if is_worth_fusing and can_process(self._backend, scores, input_ids):
                ids = _penalized_ids(steps[0], input_ids) if "penalty" in options else None
                scores = process_scores(scores, ids, **options)
            else:
                scores = LogitsProcessorList(steps)(input_ids, scores, **kwargs)
        return scores


def _runs(steps: list[Any]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Cut the steps into runs that the kernels can do at once, each with its options. Other steps have no options."""
    run: list[Any] = []
    options: dict[str, Any] = {}
    for step in steps:
        processor = _unwrapped(step)
        name = _option_of(processor)
        if run and not (name and options.keys() <= set(_ORDER[: _ORDER.index(name)])):
            yield run, options
            run, options = [], {}
        if name:
            run.append(step)
            options[name] = getattr(processor, name)
        else:
            yield [step], {}
    if run:
        yield run, options


def _option_of(processor: Any) -> str | None:
    """The option that does exactly what this processor does, if there is one."""
    name = _OPTIONS.get(type(processor))
    if name is None or not all(is_library_code(cls.__call__) for cls in (type(processor), LogitsProcessorList)):
        return None
    value = getattr(processor, name)
    if type(value) is not (int if name == "top_k" else float):
        return None
    if name == "penalty":
        return name if value > 0 and not isinstance(processor.prompt_ignore_length, Tensor) else None
    if name == "temperature":
        return name if 0 < value < math.inf else None
    if processor.filter_value != -math.inf:
        return None
    if name == "top_k":  # it already counts `min_tokens_to_keep`
        return name if value > 0 else None
    return name if 0 <= value < 1 and processor.min_tokens_to_keep == 1 else None


def _penalized_ids(step: Any, input_ids: Tensor) -> Tensor:
    if isinstance(step, HidingPadding):
        input_ids = step.prompts.hide(input_ids, None)
    ignored = _unwrapped(step).prompt_ignore_length
    return input_ids[:, ignored:] if ignored else input_ids


def _unwrapped(step: Any) -> Any:
    return step.processor if isinstance(step, HidingPadding) else step
