"""The `flash_attn` back end. The package's functions are custom ops with autograd already."""

import torch
from torch import Tensor

from ..backends import BackendUnavailableError, flash_attn_is_triton_build, flash_attn_obstacle
from .problem import Problem


def attend(problem: Problem, need_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, options = problem.q, problem.options
    if reason := flash_attn_obstacle(q.device, q.dtype, q.shape[-1]):
        raise BackendUnavailableError("flash_attn", reason)
    if flash_attn_is_triton_build() and (options.left >= 0 or options.right > 0):
        raise BackendUnavailableError("flash_attn", "its Triton build for AMD GPUs ignores a sliding window")
    from flash_attn import flash_attn_varlen_func

    queries, keys = problem.offsets()
    # The package leaves tokens past the last offset unwritten, in the output and in the gradients.
    q_tail, k_tail = (
        (torch.arange(tensor.shape[0] * tensor.shape[1], device=q.device) >= offsets.cu_seqlens[-1])[:, None, None]
        for tensor, offsets in ((q, queries), (problem.k, keys))
    )
    tensors = [
        tensor.flatten(0, 1).masked_fill(tail, 0)
        for tensor, tail in zip(problem[:3], (q_tail, k_tail, k_tail), strict=True)
    ]
    result = flash_attn_varlen_func(
        *tensors,
        queries.cu_seqlens,
        keys.cu_seqlens,
        *problem.safe_longest,
        dropout_p=options.dropout_p,
        softmax_scale=options.softmax_scale,
        causal=options.right == 0,
        window_size=(options.left, options.right),
        deterministic=options.deterministic or torch.are_deterministic_algorithms_enabled(),
        return_attn_probs=need_lse,
    )
    out = (result[0] if need_lse else result).masked_fill(q_tail, 0).view(q.shape)
    if not need_lse:
        return out, None
    return out, result[1].T.masked_fill(q_tail[:, 0], torch.inf).view(q.shape[:3]).mT
