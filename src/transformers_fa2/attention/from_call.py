"""Find the metadata for one layer's call. A layer that is given no `LayerMask` works it out from its own arguments."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ops.attention import AttentionArgs, Offsets
from .from_inputs import describe_batch, describe_keys, document_positions
from .metadata import AttentionMetadata, LayerMask


def packed_by_the_call(args: AttentionArgs, mask: Tensor | None, kwargs: dict[str, Any]) -> AttentionArgs | None:
    """Vision towers, collators and continuous batching bring all the offsets, so nothing need be read on the host."""
    if any(kwargs.get(name) is None for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")):
        return None
    if mask is not None and (not isinstance(mask, LayerMask) or mask.metadata.is_final or mask.metadata.needs_mask):
        return None
    queries, keys = (
        Offsets(
            kwargs[f"cu_seq_lens_{side}"].to(args.q.device, torch.int32).contiguous(), int(kwargs[f"max_length_{side}"])
        )
        for side in "qk"
    )
    q, k, v = (states.flatten(0, 1)[None] for states in args[:3])
    return args._replace(q=q, k=k, v=v, queries=queries, keys=keys)


def describe_call(args: AttentionArgs, mask: Tensor | None, kwargs: dict[str, Any]) -> AttentionMetadata:
    if isinstance(mask, LayerMask) and mask.metadata.is_final:
        return mask.metadata
    (batch_size, queries), keys, device = args.q.shape[:2], args.k.shape[1], args.q.device
    shape = batch_size, queries
    positions, offsets = document_positions(kwargs.get("position_ids"), shape), kwargs.get("cu_seq_lens_q")

    if isinstance(mask, LayerMask):
        known = mask.metadata
        has_news = offsets is not None or (positions is not None and known.position_ids is None)
        if has_news and not known.past_length and (known.batch_size, known.query_length) == shape:
            described = describe_batch(shape, device, known.as_mask(), positions, offsets)
            mask.metadata, mask.shared = replace(described, num_unwritten=known.num_unwritten, is_final=True), {}
        return mask.metadata
    if queries == keys:
        return describe_batch(shape, device, mask, positions, offsets, kwargs.get("cu_seq_lens_k"))
    if queries > keys or max(args.options.left, args.options.right) < 0:
        return describe_keys((batch_size, keys), device, mask)
    # The queries are the last of the keys. A narrower mask covers the written part of a static cache.
    written = keys if mask is None else min(max(mask.shape[-1], queries), keys)
    metadata = describe_batch(
        shape, device, None if mask is None else mask[:, -written:], past_length=written - queries
    )
    return replace(metadata, num_unwritten=keys - written)


def with_written_keys(metadata: AttentionMetadata, args: AttentionArgs) -> AttentionArgs:
    """Cut the keys and values that a stock cache has returned down to those that the metadata describes."""
    end = args.k.shape[1] - metadata.num_unwritten
    if end == metadata.query_length < metadata.key_length:
        raise ValueError(
            f"The batch continues {metadata.past_length} cached positions, but the layer got no cache. Gradient "
            "checkpointing drops it: turn that off to train on a cache or a prefix."
        )
    # A dense batch takes whatever keys there are, since a hook may have dropped some. A sliding layer that records its
    # past, for assisted decoding, returns older keys as well.
    start = 0 if metadata.is_dense else end - metadata.key_length
    if start < 0 or not (metadata.is_dense or args.k.shape[0] == metadata.batch_size):
        expected = metadata.batch_size, metadata.key_length
        raise ValueError(f"The attention_mask covers {expected} keys, but the layer has {(args.k.shape[0], end)}.")
    if (start, end) == (0, args.k.shape[1]):
        return args
    return args._replace(k=args.k[:, start:end], v=args.v[:, start:end])
