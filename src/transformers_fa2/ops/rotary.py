"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from .fusing import can_fuse


def apply_rotary(all_states: tuple[Tensor, ...], cos: Tensor, sin: Tensor, backend: str = "torch") -> list[Tensor]:
    """Rotate the first `rotary_dim` channels of each head, pairing their two halves, and pass the rest through.

    Args:
        all_states: Each `(batch, length, heads, head_dim)`.
        cos, sin: `(batch or 1, length, rotary_dim)`.
    """
    if all(can_fuse(backend, states, cos, sin) and _fits_kernel(states, cos, sin) for states in all_states):
        return [_Rotate.apply(states, cos, sin, False) for states in all_states]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return [_rotated(states, cos, sin) for states in all_states]


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotary_dim = cos.shape[-1]
    is_partial = rotary_dim < states.shape[-1]
    rotated = states[..., :rotary_dim] if is_partial else states
    first, second = rotated.chunk(2, dim=-1)
    rotated = torch.addcmul(rotated * cos, torch.cat((-second, first), dim=-1), sin)
    return torch.cat((rotated, states[..., rotary_dim:]), dim=-1) if is_partial else rotated


def _fits_kernel(states: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Tables that are trained, or that a user has shaped otherwise, are left to torch."""
    batch, length, _, head_dim = states.shape
    if cos.requires_grad or sin.requires_grad or cos.shape != sin.shape:
        return False
    return cos.shape[:-1] in ((1, length), (batch, length)) and cos.shape[-1] in range(2, head_dim + 1, 2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
        from ..kernels.rotary import rotate

        ctx.save_for_backward(cos, sin)
        ctx.transposed = transposed
        return rotate(states, cos, sin, transposed)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad_out, *ctx.saved_tensors, not ctx.transposed), None, None, None
