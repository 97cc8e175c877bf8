"""flash-attn's function for a KV cache, with its name, argument order, shapes and meaning."""

import functools

import torch
from torch import Tensor

from ..attention import AttentionArgs, attend
from ..attention.checks import (
    as_integer,
    check_sinks,
    check_tensors,
    checked_integers,
    checked_slopes,
    checked_table,
    make_options,
)
from ..attention.interface import DENSE
from ..availability import Backend, check_backend
from ..rotary import apply_rotary_emb
from .reader import CacheReader


@torch.compiler.disable
@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Append `k` and `v` to a cache in place, then attend to it. There is no backward pass.

    Args:
        q: `(batch, seqlen_q, heads, head_dim)`.
        k_cache, v_cache: `(cache rows, seqlen_cache, kv_heads, head_dim)`, or with a `block_table`
            `(pages, page_size, kv_heads, head_dim)` for any page size. They may be views of one buffer.
        k, v: `(batch, seqlen_new, kv_heads, head_dim)`, written from `cache_seqlens` on.
        rotary_cos, rotary_sin: `(positions, rotary_dim / 2)`. They rotate `k` at the positions that it is written to.
            They rotate q alike under a causal mask or a window, and otherwise all of q at the first of those.
        cache_seqlens: The number of keys before the append: one for all rows, or `(batch,)`. By default the cache is
            full. Values on the CPU are checked; values on a GPU are not, since that would stall it.
        cache_batch_idx: `(batch,)`, each row's row of the cache.
        cache_leftpad: `(batch,)`, how many of each row's first slots hold no key. `cache_seqlens` includes them.
        block_table: `(batch, pages a row)`, each row's pages.
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, backend: As in `flash_attn_func`.
        rotary_interleaved: Pair each even channel with the next, and not the two halves of the rotated channels.
        num_splits: Into how many parts the `triton` back end splits the keys, at most 64. 0 fills the GPU.
        return_softmax_lse: Also return the log-sum-exp, `(batch, heads, seqlen_q)`.

    Returns:
        The output, `(batch, seqlen_q, heads, head size of v_cache)`.
    """
    check_backend(backend)
    check_tensors(q, k_cache, v_cache, DENSE, DENSE)
    check_sinks(sinks, q)
    if (num_splits := as_integer("num_splits", num_splits)) < 0:
        raise ValueError(f"num_splits must not be negative, but it is {num_splits}.")
    new = _check_new_keys(q, v_cache, k, v, cache_seqlens)
    table = _page_table(q, k_cache, cache_batch_idx, block_table)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths, extra = _lengths(q, capacity if cache_seqlens is None else cache_seqlens, new, capacity)
    options = make_options(q, softmax_scale, causal, window_size, softcap=softcap)
    slopes = checked_slopes(alibi_slopes, q, len(q))
    if cache_leftpad is not None:
        cache_leftpad = checked_integers("cache_leftpad", cache_leftpad, len(q), 1, q.device)
    shape = q.shape[0], q.shape[1]
    reader = CacheReader(q.device, shape, options, k_cache.shape[1], table, lengths, extra, left_pad=cache_leftpad)

    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("RoPE needs rotary_cos, rotary_sin, k and v together.")
        rotate = functools.partial(
            apply_rotary_emb,
            cos=rotary_cos,
            sin=rotary_sin,
            interleaved=rotary_interleaved,
            seqlen_offsets=extra - new if lengths is None else lengths,
            backend=backend,
        )
        has_one_position = options.left < 0 and options.right < 0
        q, k = rotate(q.flatten(1, 2)[:, None]).reshape(q.shape) if has_one_position else rotate(q), rotate(k)
    if k is not None and v is not None:
        columns = torch.arange(extra - new, extra, device=q.device).expand(len(q), new)
        places = reader.locate(columns if lengths is None else columns + lengths[:, None])
        k_cache[places], v_cache[places] = k, v
    if q.numel() == 0 or k_cache.numel() == 0 or capacity == 0:
        no_keys, no_values = (cache.new_empty(len(q), 0, *cache.shape[2:]) for cache in (k_cache, v_cache))
        out, lse = attend(AttentionArgs(q, no_keys, no_values, None, None, options), backend, return_softmax_lse)
    else:
        args = AttentionArgs(q, k_cache, v_cache, None, None, options, sinks, slopes)
        out, lse = reader.attend(args, backend, num_splits, return_softmax_lse)
    return (out, lse) if return_softmax_lse and lse is not None else out


def _check_new_keys(q: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, cache_seqlens: object) -> int:
    """Returns how many keys are appended to each row."""
    if k is None and v is None:
        return 0
    if k is None or v is None or cache_seqlens is None:
        raise ValueError("An append needs k, v and cache_seqlens together.")
    check_tensors(q, k, v, DENSE, DENSE)
    if len(k) != len(q) or v.shape[2:] != v_cache.shape[2:]:
        shapes = f"q of {tuple(q.shape)} and v_cache of {tuple(v_cache.shape)}"
        raise ValueError(f"k and v have the shapes {tuple(k.shape)} and {tuple(v.shape)}, which do not fit {shapes}.")
    return k.shape[1]


def _page_table(
    q: Tensor, k_cache: Tensor, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("block_table and cache_batch_idx exclude each other.")
    for name, given, dimensions in (("block_table", block_table, 2), ("cache_batch_idx", cache_batch_idx, 1)):
        if given is not None:
            table = checked_table(name, given, len(q), dimensions, k_cache)
            return table if dimensions == 2 else table[:, None]
    if len(k_cache) < len(q):
        raise ValueError(f"k_cache, of shape {tuple(k_cache.shape)}, has fewer rows than q, of shape {tuple(q.shape)}.")
    return None


def _lengths(q: Tensor, cache_seqlens: int | Tensor, new: int, capacity: int) -> tuple[Tensor | None, int]:
    """Each row's keys after the append, as a part for each row and a part for all."""
    if isinstance(cache_seqlens, Tensor):
        lengths, extra = checked_integers("cache_seqlens", cache_seqlens, len(q), 1, q.device), new
        known = [] if cache_seqlens.is_cuda else cache_seqlens.tolist()
    else:
        known = [as_integer("cache_seqlens", cache_seqlens)]
        lengths, extra = None, known[0] + new
    for length in known:
        if not 0 <= length <= capacity - new:
            raise ValueError(
                f"cache_seqlens holds {length}, but a row has room for {capacity} keys, and {new} are new."
            )
    return lengths, extra
