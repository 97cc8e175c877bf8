"""RMSNorm and LayerNorm on the kernels, with autograd. The stock modules are the reference."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import Norm as Norm
from .fusing import check_first_order


def fused_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Over the last dimension, with a result in `dtype`. Only the input is kept for the backward pass."""
    weight, bias, *settings = norm
    return _Norm.apply(x, weight.contiguous(), None if bias is None else bias.contiguous(), settings, dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: list[Any], dtype: torch.dtype
    ) -> Tensor:
        from ..kernels.norm import normalize

        ctx.save_for_backward(x, weight)
        ctx.settings = settings
        return normalize(x, Norm(weight, bias, *settings), dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        from ..kernels.norm import norm_gradients

        check_first_order()
        x, weight = ctx.saved_tensors
        grads = norm_gradients(x, Norm(weight, None, *ctx.settings), grad_out, ctx.needs_input_grad[1:3])
        return *grads, None, None
