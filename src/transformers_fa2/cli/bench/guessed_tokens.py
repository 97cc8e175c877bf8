"""Speculative decoding at its two extremes: every guess is wrong, or every guess is right.

Random weights would give neither. So the model is made to repeat its last token, by its embedding and head alone. Its
layers keep their weights, and a pass costs what it did.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .geometries import random_model
from .timed_calls import LONG_CALL_TOKENS, PROMPT_TOKENS, generate_exactly, step_seconds_after
from .timed_generation import vocabulary_size

GUESSES = 5
# An embedding of this size outweighs all that random layers add to it, and stays finite in fp16.
EMBEDDING_SIZE = 256


@contextlib.contextmanager
def repeating_its_last_token(model: Any) -> Iterator[None]:
    """A token's embedding and its row of the head get the same random signs, so its own logit is by far the largest."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    before = embedding.weight, head.weight
    signs = torch.empty_like(embedding.weight).bernoulli_() * 2 - 1
    embedding.weight, head.weight = nn.Parameter(signs * EMBEDDING_SIZE), nn.Parameter(signs / signs.shape[1])
    try:
        yield
    finally:
        embedding.weight, head.weight = before


def _misleading_prompts(model: Any, rows: int) -> Tensor:
    """They start and end with token 1 twice. Lookup guesses what follows the first pair, but the model repeats 1."""
    prompts = torch.randint(2, vocabulary_size(model), (rows, PROMPT_TOKENS), device=model.device)
    prompts[:, :2] = prompts[:, -2:] = 1
    return prompts


def _check_guesses(model: Any, prompts: Tensor, right_in_a_pass: int, options: dict[str, Any]) -> None:
    """Watch a call that is not timed, since the hook puts `generate` on a slower path."""
    widths: list[int] = []
    with model.register_forward_pre_hook(
        lambda module, args, kwargs: widths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    ):
        generate_exactly(model, prompts, LONG_CALL_TOKENS, **options)
    # Beside its guesses, the first pass reads the prompt and a later one a single token. Each adds a token of its own.
    guesses = [widths[0] - prompts.shape[1], *(width - 1 for width in widths[1:])]
    right = LONG_CALL_TOKENS - len(widths)
    # The last passes need not guess beyond the limit on the length.
    room = range(LONG_CALL_TOKENS - 1, -1, -(right_in_a_pass + 1))
    has_guessed = all(min(GUESSES, left) <= made <= GUESSES for made, left in zip(guesses, room, strict=False))
    if right != right_in_a_pass * len(widths) or not has_guessed:
        raise RuntimeError(
            f"{right} of {sum(guesses)} guesses in {len(widths)} passes were right, but each pass should have "
            f"{right_in_a_pass} right of {GUESSES}"
        )


def _checked_step_seconds(model: Any, rows: int, right_in_a_pass: int, **options: Any) -> float:
    prompts = _misleading_prompts(model, rows)
    with repeating_its_last_token(model):
        _check_guesses(model, prompts, right_in_a_pass, options)
        return step_seconds_after(model, prompts, **options)


def failing_lookup_step_seconds(model: Any, rows: int) -> float:
    return _checked_step_seconds(model, rows, right_in_a_pass=0, prompt_lookup_num_tokens=GUESSES)


def right_draft_step_seconds(model: Any, rows: int) -> float:
    """The draft is one layer of the model's own geometry."""
    config = copy.deepcopy(model.config.get_text_config())
    config.num_hidden_layers = 1
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    draft = random_model(config, model.device, model.dtype)
    draft.generation_config.update(
        num_assistant_tokens=GUESSES, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0.0
    )
    with repeating_its_last_token(draft):
        return _checked_step_seconds(model, rows, right_in_a_pass=GUESSES, assistant_model=draft)
