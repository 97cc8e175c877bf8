"""The custom ops. `torch.compile` and selective checkpointing see one opaque call, whatever runs inside.

Where nothing is watching the dispatcher, the same two functions run without it: it costs more than the launch does.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..fusing import is_watched
from .args import AttentionArgs, Implementation, Offsets, Options, with_head_dim
from .backends.choice import choice_for
from .pages import needs_gathering, without_pages
from .sinks import sink_gradient


class FlatCall(NamedTuple):
    """A call as the arguments of an op, which takes no structures. The tensors come first."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    block_table: Tensor | None
    cu_seqlens_q: Tensor | None
    host_cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    host_cu_seqlens_k: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int
    softmax_scale: float
    left: int
    right: int
    dropout_p: float
    deterministic: bool
    softcap: float
    training: bool
    backend: str

    @classmethod
    def of(cls, args: AttentionArgs, training: bool, backend: str) -> Self:
        queries, keys, options = args.queries, args.keys, args.options
        max_seqlen_q, max_seqlen_k = args.longest
        return cls(
            q=args.q,
            k=args.k,
            v=args.v,
            sinks=args.sinks,
            alibi_slopes=args.alibi_slopes,
            block_table=args.block_table,
            cu_seqlens_q=None if queries is None else queries.cu_seqlens,
            host_cu_seqlens_q=None if queries is None else queries.host,
            cu_seqlens_k=None if keys is None else keys.cu_seqlens,
            host_cu_seqlens_k=None if keys is None else keys.host,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_k=max_seqlen_k,
            softmax_scale=options.softmax_scale,
            left=options.left,
            right=options.right,
            dropout_p=options.dropout_p,
            deterministic=options.deterministic,
            softcap=options.softcap,
            training=training,
            backend=backend,
        )

    def structured(self) -> AttentionArgs:
        queries = keys = None
        if self.cu_seqlens_q is not None and self.cu_seqlens_k is not None:
            queries = Offsets(self.cu_seqlens_q, self.max_seqlen_q, self.host_cu_seqlens_q)
            keys = Offsets(self.cu_seqlens_k, self.max_seqlen_k, self.host_cu_seqlens_k)
        options = Options(self.softmax_scale, self.left, self.right, self.dropout_p, self.deterministic, self.softcap)
        tensors = self.sinks, self.alibi_slopes, self.block_table
        return AttentionArgs(self.q, self.k, self.v, queries, keys, options, *tensors)


_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", bool: "bool", str: "str"}
_SCHEMA = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in FlatCall.__annotations__.items())
_TENSORS = FlatCall._fields.index("max_seqlen_q")


