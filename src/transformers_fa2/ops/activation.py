"""The MLP's activation on the kernels, with autograd. The stock modules are the reference."""

from typing import Any

import torch
from torch import Tensor

from .fusing import check_first_order


def fused_activation(
    name: str, x: Tensor, up: Tensor | None = None, *, joined: bool = False, consume: bool = False
) -> Tensor:
    """`name(x) * up`. A `joined` `x` holds both, as the halves of its last dimension.

    If nothing else holds the inputs it may `consume` them: the result or the gradients go there.
    """
    from ..kernels.activation import activation

    if x.requires_grad or (up is not None and up.requires_grad):
        return _Activation.apply(name, x, up, joined, consume)
    return activation(name, x, up, overwrite=consume, joined=joined)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, up: Tensor | None, joined: bool, consume: bool) -> Tensor:
        from ..kernels.activation import activation

        ctx.save_for_backward(x, up)
        ctx.activation, ctx.joined, ctx.consume = name, joined, consume
        return activation(name, x, up, overwrite=False, joined=joined)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        from ..kernels.activation import activation_gradients

        check_first_order()
        x, up = (None if saved is None else saved.detach() for saved in ctx.saved_tensors)
        assert x is not None
        is_last_use = not torch._C._autograd._get_current_graph_task_keep_graph()  # no retain_graph=True
        overwrite = ctx.consume and is_last_use
        grads = activation_gradients(ctx.activation, x, up, grad_out, overwrite=overwrite, joined=ctx.joined)
        return None, *grads, None, None
