"""The FP8 linear layer, with autograd. Its backward pass expands the weight for a moment, and multiplies in the
gradient's own type.

`torch.compile` sees custom ops, because torch 2.11 does not recompute an `autograd.Function` inside a compiled
checkpoint. Elsewhere the same functions run without the dispatcher.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .availability import without_autocast
from .fp8 import from_fp8, has_fp8_tensor_cores, multiply, to_fp8
from .fusing import can_fuse


def fp8_linear(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, static: Tensor | None) -> Tensor:
    """`F.linear` with the input rounded to FP8, for e4m3 weights with `(outputs, 1)` scales."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    function = _forward_op if torch.compiler.is_compiling() else _Linear.apply
    return function(x, weight, weight_scale, bias, static)


def _input_codes(x: Tensor, static: Tensor | None) -> tuple[Tensor, Tensor]:
    """`to_fp8` for `(tokens, inputs)`, contiguous, and in one pass where the kernel can run."""
    if has_fp8_tensor_cores(x.device) and can_fuse("auto", x, static):
        from ..kernels.fp8.pointwise import quantize

        return quantize(x, static)
    codes, scales = to_fp8(x, static)
    return codes.contiguous(), scales.contiguous()


def _expanded(weight: Tensor, weight_scale: Tensor, like: Tensor) -> Tensor:
    """`from_fp8` in the type of `like`, contiguous, and in one pass where the kernel can run."""
    if has_fp8_tensor_cores(like.device) and can_fuse("auto", like, weight, weight_scale):
        from ..kernels.fp8.pointwise import expand

        return expand(weight, weight_scale, like.dtype)
    return from_fp8(weight, weight_scale, like.dtype).contiguous()


def _forward(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, static: Tensor | None) -> Tensor:
    with without_autocast(x.device):
        out = multiply(_input_codes(x.reshape(-1, x.shape[-1]), static), weight, weight_scale, bias, x.dtype)
    return out.view(*x.shape[:-1], len(weight)).detach()  # autograd forbids writing to a function's view


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.frozen = inputs[1:3]  # `save_for_backward` would make gradient checkpointing repeat a last product


def _differentiate(expanded: Callable[..., Tensor], ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = grad_out @ expanded(*ctx.frozen, grad_out) if ctx.needs_input_grad[0] else None
    grad_bias = grad_out.reshape(-1, grad_out.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
    return grad_x, None, None, grad_bias, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(_expanded, ctx, grad_out)


_forward_op = torch.library.custom_op("transformers_fa2::fp8_linear", _forward, mutates_args=())
_expand_op = torch.library.custom_op("transformers_fa2::fp8_expand", _expanded, mutates_args=())
_forward_op.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]))
_expand_op.register_fake(lambda weight, weight_scale, like: like.new_empty(weight.shape))
_forward_op.register_autograd(functools.partial(_differentiate, _expand_op), setup_context=_save)
