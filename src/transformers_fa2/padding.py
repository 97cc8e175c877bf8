"""From a mask, positions or offsets to one immutable description of a batch, and the moves between its two layouts.

The inputs cross to the host in one transfer. Everything is worked out there, and the results go back without a wait.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .ops.attention import Offsets, check_offsets
from .ops.host_copy import download, upload


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Gather the real tokens of a padded batch, as flash-attn's function of this name does.

    Args:
        hidden_states: `(batch, seqlen, ...)`.
        attention_mask: `(batch, seqlen)`, nonzero at real tokens.
        unused_mask: `(batch, seqlen)`, nonzero at slots that are gathered too but hold no token.

    Returns:
        The gathered tokens, `(total, ...)`; their indices in the flattened batch, `(total,)`; the rows' offsets,
        `(batch + 1,)` in int32; the longest row's length; and each row's count of real tokens, `(batch,)` in int32.
    """
    masks = {"attention_mask": attention_mask} | ({} if unused_mask is None else {"unused_mask": unused_mask})
    for name, mask in masks.items():
        _check_shape(name, mask, tuple(hidden_states.shape), [tuple(hidden_states.shape[:2])])
    host = download({name: mask != 0 for name, mask in masks.items()})
    real = host["attention_mask"]
    taken = real | host.get("unused_mask", real)
    device = hidden_states.device
    indices = upload(taken.flatten().nonzero()[:, 0], device)
    offsets = Offsets.from_lengths(taken.sum(1), device)
    used = upload(real.sum(1, dtype=torch.int32), device)
    return hidden_states.flatten(0, 1).index_select(0, indices), indices, offsets.cu_seqlens, offsets.max_seqlen, used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Scatter `(total, ...)` tokens to their `indices` in a `(batch, seqlen, ...)` tensor of zeros."""
    _check_shape("indices", indices, tuple(hidden_states.shape), [tuple(hidden_states.shape[:1])])
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy_(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))


@dataclass(frozen=True)
class Batch:
    """Which tokens of a `(rows, columns)` batch are real, and which documents they form.

    `past` columns before these are in a cache. A field is None where the batch is trivial in that respect. Every row
    has at least one document, which may be empty.
    """

    rows: int
    columns: int
    past: int = 0
    real: Tensor | None = None  # (rows, past + columns) bool, on the host; None without a mask
    positions: Tensor | None = None  # (rows, columns), on the host; None if they count up from `past`
    documents: Tensor | None = None  # (rows, columns) rising numbers, -1 at padding, on the host
    offsets: Offsets | None = None  # of the documents among the real tokens; None if each row is one whole document
    indices: Tensor | None = None  # of the real tokens in the flattened batch, on the device; None without padding

    @property
    def is_packed(self) -> bool:
        """Whether some row holds more than one document."""
        return self.offsets is not None and self.offsets.cu_seqlens.shape[0] > self.rows + 1

    def real_columns(self) -> Tensor:
        """`real`, also where it is trivial."""
        if self.real is None:
            return torch.ones(self.rows, self.past + self.columns, dtype=torch.bool, device="cpu")
        return self.real

    def column_positions(self) -> Tensor:
        """`positions`, also where they are trivial."""
        if self.positions is None:
            return torch.arange(self.past, self.past + self.columns, device="cpu").expand(self.rows, -1)
        return self.positions

    def unpad(self, tensor: Tensor) -> Tensor:
        """`(rows, columns, ...)` to `(1, real tokens, ...)`."""
        flat = tensor.flatten(0, 1)
        return (flat if self.indices is None else flat.index_select(0, self.indices.to(flat.device))).unsqueeze(0)

    def pad(self, tensor: Tensor) -> Tensor:
        """`(1, real tokens, ...)` to `(rows, columns, ...)`, with zeros at padding."""
        flat = tensor.squeeze(0)
        if self.indices is None:
            return flat.unflatten(0, (self.rows, self.columns))
        return pad_input(flat, self.indices.to(flat.device), self.rows, self.columns)

    def with_documents(self, splits: Tensor, indices: Tensor, device: torch.device) -> Self:
        """Number the documents, given each real token's flat index and whether it splits its row."""
        padded = len(indices) < self.rows * self.columns
        if not padded and not splits.any():
            return self
        numbers = indices // self.columns + splits.cumsum(0)
        documents = indices.new_full((self.rows * self.columns,), -1).index_copy_(0, indices, numbers)
        return replace(
            self,
            documents=documents.view(self.rows, self.columns),
            offsets=Offsets.from_lengths(numbers.bincount(minlength=self.rows + int(splits.sum())), device),
            indices=upload(indices, device) if padded else None,
        )


