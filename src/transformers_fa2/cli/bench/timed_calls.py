"""Seconds for the first token, for scoring, and for a step of each way to decode, all through the public calls."""

import contextlib
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...cache import FlashCache
from ...compat import CACHE
from .geometries import use_flash, with_bitsandbytes
from .lora_step import RANK
from .measuring import WARM_UPS, wall_seconds, warm_seconds
from .optional import require
from .timed_generation import ending_after, random_prompts

PROMPT_TOKENS = 128
# A step's time is the difference between a short and a long call, over the tokens between them. Both lengths are whole
# rounds of five right guesses and the model's own token.
SHORT_CALL_TOKENS, LONG_CALL_TOKENS = 6, 132
# The user's own loop is timed in turns, of which the first warm it up.
LOOP_TURNS, STEPS_IN_A_TURN = 8, 16


def generate_exactly(model: Any, prompts: Tensor, new_tokens: int, **options: Any) -> None:
    """Greedy, unless the options say otherwise."""
    options = {"do_sample": False, **ending_after(model, new_tokens), **options}
    made = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).shape[1] - prompts.shape[1]
    if made != new_tokens:
        raise RuntimeError(f"generate made {made} tokens, and not {new_tokens}")


def first_token_seconds(model: Any, rows: int) -> float:
    """The whole call of `generate` for one token."""
    prompts = random_prompts(model, rows, PROMPT_TOKENS)
    return warm_seconds(functools.partial(generate_exactly, model, prompts, 1), model.device)


@torch.no_grad()
def scoring_seconds(model: Any, rows: int, flash: bool) -> float:
    """A forward pass with no cache, for the logits of every position."""
    prompts = random_prompts(model, rows, PROMPT_TOKENS)
    use_flash(model, flash)
    try:
        return warm_seconds(functools.partial(model, prompts, use_cache=False), model.device)
    finally:
        use_flash(model, True)


def step_seconds_after(model: Any, prompts: Tensor, **options: Any) -> float:
    """The time that each further token of `generate` takes."""
    call = functools.partial(generate_exactly, model, prompts, **options)
    short = warm_seconds(functools.partial(call, SHORT_CALL_TOKENS), model.device)
    # The short calls have warmed up the prefill and the last pass. Every other shape recurs within one long call.
    long = warm_seconds(functools.partial(call, LONG_CALL_TOKENS), model.device, warm_ups=1)
    return (long - short) / (LONG_CALL_TOKENS - SHORT_CALL_TOKENS)


def step_seconds(model: Any, rows: int, **options: Any) -> float:
    return step_seconds_after(model, random_prompts(model, rows, PROMPT_TOKENS), **options)


@torch.no_grad()
def own_loop_step_seconds(model: Any, rows: int, *, on_flash_cache: bool) -> float:
    """A step of a greedy loop around the forward pass, which reads each token on the host, as a test for the end does.

    All turns continue one text. A second text would meet only lengths that cuDNN has plans for, and hide their cost.
    """
    cache = FlashCache(model.config) if on_flash_cache else None
    tokens = random_prompts(model, rows, PROMPT_TOKENS)

    def run(steps: int) -> None:
        nonlocal cache, tokens
        for _ in range(steps):
            outputs = model(tokens, use_cache=True, **{CACHE: cache})
            cache, tokens = outputs[CACHE], outputs.logits[:, -1:].argmax(-1)
            tokens.tolist()

    run(1)
    turns = [wall_seconds(functools.partial(run, STEPS_IN_A_TURN), model.device) for _ in range(LOOP_TURNS)]
    return statistics.median(turns[WARM_UPS:]) / STEPS_IN_A_TURN


@contextlib.contextmanager
def lora_on_all_linears(model: Any) -> Iterator[Any]:
    """Unmerged, and in PEFT's default types. The adapters are taken off afterwards."""
    peft = require("peft", "peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"))
    try:
        yield adapted.eval()
    finally:
        adapted.unload()


def lora_step_seconds(model: Any, rows: int) -> float:
    with lora_on_all_linears(model) as adapted:
        return step_seconds(adapted, rows)


def nf4_step_seconds(model: Any, rows: int) -> float:
    require("bitsandbytes", "bitsandbytes")
    quantized = with_bitsandbytes(
        model, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype
    )
    return step_seconds(quantized, rows)
