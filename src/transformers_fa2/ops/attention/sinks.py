"""Attention sinks in torch. A sink only adds to the softmax's denominator, so given a log-sum-exp that includes it,
every backward pass is right as it is.
"""

import torch
from torch import Tensor


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Correct the output, in place, and the log-sum-exp of a forward pass that knew no sinks."""
    if sinks is None:
        return out, lse
    sinks = sinks.to(lse.dtype)[:, None]
    return out.mul_((lse - sinks).sigmoid().mT[..., None]), lse.logaddexp(sinks)


def sink_gradient(sinks: Tensor, grad_out: Tensor, out: Tensor, lse: Tensor, delta: Tensor | None) -> Tensor:
    """`delta` is each query's `sum(out * grad_out)`, laid out like `lse`, where the backward pass has kept it."""
    if delta is None:
        delta = (grad_out.to(lse.dtype) * out).sum(-1).mT
    terms = (sinks[:, None] - lse).exp_().mul_(delta).masked_fill_(lse == torch.inf, 0)
    return terms.sum((0, 2)).neg_().to(sinks.dtype)