def run(args: AttentionArgs, backend: str, implementation: Implementation | None = None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, with autograd. A call that nothing watches may bring its `implementation`."""
    training = args.needs_gradient
    if implementation is None:
        return flash_attn_forward(*FlatCall.of(args, training, backend))[:2]
    if not training:
        return _forward(args, implementation)[:2]
    lses: list[Tensor] = []
    return _Unwatched.apply(args.q, args.k, args.v, args.sinks, (args, backend, implementation, lses)), lses[0]


def _implementation_of(call: FlatCall, args: AttentionArgs) -> Implementation:
    backend = "torch" if args.is_empty else call.backend
    return choice_for(args, backend, call.training).implementation


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, _head_dim = q.shape
    lse = q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty((batch, tokens, heads, v.shape[3])), lse, q.new_empty(2, dtype=torch.int64)


def _forward(args: AttentionArgs, implementation: Implementation) -> tuple[Tensor, Tensor, Tensor | None]:
    if args.is_empty:
        out, lse, _ = _empty_outputs(args.q, args.k, args.v)
        return out.zero_(), lse.fill_(torch.inf), None
    out, lse, rng_state = implementation.forward(implementation.SUPPORT.padded(args))
    return with_head_dim(out, args.v.shape[-1]).contiguous(), lse.contiguous(), rng_state


def _backward(
    args: AttentionArgs, implementation: Implementation, grad_out: Tensor, saved: tuple[Any, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k, v and the sinks. `saved` is what `_forward` returned."""
    (out, lse, rng_state), delta = saved, None
    if args.is_empty:
        grad_q, grad_k, grad_v = (tensor.new_zeros(tensor.shape) for tensor in (args.q, args.k, args.v))
    elif (padded := implementation.SUPPORT.padded(args)) is args:
        grad_q, grad_k, grad_v, delta = implementation.backward(args, grad_out, out, lse, rng_state)
    else:
        outputs = (with_head_dim(tensor, padded.v.shape[-1]) for tensor in (grad_out, out))
        *grads, delta = implementation.backward(padded, *outputs, lse, rng_state)  # type: ignore[call-arg]
        grad_q, grad_k, grad_v = (with_head_dim(grad, it.shape[-1]) for grad, it in zip(grads, args[:3], strict=True))
    grad_sinks = None if args.sinks is None else sink_gradient(args.sinks, grad_out, out, lse, delta)
    return grad_q, grad_k, grad_v, grad_sinks


@torch.library.custom_op(
    "transformers_fa2::flash_attn_forward",
    mutates_args=(),
    schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def flash_attn_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    args = (call := FlatCall(*arguments)).structured()
    implementation = _implementation_of(call, args)
    if needs_gathering(args, implementation):
        args = without_pages(args)
        implementation = _implementation_of(call, args)
    out, lse, rng_state = _forward(args, implementation)
    return out, lse, out.new_zeros(2, dtype=torch.int64) if rng_state is None else rng_state


@torch.library.custom_op(
    "transformers_fa2::flash_attn_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor lse, Tensor? rng_state, {_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def flash_attn_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    args = (call := FlatCall(*arguments)).structured()
    grads = _backward(args, _implementation_of(call, args), grad_out, (out, lse, rng_state))
    return tuple(out.new_empty(0) if grad is None else grad.contiguous() for grad in grads)


def _empty_gradients(grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Any, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(out.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in arguments[:4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    grads: tuple[Tensor, ...] = ()
    if grad_out is not None:
        saved = ctx.saved_tensors
        grads = _call_backward_op(FlatCall(*saved[3:], *ctx.settings), grad_out, saved[:3])
    return *grads, *[None] * (len(FlatCall._fields) - len(grads))


def _call_backward_op(call: FlatCall, grad_out: Tensor, saved: tuple[Any, ...]) -> tuple[Any, ...]:
    *grads, grad_sinks = flash_attn_backward(grad_out, *saved, *call)
    return *grads, None if call.sinks is None else grad_sinks


class _Unwatched(torch.autograd.Function):
    """Its only output is that of attention. It leaves the log-sum-exp, which has no gradient, in the list `lses`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, others: tuple[Any, ...]) -> Tensor:
        args, backend, implementation, lses = others
        out, lse, rng_state = _forward(args, implementation)
        _, _, _, queries, keys, options, _, slopes, _ = args
        offsets = () if queries is None else (queries.cu_seqlens, keys.cu_seqlens)  # so that a change to them raises
        ctx.save_for_backward(out, lse, rng_state, q, k, v, sinks, slopes, *offsets)
        ctx.others = queries, keys, options, backend, implementation
        lses.append(lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, (queries, keys, options, backend, implementation) = ctx.saved_tensors, ctx.others
        q, k, v, sinks, slopes = saved[3:8]
        args = AttentionArgs(q, k, v, queries, keys, options, sinks, slopes)
        # With gradients on, the op makes a second derivative an error and not a silent zero.
        if is_watched(grad_out) or torch.is_grad_enabled():
            return *_call_backward_op(FlatCall.of(args, True, backend), grad_out, saved[:3]), None
        return *_backward(args, implementation, grad_out, saved[:3]), None


flash_attn_forward.register_fake(_empty_outputs)
flash_attn_backward.register_fake(_empty_gradients)
flash_attn_forward.register_autograd(_differentiate, setup_context=_save)
