"""flash-attn's two attention functions, with its names, argument order, shapes and meaning."""

import torch
from torch import Tensor

from ..availability import Backend, check_backend
from .args import AttentionArgs, Offsets
from .checks import as_integer, check_offsets, check_sinks, check_tensors, make_options, refuse_unbuilt
from .dispatch import attend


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
        k, v: `(batch, seqlen_k, kv_heads, head_dim)`. Query head `h` reads KV head `h // (heads // kv_heads)`.
        dropout_p: The chance that an attention weight is dropped. Pass 0 in evaluation.
        softmax_scale: The factor on the scores, by default `head_dim ** -0.5`.
        causal: Hide later keys. The last query is aligned with the last key, and a query with no key gives 0.
        window_size: How many keys a query sees before and after its own place. -1 is unbounded.
        softcap: If positive, each score becomes `softcap * tanh(score / softcap)`. It runs on torch.
        alibi_slopes: Not built. Anything but the default raises.
        deterministic: Make the backward pass repeat bit for bit.
        return_attn_probs: Return `(out, softmax_lse, S_dmask)`. `softmax_lse` is `(batch, heads, seqlen_q)` in fp32,
            +inf for a query with no key, and has no gradient. `S_dmask` is empty.
        sinks: `(heads,)`, one more score in each head's softmax that has no value, as in gpt-oss.
        backend: `"auto"`, `"triton"`, `"torch"` or `"flash_attn"`.

    Returns:
        The output, `(batch, seqlen_q, heads, head_dim)`.
    """
    check_backend(backend)
    refuse_unbuilt(alibi_slopes=alibi_slopes is not None)
    check_tensors(q, k, v, ("batch", "seqlen", "heads", "head_dim"))
    if q.shape[0] != k.shape[0]:
        raise ValueError(
            f"q and k must have one batch size, but their shapes are {tuple(q.shape)} and {tuple(k.shape)}."
        )
    options = make_options(q, softmax_scale, causal, window_size, dropout_p, deterministic, softcap)
    check_sinks(sinks, q)
    out, lse = attend(AttentionArgs(q, k, v, None, None, options, sinks), backend, return_attn_probs)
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
        k, v: `(total_k, kv_heads, head_dim)`.
        cu_seqlens_q, cu_seqlens_k: `(sequences + 1,)` integers that rise from 0. Tokens past the last offset are never
            read, and their output and gradients are 0. Offsets on the CPU are checked, whatever q's device; offsets on
            a GPU are not, since that would stall it.
        max_seqlen_q, max_seqlen_k: At least the longest sequence's length.
        return_attn_probs: Return `(out, softmax_lse, S_dmask)`, where `softmax_lse` is `(heads, total_q)`.
        block_table: Not built. Anything but None raises.

    Returns:
        The output, `(total_q, heads, head_dim)`.
    """
    check_backend(backend)
    refuse_unbuilt(alibi_slopes=alibi_slopes is not None, block_table=block_table is not None)
    check_tensors(q, k, v, ("total", "heads", "head_dim"))
    queries = _offsets("cu_seqlens_q", cu_seqlens_q, as_integer("max_seqlen_q", max_seqlen_q), q)
    keys = _offsets("cu_seqlens_k", cu_seqlens_k, as_integer("max_seqlen_k", max_seqlen_k), k)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        shapes = f"{tuple(cu_seqlens_q.shape)} and {tuple(cu_seqlens_k.shape)}"
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must have one shape, but they have {shapes}.")
    options = make_options(q, softmax_scale, causal, window_size, dropout_p, deterministic, softcap)
    check_sinks(sinks, q)
    out, lse = attend(
        AttentionArgs(q[None], k[None], v[None], queries, keys, options, sinks), backend, return_attn_probs
    )
    # Indexing would copy the gradient into zeros; squeezing only views it.
    out = out.squeeze(0)
    return (out, lse[0], q.new_empty(0)) if return_attn_probs and lse is not None else out


def _offsets(name: str, cu_seqlens: Tensor, max_seqlen: int, tokens: Tensor) -> Offsets:
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = f"{cu_seqlens.dtype} of shape {tuple(cu_seqlens.shape)}"
        raise ValueError(f"{name} must be int32 of shape (sequences + 1,), not {found}.")
    if cu_seqlens.device.type != "cpu" or torch.compiler.is_compiling():
        return Offsets(cu_seqlens.to(tokens.device, torch.int32).contiguous(), max_seqlen)
    check_offsets(name, cu_seqlens, len(tokens), tuple(tokens.shape))
    return Offsets.from_host(cu_seqlens, tokens.device)
