"""The two passes of a cross-entropy over the vocabulary. They work in fp32, and store nothing wide in it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from .launch import launch

BLOCK = 4096


@triton.jit
def log_sum_exp_kernel(Logits, Counted, Out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns one token. It reads nothing, and gives 0, if that is not counted."""
    token = tl.program_id(0).to(tl.int64)
    highest, total = 0.0, 1.0
    if tl.load(Counted + token):
        highest, total = -3e38, 0.0  # finite, since a whole block may be -inf
        for first in range(0, SIZE, BLOCK):
            words = first + tl.arange(0, BLOCK)
            x = tl.load(Logits + token * SIZE + words, mask=words < SIZE, other=float("-inf")).to(tl.float32)
            new_highest = tl.maximum(highest, tl.max(x))
            total = total * tl.exp(highest - new_highest) + tl.sum(tl.exp(x - new_highest))
            highest = new_highest
    tl.store(Out + token, highest + tl.log(total))


@triton.jit
def logit_gradient_kernel(Logits, Counted, Targets, Lse, GradLoss, Out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns `BLOCK` logits of one token."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    words = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    counted = tl.load(Counted + token)
    x = tl.load(Logits + token * SIZE + words, mask=words < counted.to(tl.int32) * SIZE, other=0.0).to(tl.float32)
    grad = (tl.exp(x - tl.load(Lse + token)) - (words == tl.load(Targets + token))) * tl.load(GradLoss)
    tl.store(Out + token * SIZE + words, tl.where(counted, grad, 0.0).to(Out.dtype.element_ty), mask=words < SIZE)


def log_sum_exp(logits: Tensor, counted: Tensor) -> Tensor:
    """Of each row of contiguous `(tokens, vocabulary)` logits that is `counted`, in fp32."""
    tokens, size = logits.shape
    out = logits.new_empty(tokens, dtype=torch.float32)
    launch(log_sum_exp_kernel, (tokens,), logits, counted, out, size, min(next_power_of_two(size), BLOCK), num_warps=8)
    return out


def logit_gradients(logits: Tensor, counted: Tensor, targets: Tensor, lse: Tensor, grad_loss: Tensor) -> Tensor:
    """Of the sum of the counted rows' cross-entropies, given that sum's gradient."""
    tokens, size = logits.shape
    out, block = torch.empty_like(logits), min(next_power_of_two(size), BLOCK)
    grid = (tokens * cdiv(size, block),)
    launch(logit_gradient_kernel, grid, logits, counted, targets, lse, grad_loss, out, size, block, num_warps=8)
    return out
