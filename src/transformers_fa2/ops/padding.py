"""The functions of `flash_attn.bert_padding`, which move between a padded batch and its real tokens."""

import torch
from torch import Tensor

from .attention import Offsets
from .host_copy import download, upload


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
        check_shape(name, mask, tuple(hidden_states.shape), [tuple(hidden_states.shape[:2])])
    host = download({name: mask != 0 for name, mask in masks.items()})
    real = host["attention_mask"]
    taken = real | host.get("unused_mask", real)
    device = hidden_states.device
    indices = upload(taken.flatten().nonzero()[:, 0], device)
    offsets = Offsets.from_lengths(taken.sum(1), device)
    used = upload(real.sum(1, dtype=torch.int32), device)
    return hidden_states.flatten(0, 1).index_select(0, indices), indices, offsets.cu_seqlens, offsets.max_seqlen, used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Gather the real tokens of a right-padded batch whose rows each hold several documents.

    Args:
        hidden_states: `(batch, seqlen, ...)`.
        attention_mask_in_length: `(batch, seqlen)`. Each row lists the lengths of its documents, and is otherwise 0.
            So `[3, 1, 0, 0, 0]` is a document of three tokens, a document of one, and one token of padding.

    Returns:
        The gathered tokens, `(total, ...)`; their indices in the flattened batch, `(total,)`; the documents' offsets,
        `(documents + 1,)` in int32; and the longest document's length.
    """
    name, shape = "attention_mask_in_length", tuple(hidden_states.shape)
    check_shape(name, attention_mask_in_length, shape, [shape[:2]])
    lengths = download({name: attention_mask_in_length.long()})[name]
    if (lengths < 0).any():
        raise ValueError(f"{name} holds the lengths of documents, but one of them is {int(lengths.min())}.")
    row_lengths = lengths.sum(1, keepdim=True)
    if (row_lengths > shape[1]).any():
        row = int(row_lengths.argmax())
        raise ValueError(f"Row {row} of {name} adds up to {int(row_lengths[row])} tokens, but a row has {shape[1]}.")
    is_real = torch.arange(shape[1], device="cpu") < row_lengths
    indices = upload(is_real.flatten().nonzero()[:, 0], hidden_states.device)
    offsets = Offsets.from_lengths(lengths[lengths > 0], hidden_states.device)
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets.cu_seqlens, offsets.max_seqlen


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Scatter `(total, ...)` tokens to their `indices` in a `(batch, seqlen, ...)` tensor of zeros."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`, which has shape `(count,)`."""
    if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
        found = f"{indices.dtype} of shape {tuple(indices.shape)}"
        raise ValueError(f"indices must be int32 or int64 of shape (count,), not {found}.")
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and all of `input` for a residual connection. Both carry gradients."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Scatter the rows of `values` to their `indices` in a tensor of zeros that has `first_axis_dim` rows."""
    check_shape("indices", indices, tuple(values.shape), [tuple(values.shape[:1])])
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def check_shape(
    name: str, tensor: Tensor, shape: tuple[int, ...], allowed: list[tuple[int, ...]], past: int = 0
) -> None:
    """Raise unless `tensor` has an `allowed` shape. `shape` is the input's, and `past` counts its cached positions."""
    if tuple(tensor.shape) not in allowed:
        cached = f" after {past} cached positions" if past else ""
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but an input of shape {shape}{cached} needs "
            f"{' or '.join(map(str, dict.fromkeys(allowed)))}."
        )
