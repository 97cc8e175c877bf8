"""What each layer of a family sees in a forward pass: its window, and the mask that carries the metadata to it."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.from_hf_cache import for_another_layer
from ..attention.function import layer_mask
from ..attention.metadata import AttentionMetadata, window_sides
from ..cache import Windows
from ..layers.spec import DecoderSpec
from ..ops.attention import Options


def is_causal(config: Any, kwargs: dict[str, Any]) -> bool:
    return getattr(config, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]


def window_left(spec: DecoderSpec, config: Any, kwargs: dict[str, Any], layer: int = 0) -> int:
    """How many earlier tokens a query of this layer sees, or -1 for all."""
    return window_sides(spec.sliding_window(config, layer), is_causal(config, kwargs))[0]


def windows_left(spec: DecoderSpec, config: Any, kwargs: dict[str, Any]) -> Windows:
    """`window_left` for every layer."""
    by_type = spec.by_layer_type(config, functools.partial(window_left, spec, config, kwargs))
    if isinstance(by_type, int):
        return (by_type,) * config.num_hidden_layers
    return tuple(by_type[name] for name in config.layer_types[: config.num_hidden_layers])


def masks_for_layers(
    spec: DecoderSpec, config: Any, kwargs: dict[str, Any], metadata: AttentionMetadata, device: torch.device
) -> Tensor | dict[str, Tensor | None] | None:
    """The stock decoder's `attention_mask`. `metadata` is that of the first layer."""

    def mask_for(layer: int) -> Tensor | None:
        own = metadata
        if layer > 0:
            own = for_another_layer(metadata, kwargs, window_left(spec, config, kwargs, layer), layer)
        return layer_mask(own, spec.sliding_window(config, layer), is_causal(config, kwargs), device)

    return spec.by_layer_type(config, mask_for)


def within_documents(mask: Tensor, metadata: AttentionMetadata | None) -> Tensor:
    """Keep packed documents apart under a boolean 4-D mask, which stock has built without a look at `cu_seq_lens_q`."""
    if metadata is None:
        return mask
    may_be_packed = metadata.is_packed or (metadata.is_traced and mask.shape[-1] == metadata.query_length)
    if not may_be_packed:
        return mask
    same_document = metadata.visible_keys(Options(1.0), mask.device)
    return mask & F.pad(same_document, (0, mask.shape[-1] - same_document.shape[-1]))
