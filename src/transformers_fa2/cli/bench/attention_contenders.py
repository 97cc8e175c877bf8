"""Our attention and its peers, each as a call with no arguments on the same data.

To time one shape from a script: `seconds_per_call(attention_contenders(shape, device, training=True))`.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...integers import cdiv
from ...ops.attention import flash_attn_varlen_func
from ...ops.kvcache import flash_attn_with_kvcache
from .attention_shapes import PagedShape, Shape
from .measuring import Contender, Work
from .peers import find_fa3

DTYPE = torch.bfloat16
SOFTCAP = 50.0  # Gemma 2's
SDPA_BACKENDS = {
    "FA2": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
FLASH_PEERS = "FA2", "cuDNN", "FA3"


def random_states(shape: Shape, device: torch.device) -> list[Tensor]:
    """q, k, v and the output's gradient, each `(tokens, heads, head_dim)`."""
    return [
        torch.randn(sum(shape.lengths), heads, shape.head_dim, dtype=DTYPE, device=device)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    ]


def _layout(query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> tuple[Any, ...]:
    """The four arguments that follow q, k and v in a varlen call."""
    cu_seqlens_q, cu_seqlens_k = (
        torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (query_lengths, key_lengths)
    )
    return cu_seqlens_q, cu_seqlens_k, max(query_lengths), max(key_lengths)


def _as_batch(shape: Shape, states: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.unflatten(0, (len(shape.lengths), -1)) for tensor in states]


def _work(function: Callable[..., Any], states: Sequence[Tensor], training: bool) -> Work:
    """`states` are the function's inputs, and then its output's gradient."""
    *inputs, grad = states
    if not training:
        return functools.partial(function, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def ours(shape: Shape, states: Sequence[Tensor], training: bool, has_sinks: bool = False, **options: Any) -> Contender:
    """The call that a padded batch makes. `options` go to `flash_attn_varlen_func`."""
    *inputs, grad = states
    layout = _layout(shape.lengths, shape.lengths, grad.device)
    window_size = (shape.window - 1, 0) if shape.window else (-1, -1)
    if has_sinks:
        inputs.append(torch.randn(shape.heads, dtype=DTYPE, device=grad.device))
    options |= {"dropout_p": shape.dropout_p, "causal": shape.causal, "window_size": window_size}

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Any:
        return flash_attn_varlen_func(q, k, v, *layout, sinks=sinks, **options)

    return Contender(_work(attend, [*inputs, grad], training))


def _sdpa(backend: SDPBackend, shape: Shape, states: Sequence[Tensor], training: bool) -> Contender:
    group = shape.heads // shape.kv_heads
    has_gqa = backend != SDPBackend.EFFICIENT_ATTENTION

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not has_gqa:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        return F.scaled_dot_product_attention(q, k, v, None, shape.dropout_p, shape.causal, enable_gqa=has_gqa)

    heads_first = [tensor.transpose(1, 2) for tensor in _as_batch(shape, states)]
    return Contender(_work(attend, heads_first, training), functools.partial(sdpa_kernel, backend))


def _builtin_fa2(shape: Shape, states: Sequence[Tensor], training: bool) -> Contender:
    """The op behind SDPA's flash back end, which takes the offsets and the window that SDPA does not."""
    layout = _layout(shape.lengths, shape.lengths, states[0].device)
    if shape.is_dense:
        layout, states = (None, None, *layout[2:]), _as_batch(shape, states)
    window = {"window_size_left": shape.window - 1, "window_size_right": 0} if shape.window else {}

    def attend(*qkv: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(*qkv, *layout, shape.dropout_p, shape.causal, False, **window)[0]

    return Contender(_work(attend, states, training))


def _fa3(shape: Shape, states: Sequence[Tensor], training: bool) -> Contender | None:
    """The fa3-fwd wheel has no backward pass, window or dropout."""
    fa3 = find_fa3(states[0].device)
    if fa3 is None or training or shape.window or shape.dropout_p:
        return None
    if shape.is_dense:
        return Contender(functools.partial(fa3.flash_attn_func, *_as_batch(shape, states[:3]), causal=shape.causal))
    layout = _layout(shape.lengths, shape.lengths, states[0].device)
    return Contender(functools.partial(fa3.flash_attn_varlen_func, *states[:3], *layout, causal=shape.causal))


def peer(name: str, shape: Shape, states: Sequence[Tensor], training: bool) -> Contender | None:
    """FA3 or one of `SDPA_BACKENDS`, or None if it cannot run this shape."""
    if name == "FA3":
        contender = _fa3(shape, states, training)
    elif shape.is_dense and not shape.window:
        contender = _sdpa(SDPA_BACKENDS[name], shape, states, training)
    else:
        contender = _builtin_fa2(shape, states, training) if name == "FA2" else None
    return contender if contender is not None and _runs(contender) else None


def _runs(contender: Contender) -> bool:
    # Before SDPA refuses a call, it warns about each back end that it has passed over.
    with warnings.catch_warnings(action="ignore"), contender.context():
        try:
            contender.work()
        except RuntimeError:
            return False
    return True


def attention_contenders(
    shape: Shape, device: torch.device, training: bool, peers: Sequence[str] = FLASH_PEERS
) -> dict[str, Contender]:
    """Ours, and those of `peers` that can run the shape. With `training`, a call includes the backward pass."""
    states = random_states(shape, device)
    others = {name: contender for name in peers if (contender := peer(name, shape, states, training))}
    return {"ours": ours(shape, states, training), **others}


def score_contenders(shape: Shape, device: torch.device, training: bool) -> dict[str, Contender]:
    """Our call as it is, with a soft cap, and with sinks, which get a gradient in training."""
    states = random_states(shape, device)
    return {
        "plain": ours(shape, states, training),
        "soft cap": ours(shape, states, training, softcap=SOFTCAP),
        "sinks": ours(shape, states, training, has_sinks=True),
    }


def paged_states(shape: PagedShape, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, the pages of keys, the pages of values, and a block table that hands the pages out in a shuffled order."""
    counts = [cdiv(length, shape.page_size) for length in shape.key_lengths]
    order = torch.randperm(sum(counts), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True).to(device)
    q = torch.randn(sum(shape.query_lengths), shape.heads, shape.head_dim, dtype=DTYPE, device=device)
    pages = torch.randn(2, sum(counts), shape.page_size, shape.kv_heads, shape.head_dim, dtype=DTYPE, device=device)
    return q, pages[0], pages[1], table


def prefill_contenders(shape: PagedShape, device: torch.device) -> dict[str, Contender]:
    """The call over pages, and the call over the same keys laid end to end."""
    q, k_pages, v_pages, table = paged_states(shape, device)
    k, v = (
        torch.cat([pages[row].flatten(0, 1)[:length] for row, length in zip(table, shape.key_lengths, strict=True)])
        for pages in (k_pages, v_pages)
    )
    layout = _layout(shape.query_lengths, shape.key_lengths, device)
    attend = functools.partial(flash_attn_varlen_func, causal=True)
    return {
        "paged": Contender(functools.partial(attend, q, k_pages, v_pages, *layout, block_table=table)),
        "contiguous": Contender(functools.partial(attend, q, k, v, *layout)),
    }


def mixed_contenders(shape: PagedShape, device: torch.device) -> dict[str, Contender]:
    """One call for the whole batch, and one call each for the decoding rows and for the last row, which is a chunk."""
    q, k_pages, v_pages, table = paged_states(shape, device)
    rows = len(shape.key_lengths) - 1

    def varlen(first_row: int) -> Work:
        # Each row before the chunk has one query, so a row's index is also that of its first query.
        layout = _layout(shape.query_lengths[first_row:], shape.key_lengths[first_row:], device)
        attend = functools.partial(flash_attn_varlen_func, causal=True, block_table=table[first_row:])
        return functools.partial(attend, q[first_row:], k_pages, v_pages, *layout)

    lengths = torch.tensor(shape.key_lengths[:rows], dtype=torch.int32, device=device)
    decode = functools.partial(
        flash_attn_with_kvcache, q[:rows, None], k_pages, v_pages, cache_seqlens=lengths, block_table=table[:rows]
    )
    chunk = varlen(rows)
    return {"together": Contender(varlen(0)), "apart": Contender(lambda: (decode(), chunk()))}
