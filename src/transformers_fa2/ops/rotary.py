"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from .availability import Backend, check_backend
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


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Rotate each token by the table row of its position, as flash-attn's function of this name does.

    The arithmetic is in fp32, and no value is copied from the device to the host.

    Args:
        x: `(batch, seqlen, heads, head_dim)`, or `(total, heads, head_dim)` with `cu_seqlens`.
        cos, sin: `(positions, rotary_dim / 2)`. Channels from `rotary_dim` on pass through. The tables get no gradient.
        interleaved: Pair each even channel with the next one, as GPT-J does, and not the two halves, as Llama does.
        inplace: Also write the result into `x`. Autograd does not see that write, so train on the returned tensor.
        seqlen_offsets: The position of each sequence's first token, as one integer or as a `(batch,)` tensor. The
            values of a tensor are not checked, and a token whose position is outside the tables passes through.
        cu_seqlens: `(batch + 1,)` offsets of sequences laid end to end. Tokens past the last offset pass through.
        max_seqlen: The longest of those sequences. If it is given, the tables are checked against it.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        A tensor with the shape and type of `x`.
    """
    check_backend(backend)
    _check_tables(x, cos, sin, cu_seqlens)
    _check_positions(x, len(cos), seqlen_offsets, cu_seqlens, max_seqlen)
    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        rows = slice(seqlen_offsets, seqlen_offsets + x.shape[1])
        cos, sin = cos[None, rows], sin[None, rows]
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        clamped = positions.clamp(0, len(cos) - 1)
        is_inside = (positions == clamped).unsqueeze(-1)
        cos, sin = cos[clamped].where(is_inside, 1.0), sin[clamped].where(is_inside, 0.0)

    wide_type = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (torch.cat((table, table), dim=-1).to(wide_type) for table in (cos, sin))
    states = x if cu_seqlens is None else x.unsqueeze(0)
    if not can_fuse(backend, states, cos, sin):
        states = states.to(wide_type)  # The kernel widens its input itself.
    rotary_dim = cos.shape[-1]
    if interleaved:
        states = _transpose_channels(states, rotary_dim // 2, 2)
    out = apply_rotary((states,), cos, sin, backend)[0].to(x.dtype)
    if interleaved:
        out = _transpose_channels(out, 2, rotary_dim // 2)
    out = out if cu_seqlens is None else out.squeeze(0)

    if not inplace:
        return out
    if not out.requires_grad:
        return x.copy_(out)
    # flash-attn's callers pass leaves and the views that `unbind` returns, and autograd forbids writing to those.
    x.data.copy_(out.detach())
    return out


def _transpose_channels(states: Tensor, rows: int, columns: int) -> Tensor:
    """Transpose the first channels as a `rows` by `columns` matrix, which turns adjacent pairs into halves, or back."""
    count = rows * columns
    moved = states[..., :count].unflatten(-1, (rows, columns)).mT.flatten(-2)
    return torch.cat((moved, states[..., count:]), dim=-1) if count < states.shape[-1] else moved


def _positions(x: Tensor, seqlen_offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's position, as `(batch, seqlen)` or `(1, total)`. It is -1 for a token that is in no sequence."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        assert isinstance(seqlen_offsets, Tensor)
        return seqlen_offsets.to(x.device)[:, None] + tokens
    cu_seqlens = cu_seqlens.to(x.device, torch.int64)
    offsets = seqlen_offsets.to(x.device) if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    # The last offset is left out of the search, so that the tokens past it still index a sequence.
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    positions = tokens + (offsets - cu_seqlens[:-1])[sequences]
    return positions.where(tokens < cu_seqlens[-1], -1).unsqueeze(0)


def _check_tables(x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None) -> None:
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            "x must have shape (batch, seqlen, heads, head_dim), or (total, heads, head_dim) with cu_seqlens, but it "
            f"has shape {tuple(x.shape)} and cu_seqlens is {'not ' if cu_seqlens is None else ''}given."
        )
    if cos.ndim != 2 or cos.shape != sin.shape or 0 in cos.shape:
        raise ValueError(
            "The rotary tables cos and sin must both have shape (positions, rotary_dim / 2) and not be empty, but "
            f"their shapes are {tuple(cos.shape)} and {tuple(sin.shape)}."
        )
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"The rotary tables have {cos.shape[1]} columns, so they rotate {2 * cos.shape[1]} channels, but a head "
            f"has only {x.shape[-1]}."
        )
    if not x.device == cos.device == sin.device:
        raise ValueError(f"The rotary tables must be on {x.device}, but they are on {cos.device} and {sin.device}.")


def _check_positions(
    x: Tensor, table_rows: int, seqlen_offsets: int | Tensor, cu_seqlens: Tensor | None, max_seqlen: int | None
) -> None:
    integer_types = torch.int32, torch.int64
    if cu_seqlens is not None and (
        cu_seqlens.ndim != 1 or len(cu_seqlens) < 2 or cu_seqlens.dtype not in integer_types
    ):
        found = f"{cu_seqlens.dtype} of shape {tuple(cu_seqlens.shape)}"
        raise ValueError(f"cu_seqlens must be int32 of shape (batch + 1,), with at least one sequence, not {found}.")
    if isinstance(seqlen_offsets, Tensor):
        batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        if seqlen_offsets.shape != (batch,) or seqlen_offsets.dtype not in integer_types:
            found = f"{seqlen_offsets.dtype} of shape {tuple(seqlen_offsets.shape)}"
            raise ValueError(f"seqlen_offsets must be an integer, or int32 or int64 of shape ({batch},), not {found}.")
        return
    if seqlen_offsets < 0:
        raise ValueError(f"seqlen_offsets must not be negative, but it is {seqlen_offsets}.")
    longest = x.shape[1] if cu_seqlens is None else max_seqlen
    if longest is not None and seqlen_offsets + longest > table_rows:
        raise ValueError(
            f"The rotary tables have {table_rows} positions, but {longest} tokens from position {seqlen_offsets} "
            f"need {seqlen_offsets + longest}."
        )
