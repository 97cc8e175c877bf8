"""`generate`: install the `FlashCache`, line the prompts up, and let the host run a step ahead of the GPU."""

import contextlib
import copy
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation import utils as generation_utils
from transformers.masking_utils import create_masks_for_generate

from ..attention.settings import has_dynamic_rope, is_flash, settings_of
from ..cache import FlashCache
from ..compat import CACHE
from ..layers.decoder import decoder_of, has_compiled_decoder
from ..layers.spec import DecoderSpec
from ..layers.user_code import Obstacle
from ..models import spec_of
from ..runtime.inspection import inspection_of
from ..runtime.sampling import without_padding
from ..runtime.support import FastPath, report_lost_graphs
from .call_setup import flash_cache_in_place_of, is_left_to_us, running
from .ended_rows import letting_rows_leave
from .left_padding import LeftPadding
from .multimodal import columns_to_keep
from .prefix_reuse import fit_to_prompt
from .swapping import ensure_swapped, is_family_language_model
from .wrapping import Change, Method, wrap_flash, wrap_function


def changes() -> Iterator[Change]:
    wrap = functools.partial(wrap_flash, GenerationMixin, applies_to=is_family_language_model)
    yield wrap("generate", _generate)
    # By the time of these loops, stock has resolved the mask and the positions, and repeated the rows for beams.
    for loop in ("_sample", "_beam_search", "_assisted_decoding"):
        yield wrap(loop, functools.partial(_decoding_loop, loop))
    yield wrap("_valid_auto_compile_criteria", _never_compile)
    yield wrap_function(generation_utils.DeferredStopCheck, "is_supported", _can_defer_stop, ("device", "cache"))


def family_changes(spec: DecoderSpec) -> Iterator[Change]:
    for cls in spec.causal_lms:
        stock = getattr(cls, "create_masks_for_generate", create_masks_for_generate)
        ours = functools.partial(_create_masks_for_generate, spec, stock)
        yield Change(cls, "create_masks_for_generate", staticmethod(ours))
    if spec.rebuilds_cache:
        yield wrap_flash(spec.causal_lm, "prepare_inputs_for_generation", _rebuild_in_place)


