"""The custom ops. `torch.compile` and selective checkpointing see one opaque call, whatever runs inside.

Where nothing is watching the dispatcher, the same two functions run without it: it costs more than the launch does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fusing import is_watched
from .args import AttentionArgs, Implementation, Offsets, Options
from .backends import per_document
from .backends.choice import HEAD_DIM_MULTIPLE, Traits, choose_implementation

_ARGS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, "
    "Tensor? cu_seqlens_q, Tensor? host_q, Tensor? cu_seqlens_k, Tensor? host_k, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, float softmax_scale, SymInt left, SymInt right, float dropout_p, "
    "bool deterministic, float softcap, bool training, str backend"
)
_ARGS_TENSORS = 8


def run(args: AttentionArgs, backend: str) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, with autograd."""
    q, k, v, queries, keys, options, sinks = args
    training = args.needs_gradient
    watched = is_watched(q)
    if not watched and not training:
        return _forward(args, False, backend)[:2]
    offsets: tuple[Tensor | None, ...] = (None,) * 4
    if queries is not None and keys is not None:
        offsets = queries.cu_seqlens, queries.host, keys.cu_seqlens, keys.host
    function = flash_attn_forward if watched else _Unwatched.apply
    return function(q, k, v, sinks, *offsets, *args.longest, *options, training, backend)[:2]


def _unflatten(*arguments: Any) -> tuple[AttentionArgs, bool, str]:
    q, k, v, sinks, cu_seqlens_q, host_q, cu_seqlens_k, host_k = arguments[:_ARGS_TENSORS]
    longest_q, longest_k, *options, training, backend = arguments[_ARGS_TENSORS:]
    queries = None if cu_seqlens_q is None else Offsets(cu_seqlens_q, longest_q, host_q)
    keys = None if cu_seqlens_k is None else Offsets(cu_seqlens_k, longest_k, host_k)
    return AttentionArgs(q, k, v, queries, keys, Options(*options), sinks), training, backend


def _prepare(args: AttentionArgs, training: bool, backend: str) -> tuple[AttentionArgs, Implementation]:
    implementation = choose_implementation(backend, Traits.of(args, training)).implementation
    if implementation is not per_document and (missing := -args.q.shape[-1] % HEAD_DIM_MULTIPLE):
        q, k, v = (F.pad(tensor, (0, missing)) for tensor in args[:3])
        args = args._replace(q=q, k=k, v=v)
    return args, implementation


def _with_head_dim(tensor: Tensor, head_dim: int) -> Tensor:
    """Pad or cut the channels."""
    return tensor if tensor.shape[-1] == head_dim else F.pad(tensor, (0, head_dim - tensor.shape[-1]))


def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, _head_dim = q.shape
    lse = q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(q.shape), lse, q.new_empty(2, dtype=torch.int64)


def _forward(args: AttentionArgs, training: bool, backend: str) -> tuple[Tensor, Tensor, Tensor | None]:
    head_dim = args.q.shape[-1]
    if args.is_empty:
        out, lse, _ = _empty_outputs(args.q)
        return out.zero_(), lse.fill_(torch.inf), None
    args, implementation = _prepare(args, training, backend)
    out, lse, rng_state = implementation.forward(args)
    if args.sinks is not None:
        # A sink only adds to the softmax's denominator. Given the new log-sum-exp, every backward pass is right as is.
        sinks = args.sinks.to(lse.dtype)[:, None]
        out, lse = out.mul_((lse - sinks).sigmoid().mT[..., None]), lse.logaddexp(sinks)
    return _with_head_dim(out, head_dim).contiguous(), lse.contiguous(), rng_state


def _backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    args, training, backend = _unflatten(*arguments)
    if args.is_empty:
        return tuple(tensor.new_zeros(tensor.shape) for tensor in args[:3])
    args, implementation = _prepare(args, training, backend)
    padded = args.q.shape[-1]
    grads = implementation.backward(args, _with_head_dim(grad_out, padded), _with_head_dim(out, padded), lse, rng_state)
    return tuple(_with_head_dim(grad, out.shape[-1]).contiguous() for grad in grads)


@torch.library.custom_op(
    "transformers_fa2::flash_attn_forward",
    mutates_args=(),
    schema=f"({_ARGS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def flash_attn_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, rng_state = _forward(*_unflatten(*arguments))
    return out, lse, out.new_zeros(2, dtype=torch.int64) if rng_state is None else rng_state


flash_attn_backward = torch.library.custom_op(
    "transformers_fa2::flash_attn_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor lse, Tensor? rng_state, {_ARGS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[4:7])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor | None]) -> None:
    ctx.save_for_backward(*output, *inputs[:_ARGS_TENSORS])
    ctx.settings = inputs[_ARGS_TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    grads: tuple[Tensor | None, ...] = ()
    if grad_out is not None:
        saved = ctx.saved_tensors
        # With gradients on, the op makes a second derivative an error and not a silent zero.
        function = flash_attn_backward if is_watched(grad_out) or torch.is_grad_enabled() else _backward
        grads = function(grad_out, *saved, *ctx.settings)
        out, lse, _rng_state, _q, _k, _v, sinks = saved[:7]
        if sinks is not None:
            grads = *grads, _sink_gradient(grad_out, out, lse, sinks)
    return *grads, *[None] * (_ARGS_TENSORS + len(ctx.settings) - len(grads))


def _sink_gradient(grad_out: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    weights = (sinks.to(lse.dtype)[:, None] - lse).exp()
    return -(weights * (grad_out.to(lse.dtype) * out).sum(-1).mT).sum((0, 2)).to(sinks.dtype)


class _Unwatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        output = _forward(*_unflatten(*arguments))
        _save(ctx, arguments, output)
        return output

    backward = staticmethod(_differentiate)


flash_attn_forward.register_fake(_empty_outputs)
flash_attn_backward.register_fake(_empty_gradients)
flash_attn_forward.register_autograd(_differentiate, setup_context=_save)
