"""flash-attn's two functions for moving between a padded batch and its real tokens."""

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


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Scatter `(total, ...)` tokens to their `indices` in a `(batch, seqlen, ...)` tensor of zeros."""
    check_shape("indices", indices, tuple(hidden_states.shape), [tuple(hidden_states.shape[:1])])
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy_(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))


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
