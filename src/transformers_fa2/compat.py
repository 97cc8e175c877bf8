"""Where the supported releases of transformers need different code."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer, modeling_utils
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.models.llama.modeling_llama import LlamaModel

from .ops.attention import Offsets

# The keyword, and the output field, that holds the cache: `past_key_values` in 5.17 and `cache` in 5.27.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """A stock function's positional parameters but `self`. Their names and order move between releases."""
    parameters = inspect.signature(function).parameters.items()
    return tuple(name for name, it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD and name != "self")


def as_keywords(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to a stock method, all by name, with the cache under `CACHE`."""
    if len(args) > len(names):
        raise TypeError(f"Expected at most {len(names)} positional arguments, but got {len(args)}.")
    keywords = dict(**dict(zip(names, args, strict=False)), **kwargs)
    if CACHE != "past_key_values" and (cache := keywords.pop("past_key_values", None)) is not None:
        keywords[CACHE] = cache
    return keywords


def update_cache(
    cache: Cache, keys: Tensor, values: Tensor, layer: int, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Call `cache.update` as the stock attention does: newer releases hand over its keywords."""
    return cache.update(keys, values, layer, **({"kwargs": kwargs} if CACHE == "cache" else {}))


def reset_cache(cache: Cache) -> None:
    """In 5.17 `reset` fills a dynamic layer with zeros, and leaves its length."""
    cache.reset()
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):
            layer.keys, layer.values, layer.is_initialized = None, None, False


def continuous_cache(kwargs: dict[str, Any]) -> PagedAttentionCache | None:
    """The cache of continuous batching, which every release passes as `cache`."""
    cache = kwargs.get("cache")
    return cache if isinstance(cache, PagedAttentionCache) else None


def update_continuous_cache(
    cache: PagedAttentionCache, keys: Tensor, values: Tensor, layer: int, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, Offsets, Offsets]:
    """Store `(1, tokens, kv_heads, head_dim)` states. Returns all that are attended to, alike, and both offsets."""
    keys, values, kwargs = keys.transpose(1, 2), values.transpose(1, 2), dict(kwargs)
    if "kwargs" in inspect.signature(cache.update).parameters:  # it narrows the keywords to this layer's
        keys, values = (states.transpose(1, 2) for states in cache.update(keys, values, layer, kwargs=kwargs))
    else:
        keys, values = (
            states[None] for states in cache.update(keys, values, layer, kwargs["read_index"], kwargs["write_index"])
        )

    def offsets(side: str) -> Offsets:
        longest_name = f"max_length_{side}" if f"max_length_{side}" in kwargs else f"max_seqlen_{side}"
        found = kwargs[f"cu_seq_lens_{side}"], kwargs[longest_name]
        # By kind of layer, of which the supported models have one.
        cu_seqlens, longest = (next(iter(value.values())) if isinstance(value, dict) else value for value in found)
        return Offsets(cu_seqlens.int(), int(longest))

    return keys, values, offsets("q"), offsets("k")


def kept_columns(tensor: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """The part of `(rows, columns, features)` that the stock head computes logits for."""
    if hasattr(modeling_utils, "slice_logits_to_keep"):
        return modeling_utils.slice_logits_to_keep(tensor, logits_to_keep)
    return tensor[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
