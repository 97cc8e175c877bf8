"""flash-attn's two attention functions, with its names, argument order, shapes and meaning."""

import torch
from torch import Tensor

from ..backends import Backend, check_backend
from .dispatch import attend
from .problem import Offsets, Options, Problem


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
        softcap, alibi_slopes: Not built. Anything but the default raises.
        deterministic: Make the backward pass repeat bit for bit.
        return_attn_probs: Return `(out, softmax_lse, S_dmask)`. `softmax_lse` is `(batch, heads, seqlen_q)` in fp32,
            +inf for a query with no key, and has no gradient. `S_dmask` is empty.
        backend: `"auto"`, `"triton"`, `"torch"` or `"flash_attn"`.

    Returns:
        The output, `(batch, seqlen_q, heads, head_dim)`.
    """
    check_backend(backend)
    refuse_unbuilt(softcap=bool(softcap), alibi_slopes=alibi_slopes is not None)
    check_tensors(q, k, v, ("batch", "seqlen", "heads", "head_dim"))
    if q.shape[0] != k.shape[0]:
        raise ValueError(
            f"q and k must have one batch size, but their shapes are {tuple(q.shape)} and {tuple(k.shape)}."
        )
    options = make_options(q, softmax_scale, causal, window_size, dropout_p, deterministic)
    out, lse = attend(Problem(q, k, v, None, None, options), backend, return_attn_probs)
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
    refuse_unbuilt(softcap=bool(softcap), alibi_slopes=alibi_slopes is not None, block_table=block_table is not None)
    check_tensors(q, k, v, ("total", "heads", "head_dim"))
    queries = _offsets("cu_seqlens_q", cu_seqlens_q, max_seqlen_q, q)
    keys = _offsets("cu_seqlens_k", cu_seqlens_k, max_seqlen_k, k)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        shapes = f"{tuple(cu_seqlens_q.shape)} and {tuple(cu_seqlens_k.shape)}"
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must have one shape, but they have {shapes}.")
    options = make_options(q, softmax_scale, causal, window_size, dropout_p, deterministic)
    out, lse = attend(Problem(q[None], k[None], v[None], queries, keys, options), backend, return_attn_probs)
    # Indexing would copy the gradient into zeros; squeezing only views it.
    out = out.squeeze(0)
    return (out, lse[0], q.new_empty(0)) if return_attn_probs and lse is not None else out


def refuse_unbuilt(**given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"{name} is not supported.")


def check_tensors(q: Tensor, k: Tensor, v: Tensor, layout: tuple[str, ...]) -> None:
    if not q.ndim == k.ndim == len(layout) or k.shape != v.shape or q.shape[-1] != k.shape[-1]:
        shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        raise ValueError(f"q, k and v must be ({', '.join(layout)}), with one head size and k like v, not {shapes}.")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q has {q.shape[-2]} heads, which is no multiple of the {k.shape[-2]} of k and v.")
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise ValueError(f"q, k and v must have one floating-point type, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}.")


def make_options(
    q: Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    dropout_p: float = 0.0,
    deterministic: bool = False,
) -> Options:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p}.")
    if softmax_scale is not None and not softmax_scale > 0:
        raise ValueError(f"softmax_scale must be positive, not {softmax_scale}.")
    if len(window_size) != 2 or min(window_size) < -1:
        raise ValueError(f"window_size must be two counts of keys, or -1 for an unbounded side, not {window_size}.")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)
    return Options(scale, window_size[0], 0 if causal else window_size[1], float(dropout_p), deterministic)


def _offsets(name: str, cu_seqlens: Tensor, max_seqlen: int, tokens: Tensor) -> Offsets:
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = f"{cu_seqlens.dtype} of shape {tuple(cu_seqlens.shape)}"
        raise ValueError(f"{name} must be int32 of shape (sequences + 1,), not {found}.")
    if cu_seqlens.device.type != "cpu" or torch.compiler.is_compiling():
        return Offsets(cu_seqlens.to(tokens.device, torch.int32).contiguous(), max_seqlen)
    check_offsets(name, cu_seqlens, len(tokens), tuple(tokens.shape))
    return Offsets.from_host(cu_seqlens, tokens.device)


def check_offsets(name: str, offsets: Tensor, tokens: int, shape: tuple[int, ...]) -> None:
    """Check offsets on the CPU against the `tokens` of a tensor or batch of this `shape`."""
    falls = (offsets.diff() < 0).nonzero()
    if offsets[0] != 0:
        fault = f"starts at {int(offsets[0])}"
    elif len(falls):
        at = int(falls[0])
        fault = f"falls from {int(offsets[at])} to {int(offsets[at + 1])}"
    elif offsets[-1] > tokens:
        fault = f"ends at {int(offsets[-1])}"
    else:
        return
    raise ValueError(
        f"{name}, of shape {tuple(offsets.shape)}, {fault}. It must rise from 0 to at most the {tokens} tokens "
        f"of the input, of shape {shape}."
    )
