"""Build the metadata from a mask, positions or offsets.

The inputs cross to the host in one transfer. Everything is worked out there, and the results go back without a wait.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..ops.attention import Offsets, check_offsets
from ..ops.fusing import can_read_on_host
from ..ops.host_copy import download, upload
from ..ops.padding import check_shape
from .metadata import AttentionMetadata


def describe_batch(
    shape: tuple[int, int],
    device: torch.device,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    *,
    past_length: int | Tensor = 0,
) -> AttentionMetadata:
    """Describe a batch of `shape`, with at most one host sync.

    A nonzero in the mask marks a real token. Among a row's real tokens a new document starts where the position falls
    or is 0, where an integer mask changes its value, or at an offset of `cu_seq_lens_q`.

    Args:
        attention_mask: `(batch_size, past_length + query_length)`. As in stock, it may be wider beside a cache.
        position_ids: `(batch_size or 1, query_length)`.
        cu_seq_lens_q: Offsets among the real tokens if the last one is their count, else in the flattened batch.
        cu_seq_lens_k: Must equal `cu_seq_lens_q` where nothing is cached.
        past_length: The number of cached positions, which a static cache keeps on the device.
    """
    given = {"mask": attention_mask, "positions": position_ids, "offsets": cu_seq_lens_q, "past": past_length}
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    if not tensors:
        return AttentionMetadata(*shape, past_length)  # type: ignore[arg-type]
    if attention_mask is not None and attention_mask.is_floating_point():
        tensors["mask"] = attention_mask != 0
    if can_read_on_host(next(iter(tensors.values()))):
        return _describe_on_host(shape, device, tensors, cu_seq_lens_k, past_length)
    mask = None if attention_mask is None else tensors["mask"][:, -shape[1] :]  # this describes the new tokens alone
    real = torch.ones(shape, dtype=torch.bool, device=device) if mask is None else mask != 0
    documents = number_documents(real, mask, position_ids, cu_seq_lens_q)
    return AttentionMetadata(*shape, 0, real, position_ids, documents, is_traced=True)


def describe_keys(shape: tuple[int, int], device: torch.device, attention_mask: Tensor | None) -> AttentionMetadata:
    """For cross attention, whose mask marks the real keys and says nothing of the queries."""
    metadata = describe_batch(shape, device, None if attention_mask is None else attention_mask != 0)
    return replace(metadata, document_ids=None, is_final=True)


def document_positions(position_ids: Tensor | None, shape: tuple[int, int]) -> Tensor | None:
    """`position_ids`, unless they can start no document, or are something else, such as the coordinates of patches."""
    fits = position_ids is not None and shape[1] > 1 and position_ids.shape in (shape, (1, shape[1]))
    return position_ids if fits else None


def number_documents(real: Tensor, mask: Tensor | None, positions: Tensor | None, offsets: Tensor | None) -> Tensor:
    """The `document_ids` of the metadata. Nothing here depends on a value being read, so it can be traced."""
    ranks = real.cumsum(1)

    def at_previous_token(values: Tensor) -> Tensor:
        by_rank = torch.cat((values[:, :1], values), dim=1).scatter(1, ranks * real, values)  # padding goes to slot 0
        return by_rank.gather(1, (ranks - 1).clamp(min=0))

    starts = torch.zeros_like(real)
    if positions is not None:
        positions = positions.expand_as(real)
        starts = (positions < at_previous_token(positions)) | (positions == 0)
    if mask is not None and mask.dtype != torch.bool:
        starts = starts | (mask != at_previous_token(mask))
    if offsets is not None:
        counted = real | (offsets[-1] != real.sum())
        segments = torch.bucketize(counted.flatten().cumsum(0) - 1, offsets.long().contiguous(), right=True)
        starts = starts | (segments.view_as(real) != at_previous_token(segments.view_as(real)))
    starts = (starts & real & (ranks > 1)) | (torch.arange(real.shape[1], device=real.device) == 0)
    return (starts.flatten().cumsum(0) - 1).view_as(real).masked_fill(~real, -1)


@torch.compiler.disable
def _describe_on_host(
    shape: tuple[int, int],
    device: torch.device,
    tensors: dict[str, Tensor],
    key_offsets: Tensor | None,
    past: int | Tensor,
) -> AttentionMetadata:
    (batch_size, length), is_static = shape, isinstance(past, Tensor)
    host = download(tensors | ({} if key_offsets is None else {"key_offsets": key_offsets}))
    past, mask, positions, offsets = int(host.get("past", past)), *map(host.get, ("mask", "positions", "offsets"))
    if mask is not None:
        mask = mask[:, : past + length] if mask.ndim == 2 and (past or is_static) else mask
        check_shape("attention_mask", mask, shape, [(batch_size, past + length)], past)
    if positions is not None:
        check_shape("position_ids", positions, shape, [shape, (1, length)])
        positions = positions.expand(shape)
    if offsets is not None:
        _check_offsets(offsets, None if past else host.get("key_offsets"), shape)

    metadata = AttentionMetadata(*shape, past, None if mask is None or mask.all() else mask != 0, positions)
    real, is_numbered = metadata.real_queries(), mask is not None and _has_several_numbers(mask)
    may_restart = positions is not None and not (positions[:, 1:] > positions[:, :-1].clamp(min=0)).all()
    if is_numbered or may_restart or offsets is not None:
        documents = number_documents(real, mask if is_numbered and not past else None, positions, offsets)
        trailing_empty_rows = int((real.any(1).flip(0).cumsum(0) == 0).sum())
        lengths = documents[real].bincount(minlength=int(documents.max()) + 1 + trailing_empty_rows)
    else:
        documents, lengths = torch.arange(batch_size, device="cpu")[:, None].where(real, -1), real.sum(1)
    if past and (len(lengths) > batch_size or is_numbered):
        raise ValueError(
            "A cache continues one document in each row, but a new document starts among the new tokens, or "
            "attention_mask numbers several in one row."
        )
    is_padded = not real.all()
    if not is_padded and len(lengths) == batch_size:
        return metadata
    indices = upload(real.flatten().nonzero()[:, 0], device) if is_padded else None
    cu_seqlens = Offsets.from_lengths(lengths, device)
    return replace(
        metadata, document_ids=documents, cu_seqlens_q=cu_seqlens, token_indices=indices, is_numbered=is_numbered
    )


def _has_several_numbers(mask: Tensor) -> bool:
    lowest, highest = map(int, mask.aminmax())
    return not 0 <= lowest <= highest <= 1 and bool(((mask != 0) & (mask != mask.amax(1, keepdim=True))).any())


def _check_offsets(offsets: Tensor, key_offsets: Tensor | None, shape: tuple[int, int]) -> None:
    if offsets.ndim != 1 or not len(offsets):
        raise ValueError(f"cu_seq_lens_q has shape {tuple(offsets.shape)}, but a batch of {shape} needs a 1-D one.")
    check_offsets("cu_seq_lens_q", offsets, shape[0] * shape[1], shape)
    if key_offsets is not None and not torch.equal(offsets, key_offsets):
        raise ValueError(
            f"cu_seq_lens_k, of shape {tuple(key_offsets.shape)}, must equal cu_seq_lens_q, of shape "
            f"{tuple(offsets.shape)}, where nothing is cached."
        )
