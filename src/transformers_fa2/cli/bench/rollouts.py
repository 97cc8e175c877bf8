"""Rollouts as GRPO makes them, by `generate` alone and inside a whole step of TRL's `GRPOTrainer`."""

import copy
import tempfile
import time
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from ..report import Row
from .geometries import use_flash
from .measuring import WARM_UPS, wall_seconds
from .optional import require
from .timed_calls import lora_on_all_linears
from .timed_generation import random_prompts, vocabulary_size

PROMPTS, COPIES, PROMPT_TOKENS, MOST_NEW_TOKENS = 32, 8, 600, 1024
# Random weights choose all tokens about equally often, so this is also a completion's mean length.
IDS_PER_END_TOKEN = 200


def shape() -> Row:
    return {"rows x in / out": f"{PROMPTS} x {COPIES} x {PROMPT_TOKENS} / up to {MOST_NEW_TOKENS}"}


def _prompts(model: Any) -> Tensor:
    torch.manual_seed(0)
    return random_prompts(model, PROMPTS, PROMPT_TOKENS)


def _end_tokens(model: Any) -> list[int]:
    return list(range(0, vocabulary_size(model), IDS_PER_END_TOKEN))


def count_tokens(completions: Tensor, end_tokens: list[int]) -> int:
    """Each row's tokens up to and including its first end token. The padding after it does not count."""
    is_end = torch.isin(completions, completions.new_tensor(end_tokens)).long()
    ends_before = is_end.cumsum(1) - is_end
    return int((ends_before == 0).sum())


def rollouts(model: Any) -> Row:
    """One call after the warm-ups. Each call draws other tokens, so its rows end at other steps, as in training."""
    prompts, end_tokens = _prompts(model).repeat_interleave(COPIES, dim=0), _end_tokens(model)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    ending = {"max_new_tokens": MOST_NEW_TOKENS, "eos_token_id": end_tokens, "pad_token_id": 0}
    outputs: list[Tensor] = []
    with lora_on_all_linears(model) as adapted:

        def call() -> None:
            outputs.append(adapted.generate(prompts, attention_mask=torch.ones_like(prompts), **sampling, **ending))

        for _ in range(WARM_UPS):
            call()
        seconds = wall_seconds(call, model.device)
    tokens = count_tokens(outputs[-1][:, PROMPT_TOKENS:], end_tokens)
    return {"new tokens": tokens, "s": seconds, "tokens/s": tokens / seconds}


class _StepClock(transformers.TrainerCallback):
    """Keeps the time of the last optimizer step, from before its rollouts until the device has finished its update."""

    def __init__(self, device: torch.device) -> None:
        self._synchronize = torch.get_device_module(device).synchronize
        self._start = self.seconds = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._synchronize()
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._synchronize()
        self.seconds = time.perf_counter() - self._start


def _number_tokenizer(model: Any) -> Any:
    """Each token is its id, written out."""
    tokenizers = require("tokenizers", "tokenizers")
    vocabulary = {str(token): token for token in range(vocabulary_size(model))}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    # Given to the constructor, it would become an added token, which splits every number that has a 0 in it.
    tokenizer.pad_token = tokenizer.eos_token = "0"
    return tokenizer


def grpo_step(model: Any, flash: bool) -> tuple[float, int]:
    """The seconds and the new tokens of one optimizer step over all the rollouts, with TRL's defaults otherwise."""
    trl, datasets = require("trl", "trl"), require("datasets", "datasets")
    model = copy.deepcopy(model)  # the trainer leaves its own `forward` and hooks on a model
    use_flash(model, flash)
    model.generation_config.eos_token_id = _end_tokens(model)
    texts = [" ".join(map(str, prompt)) for prompt in _prompts(model).tolist()]
    clock, new_tokens = _StepClock(model.device), list[int]()

    def reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        new_tokens.append(sum(map(len, completion_ids)))
        return [len(completion) / MOST_NEW_TOKENS for completion in completion_ids]

    with (
        tempfile.TemporaryDirectory() as folder,
        lora_on_all_linears(model) as adapted,
        mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),  # TRL reports each new trainer
    ):
        arguments = trl.GRPOConfig(
            folder,
            # Stock captures no graphs, so one of its slow steps warms it up.
            max_steps=(WARM_UPS if flash else 1) + 1,
            num_generations=COPIES,
            per_device_train_batch_size=COPIES,
            gradient_accumulation_steps=PROMPTS,
            max_completion_length=MOST_NEW_TOKENS,
            bf16=model.dtype == torch.bfloat16,
            fp16=model.dtype == torch.float16,
            use_cpu=model.device.type == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            adapted,
            reward_funcs=reward,
            args=arguments,
            train_dataset=datasets.Dataset.from_dict({"prompt": texts}),
            processing_class=_number_tokenizer(model),
            callbacks=[clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.seconds, new_tokens[-1]
