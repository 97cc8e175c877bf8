"""A summed cross-entropy that is computed in fp32, with no fp32 copy of the logits."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .availability import HALF_TYPES
from .fusing import can_fuse, check_first_order, is_watched

# A count and not a size, so that a compiled graph serves every length, and few roundings go into a weight's gradient.
PARTS = 8


def cross_entropy(logits: Tensor, targets: Tensor, ignored: int, backend: str) -> Tensor:
    """The sum over `(tokens, vocabulary)` logits, but for those whose target is `ignored`."""
    if logits.dtype in HALF_TYPES and not is_watched(logits) and not can_fuse(backend, logits):
        return _sum_in_parts(functools.partial(_whole, ignored=ignored, backend=backend), logits, targets)
    return _whole(logits, targets, ignored, backend)


def head_cross_entropy(
    head: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, ignored: int, backend: str
) -> Tensor:
    """`cross_entropy` of `head(states)`. One part of the logits exists at a time, and again in the backward pass."""
    return _sum_in_parts(lambda part, its_targets: _whole(head(part), its_targets, ignored, backend), states, targets)


def _sum_in_parts(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, targets: Tensor) -> Tensor:
    sizes = [(x.shape[0] + part) // PARTS for part in range(PARTS)]
    if torch.is_grad_enabled():
        function = functools.partial(checkpoint, function, use_reentrant=False)
    return torch.stack([function(*part) for part in zip(x.split(sizes), targets.split(sizes), strict=True)]).sum()


def _whole(logits: Tensor, targets: Tensor, ignored: int, backend: str) -> Tensor:
    targets = targets.to(logits.device)
    if can_fuse(backend, logits):
        return _CrossEntropy.apply(logits.contiguous(), targets, ignored)
    return F.cross_entropy(logits.float(), targets, ignore_index=ignored, reduction="sum")


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        from ..kernels.cross_entropy import log_sum_exp

        counted = targets != ignored
        targets = targets * counted
        lse = log_sum_exp(logits, counted)
        ctx.save_for_backward(logits, counted, targets, lse)
        chosen = logits.gather(1, targets[:, None])[:, 0]  # torch checks that the targets are in the vocabulary
        return (lse - chosen).where(counted, 0).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        from ..kernels.cross_entropy import logit_gradients

        check_first_order()
        logits, counted, targets, lse = ctx.saved_tensors
        return logit_gradients(logits, counted, targets, lse, grad_loss), None, None


def standing_for(logits: Tensor, padded: Tensor, pad: Callable[[Tensor], Tensor]) -> Tensor:
    """`logits`, for a loss that a caller takes to be a function of `padded`, which is `pad(logits)`.

    The gradient takes the longer way through `padded` only if the caller has asked for it there.
    """
    if not logits.requires_grad or is_watched(logits):
        return logits
    return _StandingFor.apply(logits, padded, pad)


class _StandingFor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, padded: Tensor, pad: Callable[[Tensor], Tensor]) -> Tensor:
        padded.register_hook(lambda gradient: None).remove()  # this makes the table of hooks, which outlives the tensor
        ctx.padded, ctx.hooks, ctx.pad = weakref.ref(padded), padded._backward_hooks, pad
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        padded = ctx.padded()
        names_its_inputs = not torch.autograd._is_checkpoint_valid()  # as `torch.autograd.grad` does
        if ctx.hooks or (padded is not None and (padded.retains_grad or names_its_inputs)):
            return None, ctx.pad(grad_out), None
        return grad_out, None, None
