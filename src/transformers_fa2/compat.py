"""Where the supported releases of transformers need different code."""

import importlib.metadata
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer, modeling_utils
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.models.llama.modeling_llama import LlamaModel
from transformers.utils import import_utils

# The keyword, and the output field, that holds the cache: `past_key_values` in 5.17 and `cache` in 5.27.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
_PAGED_UPDATE_TAKES_KWARGS = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters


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


def is_continuous_batching(kwargs: dict[str, Any]) -> bool:
    """Every release passes the cache of continuous batching as `cache`."""
    return isinstance(kwargs.get("cache"), PagedAttentionCache)


def update_continuous_cache(module: Any, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Older releases leave that cache to the attention function. Update it, and narrow `kwargs` to this layer."""
    if not is_continuous_batching(kwargs):
        return key, value
    cache = kwargs.pop("cache")
    if _PAGED_UPDATE_TAKES_KWARGS:
        key, value = cache.update(key, value, module.layer_idx, kwargs=kwargs)
    else:
        cached = cache.update(key, value, module.layer_idx, kwargs["read_index"], kwargs["write_index"])
        key, value = (states.transpose(0, 1)[None] for states in cached)
    for side in "qk":
        kwargs.setdefault(f"max_length_{side}", kwargs.get(f"max_seqlen_{side}"))
    layer_type = "sliding_attention" if kwargs.get("sliding_window") else "full_attention"
    for name in ("cu_seq_lens_k", "max_length_k"):
        if isinstance(by_type := kwargs[name], dict):
            kwargs[name] = by_type.get(layer_type, next(iter(by_type.values())))
    return key, value


def forget_flash_attn_checks() -> None:
    """Make transformers look for flash-attn again. It caches its answers, and which distribution holds each package."""
    if hasattr(import_utils, "_package_distribution_mapping"):
        import_utils._package_distribution_mapping.cache_clear()
    else:  # 5.17 builds the table when it is imported, and other modules hold the same dictionary.
        import_utils.PACKAGE_DISTRIBUTION_MAPPING.update(importlib.metadata.packages_distributions())
    for name, check in vars(import_utils).items():
        if name.startswith("is_flash_attn") and hasattr(check, "cache_clear"):
            check.cache_clear()


def kept_columns(tensor: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """The part of `(rows, columns, features)` that the stock head computes logits for."""
    if hasattr(modeling_utils, "slice_logits_to_keep"):
        return modeling_utils.slice_logits_to_keep(tensor, logits_to_keep)
    return tensor[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
