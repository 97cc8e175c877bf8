"""The `flash_attn` back end. The package's functions are custom ops with autograd already."""

import torch
from torch import Tensor

from ...availability import BackendUnavailableError, flash_attn_is_triton_build, flash_attn_obstacle
from ...host_copy import upload
from ..args import AttentionArgs, Offsets


def _live_tokens(args: AttentionArgs) -> list[tuple[Tensor, Offsets]]:
    """For queries and for keys, the indices and offsets of the tokens whose sequence has both.

    The package leaves tokens past the last offset unwritten, and some of its builds fail on an empty sequence.
    """
    lengths = [side.on_host().diff().long() for side in args.offsets()]
    live = (lengths[0] > 0) & (lengths[1] > 0)
    device = args.q.device
    return [
        (upload(live.repeat_interleave(side).nonzero()[:, 0], device), Offsets.from_lengths(side[live], device))
        for side in lengths
    ]


def _gather(states: Tensor, indices: Tensor) -> Tensor:
    flat = states.flatten(0, 1)
    return flat if len(indices) == len(flat) else flat.index_select(0, indices)


def _scatter(flat: Tensor, indices: Tensor, shape: torch.Size, fill: float) -> Tensor:
    if len(indices) < shape[0] * shape[1]:
        flat = flat.new_full((shape[0] * shape[1], *flat.shape[1:]), fill).index_copy(0, indices, flat)
    return flat.unflatten(0, shape[:2])


def obstacle(args: AttentionArgs) -> str | None:
    """Why the package cannot compute this call."""
    q, options = args.q, args.options
    if reason := flash_attn_obstacle(q.device, q.dtype, q.shape[-1]):
        return reason
    has_window = 0 <= options.left < args.longest[1] - 1 or options.right > 0
    if flash_attn_is_triton_build() and (has_window or options.softcap):
        return "its Triton build for AMD GPUs ignores a sliding window and a soft cap"
    return None if args.sinks is None else "it has no attention sinks"


def attend(args: AttentionArgs, need_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v, _, _, options, _ = args
    if reason := obstacle(args):
        raise BackendUnavailableError("flash_attn", reason)
    from flash_attn import flash_attn_varlen_func

    (query_indices, queries), (key_indices, keys) = _live_tokens(args)
    tokens = _gather(q, query_indices), _gather(k, key_indices), _gather(v, key_indices)
    result = flash_attn_varlen_func(
        *tokens,
        queries.cu_seqlens,
        keys.cu_seqlens,
        *args.safe_longest,
        dropout_p=options.dropout_p,
        softmax_scale=options.softmax_scale,
        causal=options.right == 0,
        window_size=(options.left, options.right),
        softcap=options.softcap,
        deterministic=options.deterministic or torch.are_deterministic_algorithms_enabled(),
        return_attn_probs=need_lse,
    )
    out = _scatter(result[0] if need_lse else result, query_indices, q.shape, 0.0)
    return out, _scatter(result[1].T, query_indices, q.shape, torch.inf).mT if need_lse else None
