"""Build the metadata of a family's forward pass, and check that the pass can continue its cache."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..cache import FlashCache
from ..compat import CACHE
from .from_inputs import describe_batch
from .metadata import AttentionMetadata

HISTORY_ATTRIBUTE = "_fa2_history"


@dataclass(frozen=True)
class CacheHistory:
    """Records whether a cached row was packed or padded, since only a single document can be continued.

    A forward pass leaves it on the cache, which may be cropped or reordered before the next pass reads it.
    """

    length: int
    packed_from: int | None = None  # the first position at which some row starts a second document
    last_padding: int = -1  # the last position at which some row is padded
    token_counts: Tensor | None = None  # each row's real tokens; None if there was neither mask nor position_ids
    last_position_ids: Tensor | None = None  # of each row's last real token, and -1 where that is not known


def describe_forward(inputs: Tensor, kwargs: dict[str, Any], window_left: int, layer: int = 0) -> AttentionMetadata:
    """For `inputs` of `(batch_size, query_length, ...)`, and the keywords of a stock forward pass."""
    shape, mask, cache = (inputs.shape[0], inputs.shape[1]), kwargs.get("attention_mask"), kwargs.get(CACHE)
    if mask is not None and not isinstance(mask, Tensor):
        raise ValueError(f"attention_mask must be a 2-D or 4-D tensor, not {type(mask).__name__}.")
    past = 0 if cache is None else cache.get_query_offset(layer)
    offsets = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    metadata = describe_batch(shape, inputs.device, mask, kwargs.get("position_ids"), *offsets, past_length=past)
    metadata = replace(metadata, is_final=True)
    if cache is None or metadata.is_traced:
        return metadata
    metadata = with_cache_sizes(metadata, *cache.get_mask_sizes(shape[1], layer))
    if metadata.past_length and isinstance(cache, FlashCache) and mask is None:
        metadata = replace(metadata, token_mask=cache.token_mask(*shape))
    if metadata.past_length and layer == 0:
        _check_continuation(getattr(cache, HISTORY_ATTRIBUTE, None), metadata, window_left, mask is not None)
    return metadata


def for_another_layer(
    metadata: AttentionMetadata, kwargs: dict[str, Any], window_left: int, layer: int
) -> AttentionMetadata:
    """The first layer's metadata, for a layer of another type, of which a stock cache may hold other positions."""
    cache, has_mask = kwargs.get(CACHE), kwargs.get("attention_mask") is not None
    if cache is None or isinstance(cache, FlashCache):
        return metadata
    metadata = with_cache_sizes(metadata, *cache.get_mask_sizes(metadata.query_length, layer))
    if metadata.past_length:
        _check_continuation(getattr(cache, HISTORY_ATTRIBUTE, None), metadata, window_left, has_mask)
    return metadata


def with_cache_sizes(metadata: AttentionMetadata, kv_length: int, kv_offset: int) -> AttentionMetadata:
    """The two sizes are those that a cache's `get_mask_sizes` returns."""
    needed = metadata.past_length + metadata.query_length - kv_offset
    if needed > kv_length:
        raise ValueError(f"The cache has room for {kv_length} positions, but {needed} are needed.")
    return replace(metadata, num_evicted=kv_offset, num_unwritten=kv_length - needed)


def record_history(cache: Cache | None, metadata: AttentionMetadata | None) -> None:
    """`metadata` is None after a pass under a 4-D mask, of which nothing is known."""
    if cache is None:
        return
    if metadata is None or metadata.is_traced:
        history = None
    elif metadata.token_mask is None and metadata.position_ids is None and metadata.document_ids is None:
        history = CacheHistory(metadata.past_length + metadata.query_length)
    else:
        history = _irregular_history(metadata)
    setattr(cache, HISTORY_ATTRIBUTE, history)


@torch.compiler.disable
def _irregular_history(metadata: AttentionMetadata) -> CacheHistory:
    real, new, documents = metadata.real_tokens(), metadata.real_queries(), metadata.document_ids
    padded = (~real).any(0).nonzero()
    last_ids = metadata.positions().gather(1, last_real_token(new))[:, 0].where(new.any(1), -1)
    packed_from = None
    if metadata.is_packed and documents is not None:
        first_documents = documents.gather(1, real.byte().argmax(1, keepdim=True))
        packed_from = int((documents > first_documents).any(0).nonzero()[0])
    return CacheHistory(real.shape[1], packed_from, int(padded[-1]) if len(padded) else -1, real.sum(1), last_ids)


def last_real_token(real: Tensor) -> Tensor:
    """Its place in each row, as `(batch_size, 1)`. It is 0 for a row that is all padding."""
    return (real * torch.arange(real.shape[1], device=real.device)).argmax(1, keepdim=True)


@torch.compiler.disable
def _check_continuation(history: CacheHistory | None, metadata: AttentionMetadata, left: int, has_mask: bool) -> None:
    past, evicted = metadata.past_length, metadata.num_evicted
    if history is not None and history.packed_from is not None and history.packed_from < past:
        raise ValueError(
            "A cache continues one document in each row, but this one holds a packed row, or prompts that `generate` "
            "had to pad on the left. Start again from an empty cache."
        )
    if history is not None and history.token_counts is not None and len(history.token_counts) != metadata.batch_size:
        history = None  # rows were dropped or repeated, and nothing tells which
    if history is not None and not has_mask and metadata.token_mask is None and evicted <= history.last_padding < past:
        raise ValueError("This cache holds padding, so it needs an attention_mask over the cached and the new tokens.")

    dropped, held, new = metadata.real_tokens().split([evicted, past - evicted, metadata.query_length], dim=1)
    lacking = (dropped.any(1) & new.any(1) & ((held.sum(1) < left) | (left < 0))).nonzero()
    if len(lacking):
        raise ValueError(
            f"The cache has evicted tokens that row {int(lacking[0])} still attends to: transformers' sliding-window "
            "cache counts padding as part of the window. Pad on the left only, or pass `DynamicCache()`."
        )

    counts = dropped.sum(1) + held.sum(1)
    lowest = torch.zeros_like(counts)
    if history is not None and history.length == past:
        if history.token_counts is None or history.last_position_ids is None:
            lowest = lowest.clamp(min=past - 1)
        elif torch.equal(history.token_counts, counts):
            lowest = lowest.maximum(history.last_position_ids)
    first_ids = metadata.positions().gather(1, new.byte().argmax(1, keepdim=True))[:, 0]
    restarts = (new.any(1) & (counts > 0) & ((first_ids < lowest) | (first_ids == 0))).nonzero()
    if len(restarts):
        row = int(restarts[0])
        raise ValueError(
            f"A cache continues one document in each row, but row {row} restarts at position {first_ids[row].item()} "
            f"after {int(counts[row])} cached tokens. Pass position_ids that go on from the cached ones."
        )
