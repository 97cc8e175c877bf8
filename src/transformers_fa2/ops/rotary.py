"""Rotary position embedding."""

import torch
from torch import Tensor


def apply_rotary(all_states: tuple[Tensor, ...], cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Rotate the first `rotary_dim` channels of each head, pairing their two halves, and pass the rest through.

    Args:
        all_states: Each `(batch, length, heads, head_dim)`.
        cos, sin: `(batch or 1, length, rotary_dim)`.
    """
    rotary_dim = cos.shape[-1]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    results = []
    for states in all_states:
        is_partial = rotary_dim < states.shape[-1]
        rotated = states[..., :rotary_dim] if is_partial else states
        first, second = rotated.chunk(2, dim=-1)
        rotated = torch.addcmul(rotated * cos, torch.cat((-second, first), dim=-1), sin)
        results.append(torch.cat((rotated, states[..., rotary_dim:]), dim=-1) if is_partial else rotated)
    return results
