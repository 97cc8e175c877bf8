"""What `generate` does to the scores before it draws a token, on the kernels. Stock's processors are the reference."""

import torch
from torch import Tensor

from .availability import inference_obstacle, triton_obstacle
from .fusing import is_watched


def can_process(backend: str, scores: Tensor, ids: Tensor) -> bool:
    """Whether the kernels take these tensors. `generate` makes its scores fp32, whatever the model's type."""
    if is_watched(scores) or is_watched(ids) or scores.requires_grad or scores.dtype != torch.float32:
        return False
    if scores.ndim != 2 or ids.ndim != 2 or len(ids) != len(scores) or ids.device != scores.device:
        return False
    if backend == "triton" and triton_obstacle(scores.device, torch.float16, 0):
        return False  # the scores follow the ids, which may be on the CPU while the model is not
    return scores.numel() > 0 and inference_obstacle(backend, scores.device, torch.float16, 0) is None


def process_scores(
    scores: Tensor,
    ids: Tensor | None = None,
    *,
    penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Tensor:
    """Apply the options in this order to a copy of `scores`, without a sort or a sync. What they remove becomes -inf.

    Args:
        scores: `(rows, vocabulary)`.
        ids: `(rows, length)`, the tokens that get the repetition `penalty`. Those outside the vocabulary are ignored.
        top_k: Keeps all scores that tie with the k-th.
        top_p: Below 1. Of the scores that tie at its edge it keeps only as many as it needs, those of the highest ids.
    """
    from ..kernels import sampling

    ids = None if ids is None or not ids.numel() else _with_contiguous_rows(ids)
    return sampling.process_scores(_with_contiguous_rows(scores), ids, penalty, temperature, top_k, top_p, min_p)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()
