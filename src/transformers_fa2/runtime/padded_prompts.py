"""Keep padding from the logits processors that read the prompt, so that each row gets the scores that it would alone.

The rule covers transformers' own classes, whoever built them. A user's processors and `prefix_allowed_tokens_fn` get
left-padded ids, as they do in stock, since they often index them by the prompt's width.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import logits_process as stock

# These only ask whether a token is among the ids.
_PENALIZING = (stock.RepetitionPenaltyLogitsProcessor, stock.EncoderRepetitionPenaltyLogitsProcessor)
# These index the scores by the ids.
_INDEXING = (stock.NoRepeatNGramLogitsProcessor, stock.EncoderNoRepeatNGramLogitsProcessor)
# These compare the last ids with given ones.
_COMPARING = (stock.SequenceBiasLogitsProcessor, stock.NoBadWordsLogitsProcessor)
# These count the ids.
_COUNTING = (stock.MinLengthLogitsProcessor, stock.ForcedBOSTokenLogitsProcessor, stock.WatermarkLogitsProcessor)
_READING_IDS = _PENALIZING + _INDEXING + _COMPARING + _COUNTING
_GUIDANCE = stock.UnbatchedClassifierFreeGuidanceLogitsProcessor


class PaddedPrompts:
    """The ids that `generate` starts from, with all padding moved to the left. Both are `(rows, prompt width)`."""

    def __init__(self, input_ids: Tensor, real: Tensor) -> None:
        order = _padding_first(real)
        self._ids, self._is_padding = input_ids.gather(1, order), ~real.gather(1, order)
        self._by_filler: dict[int | None, Tensor] = {}

    def hide(self, input_ids: Tensor, filler: int | None) -> Tensor:
        """The prompts and what has followed them, with `filler` for padding. None repeats the prompt's last token."""
        if filler not in self._by_filler:
            fill = self._ids[:, -1:] if filler is None else filler
            self._by_filler[filler] = torch.where(self._is_padding, fill, self._ids)
        return torch.cat((self._by_filler[filler], input_ids[:, self._ids.shape[1] :]), dim=1)

    def rows_by_padding(self) -> dict[int, Tensor]:
        """For each count of padding, the rows that have it."""
        counts = self._is_padding.sum(1)
        return {count: (counts == count).nonzero()[:, 0] for count in counts.unique().tolist()}


class HidingPadding(stock.LogitsProcessor):
    """Runs one of stock's processors that read the ids, so that the padding of the prompts does not affect it."""

    def __init__(self, processor: stock.LogitsProcessor, prompts: PaddedPrompts) -> None:
        self.processor, self.prompts = processor, prompts
        self._groups = prompts.rows_by_padding() if type(processor) in _COUNTING else {}  # a sync, so before the loop

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        processor, prompts = self.processor, self.prompts
        if type(processor) in _PENALIZING:
            return processor(prompts.hide(input_ids, None), scores)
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


def hide_padding(
    processors: list[Any], config: GenerationConfig, input_ids: Tensor, mask: Tensor | None, vocab_size: int
) -> list[Any]:
    """What to call in place of each processor. `mask` covers the columns of `input_ids`, or is None without padding."""
    processors = list(processors)
    reads_ids = any(type(processor) in _READING_IDS for processor in processors)
    if mask is None or not reads_ids or mask.all():
        return processors

    prompts = PaddedPrompts(input_ids, mask.to(input_ids.device) != 0)
    for index, processor in enumerate(processors):
        kind = type(processor)
        if kind is stock.EncoderRepetitionPenaltyLogitsProcessor and config.encoder_repetition_penalty not in (None, 1):
            processor = kind(config.encoder_repetition_penalty, prompts.hide(input_ids, None))
        elif kind is stock.EncoderNoRepeatNGramLogitsProcessor and config.encoder_no_repeat_ngram_size:
            processor = kind(config.encoder_no_repeat_ngram_size, prompts.hide(input_ids, vocab_size))
        elif kind is stock.MinLengthLogitsProcessor and config.min_new_tokens is not None:
            continue  # stock has derived `min_length` from the padded width, which is right for every row
        if kind in _READING_IDS:
            processors[index] = HidingPadding(processor, prompts)
    return processors


def own_copy(processor: Any, config: GenerationConfig) -> Any:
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
