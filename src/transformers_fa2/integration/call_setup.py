"""The cache and the `ModelRunner` of one `generate` call, and what the call lets that runner leave out."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from transformers import DynamicCache, PrefixConstrainedLogitsProcessor, PreTrainedModel, StaticCache

from ..cache import FlashCache
from ..compat import CACHE
from ..layers.decoder import decoder_of, has_compiled_decoder
from ..layers.spec import DecoderSpec
from ..layers.user_code import has_hooks, is_library_code
from ..runtime.head import MAX_HEAD_ROWS, Head
from ..runtime.inspection import Inspection
from ..runtime.model_runner import ModelRunner
from ..runtime.support import FastPath
from .forward import wants_router_logits


def is_left_to_us(cache: Any, config: Any) -> bool:
    """Whether stock has made its default cache, or a static one under any of the names that checkpoints bring."""
    if type(cache) is StaticCache:
        return "offloaded" not in (config.cache_implementation or "offloaded")
    return type(cache) is DynamicCache and config.cache_implementation is None


def flash_cache_in_place_of(stock_cache: Any, model: PreTrainedModel, kwargs: dict[str, Any], width: int) -> FlashCache:
    config, rows, length = kwargs["generation_config"], None, None
    if type(stock_cache) is StaticCache:
        # Stock's length is the largest of all calls so far, but that of a sliding layer is its window.
        length = max(
            _final_columns(kwargs, width), getattr(config, "max_cache_len", None) or 0, stock_cache.get_max_length()
        )
        stock_cache.layers.clear()  # for a chunked prefill, stock has allocated them already
        rows = len(kwargs["input_ids"])
    cache = FlashCache(model.config, max_batch_size=rows, max_cache_len=length)
    if config.is_assistant:
        cache.activate_past_recording()
    return cache


def _final_columns(kwargs: dict[str, Any], width: int) -> int:
    """How many columns the cache will have at most, for a prompt of `width`. NumPy takes no larger "unlimited"."""
    return min(width + kwargs["generation_config"].max_length - kwargs["input_ids"].shape[1] - 1, 2**62)


@contextlib.contextmanager
def running(
    spec: DecoderSpec,
    model: PreTrainedModel,
    inspection: Inspection | None,
    kwargs: dict[str, Any],
    chunk_columns: int | None,
    width: int,
) -> Iterator[ModelRunner | None]:
    cache, config, decoder = kwargs.get(CACHE), kwargs["generation_config"], decoder_of(model)
    if not isinstance(cache, FlashCache) or has_compiled_decoder(model):
        yield None
        return
    block_manager = cache.block_manager
    runner = ModelRunner(decoder, spec, block_manager, inspection, is_generating=True)
    rows, final_columns = len(kwargs["input_ids"]), _final_columns(kwargs, width)
    if chunk_columns and not runner.obstacles[FastPath.CHUNKED_PREFILL]:
        runner.chunk_tokens, config.prefill_chunk_size = chunk_columns * rows, None
    steps = "forward", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
    methods = model.base_model.forward, *(getattr(model, step) for step in steps)
    is_hooked = has_hooks(model) or has_hooks(model.base_model)
    runner.trusts_steps = not is_hooked and all(map(_is_library_method, methods))
    callbacks = [*kwargs["logits_processor"], *kwargs["stopping_criteria"]]
    runs_only_library_code = (
        runner.trusts_steps and not has_hooks(model.get_output_embeddings()) and all(map(_is_stock_callback, callbacks))
    )
    streamer = kwargs.get("streamer")
    runner.watches_model = not runs_only_library_code or not (streamer is None or _is_stock_callback(streamer))
    runner.skips_stock_forward = (
        isinstance(model, spec.causal_lm)
        and not (runner.watches_model or runner.obstacles[FastPath.CHUNKED_PREFILL])
        and not (model.config.output_attentions or model.config.output_hidden_states)
        and not wants_router_logits(spec, model.config, kwargs)
    )
    if runner.skips_stock_forward and rows <= MAX_HEAD_ROWS and runner.obstacles[FastPath.CUDA_GRAPHS] is None:
        runner.head = Head.of(spec, model, decoder.embed_tokens.weight)
    # The late check runs one step too many. A user's own hooks and callbacks would see it, and a full cache raise.
    runner.defers_stop = (
        runner.obstacles[FastPath.CUDA_GRAPHS] is None
        and runs_only_library_code
        and not (config.is_assistant or kwargs.get("synced_gpus"))
        and (block_manager.max_length is None or final_columns <= block_manager.max_length)
    )
    cache.runner, block_manager.final_columns = runner, None if config.is_assistant else final_columns
    try:
        yield runner
    finally:
        runner.rows.reorder_now()
        if runner.has_skipped_rows:
            cache.skipped_pad = int(config._pad_token_tensor)
        cache.runner = block_manager.final_columns = None
        if not config.is_assistant:
            block_manager.recorded = None


def _is_stock_callback(callback: Any) -> bool:
    calls_users_function = isinstance(callback, PrefixConstrainedLogitsProcessor)
    return type(callback).__module__.startswith("transformers.") and not calls_users_function


def _is_library_method(method: Any) -> bool:
    """TRL's `forward` claims to wrap the class's, and calls whichever was there before it."""
    closure = getattr(inspect.unwrap(method, stop=_is_from_trl), "__closure__", None) or ()
    values = (cell.cell_contents for cell in closure)
    called = [value for value in values if inspect.isroutine(value) or isinstance(value, functools.partial)]
    return all(map(is_library_code, (method, *called)))


def _is_from_trl(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")
