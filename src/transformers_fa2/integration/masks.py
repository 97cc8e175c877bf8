"""Make a stock model build the `AttentionMetadata` where it would build its mask, which is once for a forward pass."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from ..attention.from_hf_cache import with_cache_sizes
from ..attention.from_inputs import describe_batch, describe_keys, document_positions
from ..attention.function import layer_mask
from ..attention.metadata import LayerMask
from ..attention.settings import is_flash
from ..compat import CACHE
from ..ops.attention import Options
from ..ops.fusing import can_read_on_host
from .wrapping import Change, Method, wrap_function

# The layers of these architectures say otherwise of their causality than their masks do, and eager follows the mask.
_MISSTATE_CAUSALITY = tuple(
    f"transformers.models.{name}."
    for name in (
        "aimv2",
        "gemma",
        "gemma2",
        "gemma3",
        "moonshine",
        "moonshine_streaming",
        "pegasus_x",
        "phi4_multimodal",
        "videoprism",
    )
)


class _Given(NamedTuple):
    """What a model has asked for its mask with, and stock does not pass on to the mask function."""

    mask: Any  # with its integers
    position_ids: Tensor | None = None
    is_cross: bool = False
    is_compiled_step: bool = False  # a decode step over a static cache, whose shapes must not change


def changes() -> Iterator[Change]:
    needs = "config", "inputs_embeds", "attention_mask", "position_ids", CACHE
    yield wrap_function(masking_utils, "_preprocess_mask_arguments", _preprocess, needs)
    if refuse := getattr(masking_utils, "_raise_if_flash_attention_drops_overlays", None):

        @functools.wraps(refuse)
        def refuse_for_others(config: Any, *overlays: Any) -> None:
            if not is_flash(config):
                refuse(config, *overlays)

        yield Change(masking_utils, refuse.__name__, refuse_for_others)


def _preprocess(stock: Method, kwargs: dict[str, Any]) -> Any:
    """Attach `_Given` to the boolean mask that stock hands to the mask function."""
    if not is_flash(kwargs["config"]):
        return stock(**kwargs)
    given, positions, cache = kwargs["attention_mask"], kwargs["position_ids"], kwargs[CACHE]
    if isinstance(given, LayerMask):  # it is ready, as a 4-D mask would be
        return True, given, None, None, None, None, None
    is_ready, mask, packing, q_length, kv_length, q_offset, kv_offset = stock(**kwargs | {"position_ids": None})
    if not is_ready and (mask is not None or positions is not None or cache is not None):
        embeds = kwargs["inputs_embeds"]
        shape = embeds.shape[0], kv_offset + kv_length
        mask = embeds.new_ones((), dtype=torch.bool).expand(shape) if mask is None else mask[:]
        is_compiled_step = q_length == 1 and getattr(cache, "is_compileable", False)
        mask.given = _Given(given, positions, kwargs.get("encoder_hidden_states") is not None, is_compiled_step)
    return is_ready, mask, packing, q_length, kv_length, q_offset, kv_offset


def flash_attention_mask(**request: Any) -> Tensor | None:
    """The mask function of `flash_attention_2`. What flash attention cannot express gets the 4-D mask of `sdpa`.

    The keywords are those of transformers' `sdpa_mask`.
    """
    given = getattr(request["attention_mask"], "given", None) or _Given(request["attention_mask"])
    mask, batch_size, device, window = given.mask, request["batch_size"], request["device"], request.get("local_size")
    q_length, kv_length, past = request["q_length"], request["kv_length"], request["q_offset"]
    shape, has_past = (batch_size, q_length), isinstance(past, Tensor) or past > 0
    is_square, is_causal = q_length == kv_length and not has_past, "allow_is_bidirectional_skip" not in request
    positions = document_positions(given.position_ids, shape)

    # An overlay, such as Gemma 3's for image tokens, wraps the plain function in `and_masks` or `or_masks`.
    plain_names = ("causal_mask_function", "bidirectional_mask_function") if window is None else ("and_mask",)
    if request.get("use_vmap") or request["mask_function"].__name__ not in plain_names:
        if not is_square or given.is_cross:
            return _sdpa_mask(request)
        return _sdpa_mask(request) & describe_batch(shape, device, mask, positions).visible_keys(Options(1.0), device)
    if given.is_cross or not (is_causal or has_past or is_square):
        if window is not None or (mask is not None and mask.shape != (batch_size, kv_length)):
            return _sdpa_mask(request)
        return None if mask is None else layer_mask(describe_keys(mask.shape, device, mask), None, False, device)

    overrides_layers = type(request["config"]).__module__.startswith(_MISSTATE_CAUSALITY)
    if request["attention_mask"] is None and window is None and not overrides_layers:
        return None
    if not is_square and (given.is_compiled_step or not can_read_on_host(request["attention_mask"])):
        return _sdpa_mask(request)
    past = int(past) if isinstance(past, Tensor) else past
    if mask is not None and (mask.ndim != 2 or len(mask) != batch_size or mask.shape[1] < past + q_length):
        return _sdpa_mask(request)
    if mask is not None:
        mask = mask[:, : past + q_length] != 0 if past else mask[:, :q_length]
    metadata = describe_batch(shape, device, mask, None if past else positions, past_length=past)
    result = layer_mask(with_cache_sizes(metadata, kv_length, request["kv_offset"]), window, is_causal, device)
    if overrides_layers and isinstance(result, LayerMask):
        result.is_causal = is_causal
    return result


def _sdpa_mask(request: dict[str, Any]) -> Tensor:
    return masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
