"""The `flash_attn` back end. The package's functions are custom ops with autograd already."""

import torch
from torch import Tensor

from ...availability import BackendUnavailableError, flash_attn_is_triton_build, flash_attn_obstacle
from ...host_copy import upload
from ..args import AttentionArgs, Offsets, Support, with_head_dim

SUPPORT = Support(("dropout", "softcap", "alibi_slopes", "deterministic"), 256, needs_one_head_dim=True)


def _live_tokens(args: AttentionArgs) -> tuple[Tensor, list[tuple[Tensor, Offsets]]]:
    """The sequences that have both queries and keys, and for each of those sides their tokens' indices and offsets.

    The package leaves tokens past the last offset unwritten, and some of its builds fail on an empty sequence.
    """
    lengths = [side.on_host().diff().long() for side in args.offsets()]
    live = (lengths[0] > 0) & (lengths[1] > 0)
    device = args.q.device
    return live.nonzero()[:, 0], [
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
    if reason := flash_attn_obstacle(q.device, q.dtype):
        return reason
    has_window = 0 <= options.left < args.longest[1] - 1 or options.right > 0
    if flash_attn_is_triton_build() and (has_window or options.softcap):
        return "its Triton build for AMD GPUs ignores a sliding window and a soft cap"
    return SUPPORT.obstacle(args.features(args.needs_gradient), max(q.shape[-1], args.v.shape[-1]))


def attend(args: AttentionArgs, need_lse: bool) -> tuple[Tensor, Tensor | None]:
    if reason := obstacle(args):
        raise BackendUnavailableError("flash_attn", reason)
    from flash_attn import flash_attn_varlen_func

    value_dim, args = args.v.shape[3], SUPPORT.padded(args)
    q, options = args.q, args.options
    live, ((query_indices, queries), (key_indices, keys)) = _live_tokens(args)
    tokens = _gather(q, query_indices), _gather(args.k, key_indices), _gather(args.v, key_indices)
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
        alibi_slopes=None if args.alibi_slopes is None else args.alibi_slopes[live],
        deterministic=options.deterministic or torch.are_deterministic_algorithms_enabled(),
        return_attn_probs=need_lse,
    )
    out = with_head_dim(_scatter(result[0] if need_lse else result, query_indices, q.shape, 0.0), value_dim)
    return out, _scatter(result[1].T, query_indices, q.shape, torch.inf).mT if need_lse else None
