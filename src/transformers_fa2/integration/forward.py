"""A family's forward pass: describe the batch once, gather the real tokens, run the layers, and scatter them back."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils import ModelOutput

from ..attention.from_hf_cache import describe_forward, record_history
from ..attention.metadata import AttentionMetadata, LayerMask, is_explicit
from ..attention.settings import has_dynamic_rope, rope_settings, wants_weights
from ..cache import FlashCache
from ..compat import CACHE, is_continuous_batching
from ..layers.spec import Decoder, DecoderSpec, Window
from ..ops.attention import MAX_TOKENS
from ..ops.host_copy import upload
from ..runtime.model_runner import ModelChanged, ModelRunner
from ..runtime.prefill import prefill
from ..runtime.support import FastPath, decide
from .ended_rows import add_skipped_pads
from .layer_masks import is_causal, masks_for_layers, window_left, windows_left, within_documents
from .swapping import ensure_swapped
from .uncached_pass import may_run_as_a_graph, run_on_own_pages
from .wrapping import Change, Method, wrap_flash

# The keyword under which a head passes its `HeadRequest` through the stock code.
HEAD_REQUEST = "fa2_head_request"


class HeadRequest:
    """What a head asks of the decoder. It is no dataclass, since wrappers that move a call's tensors rebuild those.

    Attributes:
        metadata: The batch's, if the head has built it and nothing can change the inputs on their way.
        keep: How many last positions the head reads, or 0 for all.
        finish: Edits the outputs for the head, given them and the metadata.
        is_multimodal: The `attention_mask` that reaches the decoder holds a multimodal model's masks for its images,
            or none if there is no image. The decoder moves them to `image_masks`.
        attention_mask: The mask that the caller gave to that model.
    """

    is_multimodal = False
    attention_mask: Tensor | None = None
    image_masks: dict[str, Tensor] | None = None

    def __init__(
        self, metadata: AttentionMetadata | None = None, keep: int = 0, finish: Callable[..., None] | None = None
    ) -> None:
        self.metadata, self.keep, self.finish = metadata, keep, finish


def family_changes(spec: DecoderSpec) -> Iterator[Change]:
    yield wrap_flash(spec.decoder, "forward", functools.partial(_forward, spec))


def describe_inputs(spec: DecoderSpec, config: Any, kwargs: dict[str, Any]) -> AttentionMetadata | None:
    """Check the keywords of a forward pass, and return their metadata, or None under masks that say it all."""
    inputs, mask = _model_inputs(kwargs), kwargs.get("attention_mask")
    name, dimensions = ("inputs_embeds", 3) if kwargs.get("input_ids") is None else ("input_ids", 2)
    if inputs.ndim != dimensions or inputs.shape[0] == 0 or inputs.shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(inputs.shape)}, but needs {dimensions} dimensions, none of them 0.")
    if inputs.shape[0] * inputs.shape[1] > MAX_TOKENS:
        raise ValueError(f"{name} has shape {tuple(inputs.shape)}, and the limit is {MAX_TOKENS:,} tokens a call.")
    if is_explicit(mask) or (isinstance(mask, dict) and spec.window is Window.BY_LAYER_TYPE):
        return None
    if isinstance(mask, LayerMask):  # a model around this one has made it
        kwargs = kwargs | {"attention_mask": mask.metadata.as_mask()}
    return describe_forward(inputs, kwargs, window_left(spec, config, kwargs))


def _model_inputs(kwargs: dict[str, Any]) -> Tensor:
    if (kwargs.get("input_ids") is None) == (kwargs.get("inputs_embeds") is None):
        raise ValueError("You must specify exactly one of input_ids or inputs_embeds")
    return kwargs["inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"]


def wants_router_logits(spec: DecoderSpec, config: Any, kwargs: dict[str, Any]) -> bool:
    wanted = kwargs.get("output_router_logits")
    return spec.experts is not None and (config.output_router_logits if wanted is None else wanted) is not False


def _wants_hidden_states(config: Any, kwargs: dict[str, Any]) -> bool:
    """The value may also list some layers."""
    wanted = kwargs.get("output_hidden_states", config.output_hidden_states)
    return wanted is not None and wanted is not False


def _forward(spec: DecoderSpec, decoder: Decoder, stock: Method, kwargs: dict[str, Any]) -> Any:
    mask, cache = kwargs.get("attention_mask"), kwargs.get(CACHE)
    request = kwargs.pop(HEAD_REQUEST, None) or HeadRequest()
    first_mask = next(iter(mask.values()), None) if isinstance(mask, dict) else mask
    if isinstance(first_mask, LayerMask) and first_mask.metadata.is_flat:  # this is a step of the `ModelRunner`
        return stock(**kwargs)
    if request.is_multimodal:
        request.image_masks, kwargs["attention_mask"] = mask or None, request.attention_mask
    elif isinstance(mask, dict):
        request.metadata = None
    if getattr(cache, "runner", None) is None:  # otherwise `generate` already swapped the classes for this call
        ensure_swapped(decoder, spec)
    if is_continuous_batching(kwargs) or spec.uncovered_option(decoder.config):
        return stock(**kwargs)
    if isinstance(mask, LayerMask) and mask.is_causal is not None:
        kwargs["is_causal"] = mask.is_causal
    return_dict = kwargs.pop("return_dict", None)
    if isinstance(cache, FlashCache):
        outputs, metadata = _forward_over_pages(spec, decoder, stock, kwargs, request)
    else:
        metadata = request.metadata or describe_inputs(spec, decoder.config, kwargs)
        outputs = None if cache is not None else _forward_without_cache(spec, decoder, kwargs, metadata, request)
        if outputs is None:
            outputs = _run_stock_layers(spec, decoder, stock, kwargs, metadata, request.image_masks)
    if request.finish is not None:
        request.finish(outputs, metadata)
    return outputs if (decoder.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()


def _needs_rows(config: Any, kwargs: dict[str, Any], request: HeadRequest) -> bool:
    return request.image_masks is not None or wants_weights(config, kwargs)


def _needs_stock_layers(spec: DecoderSpec, config: Any, kwargs: dict[str, Any], request: HeadRequest) -> bool:
    """Whether the pass wants more than the last hidden states, which are all that the `ModelRunner` gives."""
    wants_layer_outputs = _wants_hidden_states(config, kwargs) or wants_router_logits(spec, config, kwargs)
    return torch.is_grad_enabled() or _needs_rows(config, kwargs, request) or wants_layer_outputs


def _outputs(spec: DecoderSpec, hidden: Tensor, cache: Any) -> ModelOutput:
    output_class = BaseModelOutputWithPast if spec.experts is None else MoeModelOutputWithPast
    return output_class(last_hidden_state=hidden, **{CACHE: cache})


def _forward_without_cache(
    spec: DecoderSpec,
    decoder: Decoder,
    kwargs: dict[str, Any],
    metadata: AttentionMetadata | None,
    request: HeadRequest,
) -> ModelOutput | None:
    """Through the `ModelRunner` if the pass can be a graph, and else None."""
    config, inputs = decoder.config, _model_inputs(kwargs)
    if not may_run_as_a_graph(decoder, inputs) or metadata is None or metadata.is_traced or metadata.is_packed:
        return None
    if _needs_stock_layers(spec, config, kwargs, request) or not is_causal(config, kwargs):
        return None
    results = run_on_own_pages(spec, decoder, kwargs, metadata, inputs, request.keep)
    return None if results is None else _outputs(spec, *results)


@torch.compiler.disable
def _forward_over_pages(
    spec: DecoderSpec, decoder: Decoder, stock: Method, kwargs: dict[str, Any], request: HeadRequest
) -> tuple[ModelOutput, AttentionMetadata | None]:
    """Through the `ModelRunner` if only the last hidden states are wanted, and else through one stock pass."""
    cache, config, inputs, mask = kwargs[CACHE], decoder.config, _model_inputs(kwargs), kwargs.get("attention_mask")
    pages, runner = cache.block_manager, cache.runner or ModelRunner(decoder, spec, cache.block_manager)
    needs_stock = _needs_stock_layers(spec, config, kwargs, request)
    is_decode_step = runner.is_decode_step(inputs, mask) and not needs_stock
    if runner.watches_model:
        runner.watch_model(is_decode_step)
    uses_runner = not needs_stock and runner.obstacles[FastPath.CHUNKED_PREFILL] is None

    if uses_runner and is_decode_step:
        try:
            hidden = runner.decode(inputs, kwargs.get("position_ids"))
        except ModelChanged:
            return _forward_over_pages(spec, decoder, stock, kwargs, request)
        return _outputs(spec, hidden, cache), None

    runner.rows.reorder_now()
    if cache.skipped_pad is not None:
        forward = functools.partial(_forward_over_pages, spec, decoder, stock, request=HeadRequest(keep=1))
        add_skipped_pads(cache, mask, inputs.device, forward)
    if runner.has_skipped_rows and pages.rows.columns:  # an emptied cache is about to read the whole text again
        kwargs = kwargs | {"attention_mask": None}  # the cache knows which pads it lacks
    metadata = request.metadata or describe_inputs(spec, config, kwargs)
    if metadata is None or metadata.is_traced:
        with pages.appending(np.ones(inputs.shape[:2], dtype=bool), (-1,) * len(pages.pools)):
            return _run_stock_layers(spec, decoder, stock, kwargs, metadata, request.image_masks), metadata
    reads_pages = cache.holds_exactly(metadata.real_tokens()[:, : metadata.past_length])
    real = metadata.real_queries().numpy()
    with pages.appending(real, windows_left(spec, config, kwargs)):
        if uses_runner and reads_pages and is_causal(config, kwargs) and not metadata.is_packed:
            hidden = prefill(runner, metadata, inputs, request.keep)
            record_history(cache, metadata)
            return _outputs(spec, hidden, cache), metadata
        # Otherwise the layers go through the cache's `update`, which copies the keys out of the pages.
        if reads_pages and not _needs_rows(config, kwargs, request) and _is_on(FastPath.FLASH_CACHE, decoder, spec):
            metadata = replace(metadata, cache_step=pages.advance(real.sum(1)))
        runner.has_prefilled |= reads_pages and request.image_masks is not None  # the next tokens are text
        return _run_stock_layers(spec, decoder, stock, kwargs, metadata, request.image_masks), metadata


def _is_on(path: FastPath, decoder: Decoder, spec: DecoderSpec) -> bool:
    return decide(decoder, spec, path)[path] is None


def _run_stock_layers(
    spec: DecoderSpec,
    decoder: Decoder,
    stock: Method,
    kwargs: dict[str, Any],
    metadata: AttentionMetadata | None,
    image_masks: dict[str, Tensor] | None,
) -> ModelOutput:
    config, cache, kwargs = decoder.config, kwargs.get(CACHE), kwargs | {"return_dict": True}
    if wants_weights(config, kwargs):
        kwargs["output_attentions"] = True  # attention does not look at the config
    if metadata is not None and metadata.token_indices is not None:
        input_ids = kwargs.pop("input_ids", None)
        embeds = metadata.unpad(kwargs["inputs_embeds"] if input_ids is None else decoder.embed_tokens(input_ids))
        # Hidden states that are scattered back afterwards would be off the loss's graph, and get no gradient.
        needs_rows = wants_weights(config, kwargs) or (torch.is_grad_enabled() and _wants_hidden_states(config, kwargs))
        if needs_rows or image_masks or not _can_skip_padding(decoder, spec, metadata):
            embeds = metadata.pad(embeds)  # what a caller left at padding may not be finite
        else:
            metadata = replace(metadata, is_flat=True)
            positions = kwargs.get("position_ids")
            if positions is None:
                positions = torch.arange(metadata.query_length, device=embeds.device) + metadata.past_length
            kwargs["position_ids"] = metadata.unpad(positions.expand(metadata.batch_size, -1))
        kwargs["inputs_embeds"] = embeds
    if image_masks:
        kwargs["attention_mask"] = {name: within_documents(mask, metadata) for name, mask in image_masks.items()}
    # Under tracing, the mask over a cache is left to the stock model.
    elif metadata is not None and not (metadata.is_traced and cache is not None):
        kwargs["attention_mask"] = masks_for_layers(spec, config, kwargs, metadata, _model_inputs(kwargs).device)
        if metadata.is_traced:
            kwargs.pop("cu_seq_lens_q", None)

    outputs = stock(**kwargs)
    record_history(outputs.get(CACHE) if cache is None else cache, metadata)
    if metadata is not None and metadata.token_indices is not None:
        _restore_padding(outputs, metadata)
    return outputs


@torch.compiler.disable
def _can_skip_padding(decoder: Decoder, spec: DecoderSpec, metadata: AttentionMetadata) -> bool:
    config, real, positions = decoder.config, metadata.real_queries(), metadata.positions()
    if not real.any():  # every layer must still run, or the other ranks of a sharded model would wait for ever
        return False
    if metadata.cache_step is None and metadata.past_length:
        return False  # attention then works under a mask over the rows
    if has_dynamic_rope(config):  # the highest position counts even where it is padding
        longest = config.max_position_embeddings
        original = min(rope.get("original_max_position_embeddings", longest) for rope in rope_settings(config))
        if positions.max() > max(positions[real].max(), min(original, longest) - 2):
            return False
    return _is_on(FastPath.SKIP_PADDING, decoder, spec)


def _restore_padding(outputs: ModelOutput, metadata: AttentionMetadata) -> None:
    """Return to `(batch_size, query_length)`, with zeros at padding."""
    last = outputs["last_hidden_state"]

    def restore(states: Tensor) -> Tensor:
        if states is last or metadata.is_flat or not states.requires_grad or torch.compiler.is_compiling():
            return metadata.pad(states if metadata.is_flat else metadata.unpad(states))
        # In place, so that it stays on the loss's graph. No real token depends on what is overwritten.
        is_padding = upload(~metadata.real_queries()[..., None], states.device)
        states.data.masked_fill_(is_padding, 0)
        states.register_hook(lambda gradient: gradient.masked_fill(is_padding, 0))
        return states

    restored = outputs["last_hidden_state"] = restore(last)
    if "hidden_states" in outputs:
        outputs["hidden_states"] = tuple(
            restored if states is last else None if states is None else restore(states)
            for states in outputs["hidden_states"]
        )
    if metadata.is_flat and "router_logits" in outputs:  # stock has a row for each position of the flattened batch
        outputs["router_logits"] = tuple(
            None if logits is None else metadata.pad(logits[None]).flatten(0, 1) for logits in outputs["router_logits"]
        )
