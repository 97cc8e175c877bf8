"""The implementation that runs the variable-length FlashAttention-2 inside torch's CUDA build."""

from typing import Any

import torch
from torch import Tensor

from ..args import AttentionArgs, Gradients, Offsets, Support, vector_aligned
from ..sinks import add_sinks

# Its backward pads each sequence to 128 rows of fp32, and its grid ends at 65,535 sequences.
MAX_SEQUENCES = 4096
SUPPORT = Support(("dropout", "sinks"), 256, head_dim_multiple=16, needs_one_head_dim=True)


def _flat(tensor: Tensor) -> Tensor:
    return vector_aligned(tensor.flatten(0, 1))


def _arguments(args: AttentionArgs, queries: Offsets, keys: Offsets) -> tuple[tuple[Any, ...], dict[str, Any]]:
    options = args.options
    return (
        (queries.cu_seqlens, keys.cu_seqlens, *args.safe_longest, options.dropout_p, options.right == 0),
        {"scale": options.softmax_scale, "window_size_left": options.left, "window_size_right": options.right},
    )


def _fill_tail(tensor: Tensor, offsets: Offsets, value: float = 0.0) -> Tensor:
    """The kernel leaves the tokens past the last offset unwritten."""
    if offsets.host is not None:
        tensor[int(offsets.host[-1]) :] = value
        return tensor
    tail = torch.arange(len(tensor), device=tensor.device) >= offsets.cu_seqlens[-1]
    return tensor.masked_fill_(tail.view(-1, *[1] * (tensor.ndim - 1)), value)


def forward(args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor | None]:
    queries, keys = args.offsets()
    arguments, keywords = _arguments(args, queries, keys)
    out, lse, rng_state, _, _ = torch.ops.aten._flash_attention_forward(
        *map(_flat, args[:3]), *arguments, False, **keywords
    )
    lse = _fill_tail(lse.T, queries, torch.inf).unflatten(0, args.q.shape[:2]).mT
    rng_state = rng_state.view(torch.int64) if args.options.dropout_p else None
    return *add_sinks(_fill_tail(out, queries).unflatten(0, args.q.shape[:2]), lse, args.sinks), rng_state


def backward(args: AttentionArgs, grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None) -> Gradients:
    queries, keys = args.offsets()
    arguments, keywords = _arguments(args, queries, keys)
    tensors = (grad_out.contiguous(), *args[:3], out)
    lse = lse.transpose(0, 1).flatten(1).contiguous()
    rng_state = lse.new_empty(2, dtype=torch.int64) if rng_state is None else rng_state  # unread without dropout
    grads = torch.ops.aten._flash_attention_backward(
        *map(_flat, tensors), lse, *arguments, rng_state.view(torch.uint64), lse.new_empty(0), **keywords
    )
    grad_q, grad_k, grad_v = (
        _fill_tail(grad, offsets).unflatten(0, tensor.shape[:2])
        for grad, offsets, tensor in zip(grads, (queries, keys, keys), args[:3], strict=True)
    )
    return grad_q, grad_k, grad_v, None
