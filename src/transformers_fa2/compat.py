"""Every difference between the supported releases of transformers."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache, modeling_utils
from transformers.models.llama.modeling_llama import LlamaModel

# The keyword, and the output field, that holds the cache: `past_key_values` in 5.17 and `cache` in 5.27.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def positional_names(method: Callable[..., Any]) -> tuple[str, ...]:
    """A stock method's positional parameters after `self`. Their names and order move between releases."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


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


def kept_columns(tensor: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """The part of `(rows, columns, features)` that the stock head computes logits for."""
    if hasattr(modeling_utils, "slice_logits_to_keep"):
        return modeling_utils.slice_logits_to_keep(tensor, logits_to_keep)
    return tensor[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
