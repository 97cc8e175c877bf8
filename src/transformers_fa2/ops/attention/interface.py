"""flash-attn's two attention functions, with its names, argument order, shapes and meaning."""

import torch
from torch import Tensor

from ..availability import Backend, check_backend
from .args import AttentionArgs, Offsets
from .checks import as_integer, check_offsets, check_sinks, check_tensors, checked_slopes, checked_table, make_options
from .dispatch import attend
from .pages import without_pages

DENSE = "batch", "seqlen", "heads", "head_dim"
PACKED = "total", "heads", "head_dim"
PAGED = "pages", "page_size", "heads", "head_dim"
# Sequences may share pages, so only the 32 bits of the offsets limit their keys.
MAX_PAGED_KEYS = 2**31 - 2**16


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention over a dense batch.

    Args:
        q: `(batch, seqlen_q, heads, head_dim)`.
        k, v: `(batch, seqlen_k, kv_heads, head_dim)`. Query head `h` reads KV head `h // (heads // kv_heads)`. The head
            size of v may differ from that of q and k.
        dropout_p: The chance that an attention weight is dropped. Pass 0 in evaluation.
        softmax_scale: The factor on the scores, by default `head_dim ** -0.5`.
        causal: Hide later keys. The last query is aligned with the last key, and a query with no key gives 0.
        window_size: How many keys a query sees before and after its own place. -1 is unbounded.
        softcap: If positive, each score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: `(heads,)` or `(batch, heads)`. Each score loses its slope times the distance between the places
            of its query and its key. The slopes get no gradient.
        deterministic: Make the backward pass repeat bit for bit.
        return_attn_probs: Return `(out, softmax_lse, S_dmask)`. `softmax_lse` is `(batch, heads, seqlen_q)` in fp32,
            includes the sink, is +inf for a query with no key, and has no gradient. `S_dmask` is empty.
        sinks: `(heads,)`, one more score in each head's softmax that has no value, as in gpt-oss.
        backend: `"auto"`, `"triton"`, `"torch"` or `"flash_attn"`.

    Returns:
        The output, `(batch, seqlen_q, heads, head size of v)`.
    """
    check_backend(backend)
    check_tensors(q, k, v, DENSE, DENSE)
    if q.shape[0] != k.shape[0]:
        raise ValueError(
            f"q and k must have one batch size, but their shapes are {tuple(q.shape)} and {tuple(k.shape)}."
        )
    options = make_options(q, softmax_scale, causal, window_size, dropout_p, deterministic, softcap)
    check_sinks(sinks, q)
    slopes = checked_slopes(alibi_slopes, q, q.shape[0])
    out, lse = attend(AttentionArgs(q, k, v, None, None, options, sinks, slopes), backend, return_attn_probs)
    return (out, lse, q.new_empty(0)) if return_attn_probs and lse is not None else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention over sequences laid end to end. The other arguments are those of `flash_attn_func`.

    Args:
        q: `(total_q, heads, head_dim)`.
        k, v: `(total_k, kv_heads, head_dim)`, or with a `block_table` `(pages, page_size, kv_heads, head_dim)`.
        cu_seqlens_q, cu_seqlens_k: `(sequences + 1,)` integers that rise from 0. Tokens past the last offset are never
            read, and their output and gradients are 0. Offsets on the CPU are checked, whatever q's device; offsets on
            a GPU are not, since that would stall it.
        max_seqlen_q, max_seqlen_k: At least the longest sequence's length.
        return_attn_probs: Return `(out, softmax_lse, S_dmask)`, where `softmax_lse` is `(heads, total_q)`.
        block_table: `(sequences, pages a row)`, each sequence's pages, of any size. `cu_seqlens_k` then only counts the
            keys. Slots past a sequence's end are never read, nor are pages that lie wholly behind its first query's
            window. With gradients or dropout, the keys are first copied out of their pages, which waits for the GPU.

    Returns:
        The output, `(total_q, heads, head size of v)`.
    """
    check_backend(backend)
    check_tensors(q, k, v, PACKED, PACKED if block_table is None else PAGED)
    queries = _offsets("cu_seqlens_q", cu_seqlens_q, as_integer("max_seqlen_q", max_seqlen_q), q, q.shape[0])
    if cu_seqlens_k is cu_seqlens_q and max_seqlen_k is max_seqlen_q and k.shape[:-2] == q.shape[:-2]:
        keys = queries
    else:
        key_tokens = k.shape[0] if block_table is None else MAX_PAGED_KEYS
        keys = _offsets("cu_seqlens_k", cu_seqlens_k, as_integer("max_seqlen_k", max_seqlen_k), k, key_tokens)
        if cu_seqlens_q.shape != cu_seqlens_k.shape:
            shapes = f"{tuple(cu_seqlens_q.shape)} and {tuple(cu_seqlens_k.shape)}"
            raise ValueError(f"cu_seqlens_q and cu_seqlens_k must have one shape, but they have {shapes}.")
    options = make_options(q, softmax_scale, causal, window_size, dropout_p, deterministic, softcap)
    check_sinks(sinks, q)
    slopes = checked_slopes(alibi_slopes, q, cu_seqlens_q.shape[0] - 1)
    if block_table is None:
        out, lse = attend(AttentionArgs(q, k, v, queries, keys, options, sinks, slopes), backend, return_attn_probs)
    else:
        args = _with_block_table(AttentionArgs(q[None], k, v, queries, keys, options, sinks, slopes), block_table)
        out, lse = attend(args, backend, return_attn_probs)
        out = out[0]
    return (out, lse[0], q.new_empty(0)) if return_attn_probs and lse is not None else out


def _offsets(name: str, cu_seqlens: Tensor, max_seqlen: int, states: Tensor, tokens: int) -> Offsets:
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = f"{cu_seqlens.dtype} of shape {tuple(cu_seqlens.shape)}"
        raise ValueError(f"{name} must be int32 of shape (sequences + 1,), not {found}.")
    if cu_seqlens.is_cuda and cu_seqlens.dtype == torch.int32 and cu_seqlens.device == states.device:
        return Offsets(cu_seqlens.contiguous(), max_seqlen)
    if not cu_seqlens.is_cpu or torch.compiler.is_compiling():
        return Offsets(cu_seqlens.to(states.device, torch.int32).contiguous(), max_seqlen)
    check_offsets(name, cu_seqlens, tokens, tuple(states.shape))
    return Offsets.from_host(cu_seqlens, states.device)


def _with_block_table(args: AttentionArgs, block_table: Tensor) -> AttentionArgs:
    table = checked_table("block_table", block_table, args.sequences, 2, args.k)
    keys, capacity = args.offsets()[1], table.shape[1] * args.k.shape[1]
    if keys.host is not None and keys.max_seqlen > capacity:
        raise ValueError(f"A sequence has {keys.max_seqlen} keys, but block_table's rows have room for {capacity}.")
    args = args._replace(block_table=table)
    return without_pages(args) if args.needs_gradient or args.options.dropout_p else args
