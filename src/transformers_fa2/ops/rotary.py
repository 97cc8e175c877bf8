"""Rotary position embedding."""

import torch
from torch import Tensor


def apply_rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first `rotary_dim` channels of each head, pairing their two halves, and pass the rest through.

    Args:
        states: `(batch, length, heads, head_dim)`.
        cos, sin: `(batch or 1, length, rotary_dim)`.
    """
    rotary_dim = cos.shape[-1]
    rotated = states[..., :rotary_dim]
    first, second = rotated.chunk(2, dim=-1)
    rotated = rotated * cos.unsqueeze(-2) + torch.cat((-second, first), dim=-1) * sin.unsqueeze(-2)
    return rotated if rotary_dim == states.shape[-1] else torch.cat((rotated, states[..., rotary_dim:]), dim=-1)