def _rebuild_in_place(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Where stock drops its cache to read the whole text again, empty a `FlashCache` and keep it."""
    inputs, cache = stock(**kwargs), kwargs.get(CACHE)
    if cache is None or inputs.get(CACHE) is not None:
        return inputs
    inputs = stock(**kwargs | {"next_sequence_length": None})  # 5.17 would go on from the last token alone
    if isinstance(cache, FlashCache):
        cache.crop(-cache.get_seq_length())
        inputs[CACHE] = cache
    return inputs


def _can_defer_stop(stock: Method, kwargs: dict[str, Any]) -> bool:
    """Stock can read the stop flag one step late, and undo that step, so that the GPU never waits for the host."""
    cache = kwargs["cache"]
    if isinstance(cache, FlashCache) and cache.runner is not None:
        return cache.runner.defers_stop and kwargs["device"].type == "cuda"
    return stock(**kwargs)


def _generate(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    """Hide stock's warning that right padding gives wrong results. It stays true for a user's own loop."""
    if kwargs.get("custom_generate") is not None:
        return stock(**kwargs)
    thread = threading.get_ident()

    def is_relevant(record: logging.LogRecord) -> bool:
        return record.thread != thread or "right-padding was detected" not in str(record.msg)

    generation_utils.logger.addFilter(is_relevant)
    try:
        return stock(**kwargs)
    finally:
        generation_utils.logger.removeFilter(is_relevant)


def _decoding_loop(loop: str, model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    config = kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
    input_ids, cache, decoder, spec = kwargs["input_ids"], kwargs.get(CACHE), decoder_of(model), spec_of(model)
    assert spec is not None
    ensure_swapped(decoder, spec)
    if spec.experts is not None:  # a config that was saved after training may ask for them, and `generate` returns none
        kwargs.setdefault("output_router_logits", False)
    prompt_width = (input_ids if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]).shape[1]
    mask = kwargs.get("attention_mask")
    # Newer releases drop a mask of all ones, and note its width.
    width = getattr(config, "_mask_length", prompt_width) if mask is None else mask.shape[-1]

    is_users = getattr(cache, "_is_user_defined", False)
    is_default = not is_users and is_left_to_us(cache, config)
    inspection = inspection_of(decoder, spec) if is_default else None
    obstacle = inspection.decide(decoder, FastPath.FLASH_CACHE)[FastPath.FLASH_CACHE] if inspection else None
    if is_default and obstacle is None:
        cache = kwargs[CACHE] = flash_cache_in_place_of(cache, model, kwargs, width)
    elif isinstance(cache, FlashCache) and cache.batch_size:
        copies, remainder = divmod(len(input_ids), cache.batch_size)
        if copies > 1 and not remainder:  # for beams, or for several sequences a prompt
            cache.batch_repeat_interleave(copies)

    may_hold_images = is_users and not isinstance(model, spec.causal_lm)
    fewest, most = columns_to_keep(model, kwargs, width) if may_hold_images else (0, width)
    if loop == "_assisted_decoding":  # it feeds the whole prompt, whatever is cached
        most = 0
    past = fit_to_prompt(cache, mask, width, max(fewest, width - prompt_width), most)
    if past and mask is None:
        kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), width)
    lora_offsets: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if left_padding := LeftPadding.needed_for(mask, past, _virtual_tokens(model)):
        kwargs |= left_padding.move_inputs(kwargs, prompt_width)
        lora_offsets = left_padding.moving_lora_offsets(model)
    chunk_columns = config.prefill_chunk_size
    if past or left_padding or kwargs.get("inputs_embeds") is not None or has_dynamic_rope(decoder.config):
        config.prefill_chunk_size = None  # stock's chunks are wrong for each of these, in some release

    report_lost_graphs(decoder, obstacle or _why_call_has_no_graphs(model, cache, config))
    callers_cache = cache if is_users else None
    try:
        with lora_offsets, running(spec, model, inspection, kwargs, chunk_columns, width) as runner:
            if runner is not None and loop == "_sample":
                kwargs["stopping_criteria"] = letting_rows_leave(runner, kwargs)
            output = stock(**kwargs | {"logits_processor": _processors(model, kwargs, prompt_width)})
        callers_cache = callers_cache if isinstance(output, Tensor) else output.get(CACHE)
    finally:
        if left_padding and callers_cache is not None:
            left_padding.restore_cache(callers_cache)
    if left_padding:
        sequences = output if isinstance(output, Tensor) else output.sequences
        prompts = input_ids[:: config.num_beams]
        sequences[:, : input_ids.shape[1]] = prompts.repeat_interleave(len(sequences) // len(prompts), dim=0)
        if not isinstance(output, Tensor):
            left_padding.restore_outputs(output)
    return output


def _processors(model: PreTrainedModel, kwargs: dict[str, Any], prompt_width: int) -> Any:
    input_ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
    # Beside `inputs_embeds` the ids are not the prompt. Beside a cache they may be its last part only.
    mask = mask[:, -prompt_width:] if mask is not None and input_ids.shape[1] == prompt_width else None
    processors, config = kwargs["logits_processor"], kwargs["generation_config"]
    decoder = decoder_of(model)
    return without_padding(processors, config, input_ids, mask, decoder.config.vocab_size, settings_of(decoder).backend)


def _why_call_has_no_graphs(model: PreTrainedModel, cache: Any, config: Any) -> Obstacle | None:
    """What the call's own options rule out. Many checkpoints bring such options in their generation config."""
    if cache is None:
        return Obstacle("use_cache is False", "Pass use_cache=True.")
    if not isinstance(cache, FlashCache):
        return Obstacle(
            f"it runs on a {type(cache).__name__}", "Pass a FlashCache, or no cache and cache_implementation=None."
        )
    if config.output_attentions or config.output_hidden_states:
        return Obstacle("it returns attentions or hidden states", "Ask for them in a forward pass over the result.")
    if has_compiled_decoder(model):
        return Obstacle("the decoder is compiled", "Generate without torch.compile.")
    return None


def _virtual_tokens(model: PreTrainedModel) -> int:
    """PEFT's prompt learning adds them, in a `prepare_inputs_for_generation` of its own."""
    owner = getattr(model.prepare_inputs_for_generation, "__self__", None)
    return getattr(getattr(owner, "active_peft_config", None), "num_virtual_tokens", 0)


def _never_compile(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> bool:
    """Stock compiles the step for a static cache's fixed shapes. Ours reads only the real keys, whose count changes."""
    return False


def _create_masks_for_generate(spec: DecoderSpec, stock: Method, /, **kwargs: Any) -> Any:
    """For a static cache stock cuts the mask to the cache's window, but the metadata needs all of it."""
    config = kwargs["config"].get_text_config()
    return kwargs["attention_mask"] if is_flash(config) and not spec.uncovered_option(config) else stock(**kwargs)