def describe_batch(
    shape: tuple[int, int],
    device: torch.device,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    *,
    past: int | Tensor = 0,
    slots: int = 0,
) -> Batch:
    """Describe a batch of `shape`, with at most one host sync.

    A nonzero in the mask marks a real token. Among a row's real tokens a new document starts where the position falls
    or is 0, where an integer mask changes its value, or at an offset of `cu_seq_lens_q`.

    Args:
        attention_mask: `(rows, past + columns)`, or as wide as the `slots` of a static cache.
        position_ids: `(rows or 1, columns)`.
        cu_seq_lens_q: Offsets among the real tokens if the last one is their count, else in the flattened batch.
        cu_seq_lens_k: Must equal `cu_seq_lens_q` where nothing is cached.
        past: The number of cached columns, which a static cache keeps on the device.
    """
    if attention_mask is None and position_ids is None and cu_seq_lens_q is None and not isinstance(past, Tensor):
        return Batch(*shape, past)
    return _describe(shape, device, attention_mask, position_ids, cu_seq_lens_q, cu_seq_lens_k, past, slots)


@torch.compiler.disable
def _describe(
    shape: tuple[int, int],
    device: torch.device,
    mask: Tensor | None,
    positions: Tensor | None,
    offsets: Tensor | None,
    key_offsets: Tensor | None,
    past: int | Tensor,
    slots: int,
) -> Batch:
    rows, columns = shape
    if mask is not None and mask.is_floating_point():
        mask = mask != 0
    given = {"mask": mask, "positions": positions, "offsets": offsets, "key_offsets": key_offsets, "past": past}
    host = download({name: value for name, value in given.items() if isinstance(value, Tensor)})
    past = int(host.get("past", past))
    if (mask := host.get("mask")) is not None:
        width = mask.shape[-1] if mask.ndim and past + columns <= mask.shape[-1] <= slots else past + columns
        _check_shape("attention_mask", mask, shape, [(rows, width)], past)
        mask = mask[:, : past + columns]
    if (positions := host.get("positions")) is not None:
        _check_shape("position_ids", positions, shape, [shape, (1, columns)])
        positions = positions.expand(shape)

    batch = Batch(rows, columns, past, None if mask is None else mask != 0, positions)
    indices = batch.real_columns()[:, past:].flatten().nonzero()[:, 0]
    starts = torch.zeros_like(indices, dtype=torch.bool)
    if positions is not None:
        real_positions = positions.flatten()[indices]
        starts[1:] |= (real_positions.diff() < 0) | (real_positions[1:] == 0)
    if mask is not None:
        starts[1:] |= mask[:, past:].flatten()[indices].diff() != 0
    if "offsets" in host:
        starts |= _starts_at_offsets(host["offsets"], None if past else host.get("key_offsets"), indices, shape)
    starts[:1] = False
    starts[1:] &= (indices // columns).diff() == 0
    batch = batch.with_documents(starts, indices, device)
    if past:
        _check_one_document_a_row(batch, mask)
    return batch


def _starts_at_offsets(offsets: Tensor, key_offsets: Tensor | None, indices: Tensor, shape: tuple[int, int]) -> Tensor:
    if offsets.ndim != 1 or not len(offsets):
        raise ValueError(
            f"cu_seq_lens_q has shape {tuple(offsets.shape)}, but a batch of shape {shape} needs a 1-D one."
        )
    check_offsets("cu_seq_lens_q", offsets, shape[0] * shape[1], shape)
    if key_offsets is not None and not torch.equal(offsets, key_offsets):
        raise ValueError(
            f"cu_seq_lens_k, of shape {tuple(key_offsets.shape)}, must equal cu_seq_lens_q, of shape "
            f"{tuple(offsets.shape)}, where nothing is cached."
        )
    places = torch.arange(len(indices), device="cpu") if offsets[-1] == len(indices) else indices
    segments = torch.bucketize(places, offsets.contiguous(), right=True)
    return segments.diff(prepend=segments[:1]) != 0


def _check_one_document_a_row(batch: Batch, mask: Tensor | None) -> None:
    if batch.is_packed:
        raise ValueError("A cache continues one document a row, but a new document starts among the new tokens.")
    if mask is not None:
        first_value = mask.gather(1, (mask != 0).byte().argmax(1, keepdim=True))
        if ((mask != 0) & (mask != first_value)).any():
            raise ValueError("A cache continues one document a row, but attention_mask numbers several in one row.")


def _check_shape(
    name: str, tensor: Tensor, shape: tuple[int, ...], allowed: list[tuple[int, ...]], past: int = 0
) -> None:
    if tuple(tensor.shape) not in allowed:
        cached = f" after {past} cached columns" if past else ""
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but an input of shape {shape}{cached} needs "
            f"{' or '.join(map(str, dict.fromkeys(allowed)))}."
        )
