"""A small forward pass that brings no cache and needs no gradient, as evaluators and reward models make.

Such a pass waits for the host. So it runs as a prefill on a `FlashCache` of its own, which can be a graph.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ..attention.from_hf_cache import record_history
from ..attention.metadata import AttentionMetadata
from ..cache import FlashCache
from ..cache.block_table import pages_for
from ..compat import update_cache
from ..layers.spec import Decoder, DecoderSpec
from ..ops.fusing import can_read_on_host, is_watched
from ..ops.graph_capture import Arena
from ..runtime.inspection import inspection_of
from ..runtime.model_runner import ModelRunner
from ..runtime.prefill import prefill
from ..runtime.step_sizes import MAX_GRAPH_TOKENS
from ..runtime.support import RUNNER_PATHS, FastPath
from .layer_masks import windows_left

# Each row takes at least a page in every layer, so many short rows would need far more memory than their tokens.
MAX_PAGES = 32


def may_run_as_a_graph(decoder: Decoder, inputs: Tensor) -> bool:
    """The first and quickest test. A compiler, or the caller's own capture, must see the operations themselves."""
    if torch.is_grad_enabled() or is_watched(inputs):
        return False
    is_replica = "_is_replica" in vars(decoder)  # `nn.DataParallel` makes a new one for each pass
    return Arena.serves(inputs.device) and can_read_on_host(inputs) and not is_replica


def run_on_own_pages(
    spec: DecoderSpec, decoder: Decoder, kwargs: dict[str, Any], batch: AttentionMetadata, inputs: Tensor, keep: int
) -> tuple[Tensor, Cache | None] | None:
    """The last hidden states and the cache that stock would return, or None if the pass cannot be a graph."""
    real = batch.real_queries().numpy()
    tokens = real.sum()
    if not 0 < tokens <= MAX_GRAPH_TOKENS or pages_for(real.sum(1)).sum() > MAX_PAGES:
        return None
    weight, inspection = decoder.embed_tokens.weight, inspection_of(decoder, spec)
    if inspection.decide(decoder, *RUNNER_PATHS)[FastPath.CUDA_GRAPHS] or inputs.device != weight.device:
        return None
    # A caller may repeat the pass with gradients and the same random state, and must then get the same masks.
    if inspection.has_dropout or (inputs.is_floating_point() and inputs.dtype != weight.dtype):
        return None
    if tokens > inspection.max_ragged_tokens(decoder):
        return None

    cache, returns_cache = FlashCache(decoder.config), _uses_cache(decoder, kwargs)
    pages = cache.block_manager
    pages.is_scratch = not returns_cache
    runner = ModelRunner(decoder, spec, pages, inspection)
    runner.may_share_prompts = False  # reading the ids would cost a sync, for the few tokens that it could save
    pages.final_columns = batch.query_length
    cache.layers[0].activate_past_recording()  # so that a window lets go of no token
    with pages.appending(real, windows_left(spec, decoder.config, kwargs)):
        hidden = prefill(runner, batch, inputs, keep)
    return hidden, _as_stock_cache(cache, decoder, batch) if returns_cache else None


def _uses_cache(decoder: Decoder, kwargs: dict[str, Any]) -> bool:
    use_cache = decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    return bool(use_cache) and not (decoder.gradient_checkpointing and decoder.training)


def _as_stock_cache(cache: FlashCache, decoder: Decoder, batch: AttentionMetadata) -> Cache:
    """The host makes these copies while the GPU runs the graph."""
    stock = DynamicCache(config=decoder.config)
    for layer, (keys, values, _) in enumerate(cache):
        if keys is not None and values is not None:
            update_cache(stock, keys, values, layer, {})
    record_history(stock, batch)
    return stock
