"""Keep padding from the logits processors that read the prompt, so that each row gets the scores that it would alone.

The rule covers transformers' own classes, whoever built them. A user's processors and `prefix_allowed_tokens_fn` get
left-padded ids, as they do in stock, since they often index them by the prompt's width.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation import logits_process as stock

# These index the scores by the ids.
_INDEXING = (
    stock.RepetitionPenaltyLogitsProcessor,
    stock.EncoderRepetitionPenaltyLogitsProcessor,
    stock.NoRepeatNGramLogitsProcessor,
    stock.EncoderNoRepeatNGramLogitsProcessor,
)
# These compare the last ids with given ones.
_COMPARING = (stock.SequenceBiasLogitsProcessor, stock.NoBadWordsLogitsProcessor)
# These count the ids.
_COUNTING = (stock.MinLengthLogitsProcessor, stock.ForcedBOSTokenLogitsProcessor, stock.WatermarkLogitsProcessor)
_READING_IDS = _INDEXING + _COMPARING + _COUNTING
_GUIDANCE = stock.UnbatchedClassifierFreeGuidanceLogitsProcessor


class PaddedPrompts:
    """Where the padding is among the ids that `generate` starts from. `real` is `(rows, prompt width)`."""

    def __init__(self, real: Tensor) -> None:
        self._order = _padding_first(real)
        self._is_padding = ~real.gather(1, self._order)

    def hide(self, input_ids: Tensor, filler: int) -> Tensor:
        """The ids with all padding moved to the left, and replaced by `filler`."""
        width = self._order.shape[1]
        if input_ids.shape[1] < width:  # an assistant with another tokenizer has ids of its own
            return input_ids
        order, is_padding = self._order.to(input_ids.device), self._is_padding.to(input_ids.device)
        prompts = input_ids.gather(1, order).masked_fill(is_padding, filler)
        return torch.cat((prompts, input_ids[:, width:]), dim=1)

    def rows_by_padding(self) -> dict[int, Tensor]:
        """For each count of padding, the rows that have it."""
        counts = self._is_padding.sum(1)
        return {count: (counts == count).nonzero()[:, 0] for count in counts.unique().tolist()}


class _HidingPadding(stock.LogitsProcessor):
    """Runs one of stock's processors that read the ids, so that the padding of the prompts does not affect it."""

    def __init__(self, processor: stock.LogitsProcessor, prompts: PaddedPrompts) -> None:
        self._processor, self._prompts = processor, prompts
        self._groups = prompts.rows_by_padding() if type(processor) in _COUNTING else {}  # a sync, so before the loop

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        processor, prompts = self._processor, self._prompts
        if type(processor) in _INDEXING:
            # Padding becomes one more token after the vocabulary, whose score is then dropped.
            return processor(prompts.hide(input_ids, scores.shape[1]), F.pad(scores, (0, 1)))[:, :-1]
        input_ids = prompts.hide(input_ids, -1)
        if type(processor) in _COMPARING:
            return processor(input_ids, scores)
        # Rows with as much padding as each other are processed together, without it.
        processed = torch.empty_like(scores)
        for count, rows in self._groups.items():
            processed[rows] = processor(input_ids[rows, count:], scores[rows])
        return processed


def without_padding(
    processors: LogitsProcessorList, config: GenerationConfig, input_ids: Tensor, mask: Tensor | None, vocab_size: int
) -> LogitsProcessorList:
    """`mask` covers the columns of `input_ids`, and is None where those hold no padding."""
    processors = LogitsProcessorList(_own_copy(processor, config) for processor in processors)
    reads_ids = any(type(processor) in _READING_IDS for processor in processors)
    if mask is None or not reads_ids or mask.all():
        return processors

    prompts = PaddedPrompts(mask.to(input_ids.device) != 0)
    for index, processor in enumerate(processors):
        kind = type(processor)
        if kind is stock.EncoderRepetitionPenaltyLogitsProcessor and config.encoder_repetition_penalty not in (None, 1):
            processor = kind(config.encoder_repetition_penalty, prompts.hide(input_ids, vocab_size))
        elif kind is stock.EncoderNoRepeatNGramLogitsProcessor and config.encoder_no_repeat_ngram_size:
            processor = kind(config.encoder_no_repeat_ngram_size, prompts.hide(input_ids, vocab_size))
        elif kind is stock.MinLengthLogitsProcessor and config.min_new_tokens is not None:
            continue  # stock has derived `min_length` from the padded width, which is right for every row
        if kind in _READING_IDS:
            processors[index] = _HidingPadding(processor, prompts)
    return processors


def _own_copy(processor: Any, config: GenerationConfig) -> Any:
    """Correct, in a copy, what a processor has been told about the padding before this call."""
    if type(processor) is stock.RepetitionPenaltyLogitsProcessor and config.repetition_penalty not in (None, 1):
        if isinstance(processor.prompt_ignore_length, Tensor):
            # Stock's count of leading pads. With `inputs_embeds` it would pass over as many generated tokens.
            processor = copy.copy(processor)
            processor.prompt_ignore_length = None
    elif type(processor) is _GUIDANCE:
        context = processor.unconditional_context
        if context["first_pass"] and context["input_ids"] is not None and context["attention_mask"] is not None:
            order = _padding_first(context["attention_mask"] != 0)
            moved = {name: context[name].gather(1, order) for name in ("input_ids", "attention_mask")}
            processor = copy.copy(processor)
            processor.unconditional_context = context | moved
    return processor


def _padding_first(real: Tensor) -> Tensor:
    """The order of columns that puts each row's padding on its left."""
    return real.byte().argsort(dim=1, stable=True)
