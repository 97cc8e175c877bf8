"""The short way from a language model's `forward` to the `ModelRunner`, for most steps of `generate`."""

from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast
from transformers.utils import ModelOutput

from ..compat import CACHE
from ..layers.spec import DecoderSpec
from ..runtime.support import FastPath

# What `generate` passes to the model for a step.
_DECODE_KEYWORDS = {"input_ids", "attention_mask", "position_ids", CACHE, "use_cache", "logits_to_keep", "return_dict"}


def plain_decode_step(spec: DecoderSpec, model: Any, kwargs: dict[str, Any]) -> ModelOutput | None:
    """The outputs for a step of `generate` that wants its logits and nothing else, or None for any other call.

    A small model's step waits for the host, and the way through stock's head and decoder would add a fifth to it.
    """
    runner, input_ids = getattr(kwargs.get(CACHE), "runner", None), kwargs.get("input_ids")
    if runner is None or torch.compiler.is_compiling() or not runner.skips_stock_forward:
        return None
    if any(kwargs[name] is not None and kwargs[name] is not False for name in kwargs.keys() - _DECODE_KEYWORDS):
        return None
    if input_ids is None or not runner.is_decode_step(input_ids, kwargs.get("attention_mask")):
        return None
    head = runner.head if runner.obstacles[FastPath.CUDA_GRAPHS] is None else None
    outputs = runner.decode(input_ids, kwargs.get("position_ids"), head)
    logits = outputs if head is not None else spec.finish_logits(model.config, model.lm_head(outputs))
    output_class = CausalLMOutputWithPast if spec.experts is None else MoeCausalLMOutputWithPast
    return output_class(logits=logits, **{CACHE: kwargs[CACHE]})
