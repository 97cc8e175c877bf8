"""flash-attn's four functions that take keys and values, or queries too, stacked in one tensor."""

from torch import Tensor

from ..availability import Backend
from .interface import flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    """`flash_attn_func` on `qkv` of shape `(batch, seqlen, 3, heads, head_dim)`."""
    q, k, v = _unstack("qkv", qkv, ("batch", "seqlen", 3, "heads", "head_dim"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, sinks=sinks, backend=backend)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    """`flash_attn_func` on `kv` of shape `(batch, seqlen_k, 2, kv_heads, head_dim)`."""
    k, v = _unstack("kv", kv, ("batch", "seqlen_k", 2, "kv_heads", "head_dim"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, sinks=sinks, backend=backend)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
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
    """`flash_attn_varlen_func` on `qkv` of shape `(total, 3, heads, head_dim)`, with one set of offsets for all."""
    q, k, v = _unstack("qkv", qkv, ("total", 3, "heads", "head_dim"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, sinks=sinks, backend=backend
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    *,
    sinks: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_varlen_func` on `kv` of shape `(total_k, 2, kv_heads, head_dim)`."""
    k, v = _unstack("kv", kv, ("total_k", 2, "kv_heads", "head_dim"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, sinks=sinks, backend=backend
    )


def _unstack(name: str, stacked: Tensor, shape: tuple[str | int, ...]) -> tuple[Tensor, ...]:
    """Views of the tensors that are stacked in the third dimension from the end."""
    if stacked.ndim != len(shape) or stacked.shape[-3] != shape[-3]:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape ({expected}), but it has shape {tuple(stacked.shape)}.")
    # The backward pass of `unbind` stacks the gradients once. Indexing would fill a whole tensor of zeros for each.
    return stacked.unbind(-3)
