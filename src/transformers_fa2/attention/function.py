"""`attention_forward`, the function that is registered as `flash_attention_2` for every architecture."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import modeling_flash_attention_utils as stock_utils
from transformers.integrations import flash_attention as stock_interface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..compat import as_keywords, positional_names, update_continuous_cache
from ..ops.attention import HOPPER_MIN_WORK, AttentionArgs, Options, attend, fits_dense_sdpa
from ..ops.availability import HALF_TYPES
from ..ops.fusing import is_transformed
from .fallback import attend_as_sdpa_does, attend_under_mask, eager_options_of, mask_as_bias
from .from_call import describe_call, packed_by_the_call, with_written_keys
from .metadata import AttentionMetadata, LayerMask, is_explicit, window_sides
from .paged import attend_paged
from .real_tokens import attend_to_real_tokens
from .settings import FLASH_ATTENTION_2, FLASH_NAMES, settings_of
from .stock_cache import attend_to_stock_cache, decodes_over_a_stock_cache

AttentionOutput = tuple[Tensor, Tensor | None]
# Up to this length, gathering the real tokens of a padded batch takes longer than attention over its padding.
MAX_MASKED_LENGTH = 256
_STOCK_FLASH_FUNCTION = stock_utils._flash_attention_forward
_STOCK_PARAMETERS = positional_names(_STOCK_FLASH_FUNCTION)


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> AttentionOutput:
    """Attention for states of `(batch, heads, length, head_dim)`. The output is `(batch, length, heads, head_dim)`.

    The keywords are those of transformers' `AttentionInterface`: `scaling`, `dropout`, `is_causal`, `sliding_window`,
    `softcap`, `s_aux`, and for packed rows `position_ids`, or `cu_seq_lens_q` and its like.
    """
    if kwargs.get("is_causal") is None:
        kwargs["is_causal"] = getattr(module, "is_causal", True)
    replacement = _replaced_flash_function()
    output = None if replacement else attend_as_sdpa_does(module, query, key, value, attention_mask, kwargs)
    if output is not None:
        return output, None
    kwargs["softmax_scale"] = kwargs.pop("scaling", None)
    key, value = update_continuous_cache(module, key, value, kwargs)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if replacement is None:
        return _attend(module, query, key, value, attention_mask, kwargs)
    kwargs |= {"attn_implementation": FLASH_ATTENTION_2, "layer_idx": getattr(module, "layer_idx", None)}
    states = cast_states(module, query, key, value)
    return replacement(*states, attention_mask, query_length=query.shape[1], attention_module=module, **kwargs), None


def flash_attention_forward(*args: Any, attention_module: nn.Module | None = None, **kwargs: Any) -> Tensor:
    """The same attention in place of stock's `_flash_attention_forward`, which older classes and wrappers call."""
    kwargs = as_keywords(_STOCK_PARAMETERS, args, kwargs)
    if (kwargs.get("attn_implementation") or stock_utils._loaded_implementation) not in (None, *FLASH_NAMES):
        return _STOCK_FLASH_FUNCTION(**kwargs)
    states = (kwargs[name] for name in ("query_states", "key_states", "value_states", "attention_mask"))
    return _attend(attention_module, *states, kwargs)[0]  # type: ignore[call-arg]


def _replaced_flash_function() -> Callable[..., Tensor] | None:
    """What other code has put in place of `_flash_attention_forward`, as sequence parallelism does."""
    for function in (stock_interface._flash_attention_forward, stock_utils._flash_attention_forward):
        if function is not flash_attention_forward:
            return function
    return None


def is_attention_replaced() -> bool:
    """Whether other code stands between the layers and our attention."""
    return ALL_ATTENTION_FUNCTIONS[FLASH_ATTENTION_2] is not attention_forward or _replaced_flash_function() is not None


def layer_mask(metadata: AttentionMetadata, window: int | None, is_causal: bool, device: torch.device) -> Tensor | None:
    """The mask to hand to the layers of a model."""
    if metadata.is_traced or is_transformed():
        return metadata.visible_keys(Options(1.0, *window_sides(window, is_causal)), device)
    if not metadata.needs_mask and is_attention_replaced():
        return None  # as in stock, which is what a wrapper that changes the length of the states expects
    return LayerMask.of(metadata, window, device)


def attention_dtype(module: Any, device: torch.device) -> torch.dtype | None:
    """The autocast type, else the model's type before quantization, else that of the module's first projection."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    for projection in () if module is None else module.children():
        if hasattr(projection, "in_features") or hasattr(projection, "nf"):  # the second is GPT-2's `Conv1D`
            weight, config = getattr(projection, "weight", None), getattr(module, "config", None)
            is_float = isinstance(weight, Tensor) and weight.is_floating_point() and weight.dtype.itemsize > 1
            if weight is not None and is_float and not (config is not None and vars(config).get("_is_quantized")):
                return weight.dtype
            before_fp8 = getattr(getattr(projection, "base_layer", projection), "unquantized_dtype", None)
            dtype: Any = before_fp8 or getattr(config, "dtype", None)
            return getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving turns it into a string
    return None


def cast_states(module: nn.Module | None, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Undo the upcasts of fp32 norms, adapters and rotary tables."""
    agree = query.dtype == key.dtype == value.dtype
    dtype = query.dtype if agree and query.dtype in HALF_TYPES else attention_dtype(module, query.device) or value.dtype
    return (query, key, value) if agree and dtype == query.dtype else (query.to(dtype), key.to(dtype), value.to(dtype))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
) -> AttentionOutput:
    options = _options_of_call(query, mask, kwargs)
    args = AttentionArgs(*cast_states(module, query, key, value), None, None, options, kwargs.get("s_aux"))
    output, weights = _choose_layout_and_attend(module, args, mask, kwargs)
    if output.dtype != value.dtype and not torch.is_autocast_enabled(output.device.type):
        output = output.to(value.dtype)
    return output.contiguous(), weights


def _options_of_call(query: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Options:
    window, is_causal, scale = kwargs.get("sliding_window"), kwargs["is_causal"], kwargs.get("softmax_scale")
    if isinstance(mask, LayerMask) and mask.is_causal is not None:
        is_causal = mask.is_causal
    if isinstance(mask, LayerMask) and mask.sliding_window is not None:
        sides = window_sides(mask.sliding_window, is_causal)
    elif isinstance(window, tuple):
        sides = window[0], 0 if is_causal else window[1]
    else:  # unlike a mask's, a layer's two-sided window counts the query's own place
        sides = window_sides(window if is_causal or window is None else window - 1, is_causal)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    dropout, softcap = kwargs.get("dropout") or 0.0, kwargs.get("softcap") or 0.0
    return Options(float(scale), *sides, float(dropout), bool(kwargs.get("deterministic")), float(softcap))


def _choose_layout_and_attend(
    module: Any, args: AttentionArgs, mask: Tensor | None, kwargs: dict[str, Any]
) -> AttentionOutput:
    """Attend over the pages of a `FlashCache`, under a 4-D mask, on a dense batch, or on the real tokens alone."""
    if isinstance(mask, LayerMask) and mask.metadata.cache_step is not None:
        return attend_paged(mask.metadata, module.layer_idx, args, settings_of(module).backend), None
    eager_options, transformed = eager_options_of(module, mask, kwargs), is_transformed()
    backend = "torch" if transformed else settings_of(module).backend
    if mask is not None and is_explicit(mask):
        return attend_under_mask(module, args, mask, eager_options, kwargs.get("cu_seq_lens_q"))
    needs_bias = transformed or bool(eager_options)
    if not needs_bias and (packed := packed_by_the_call(args, mask, kwargs)) is not None:
        return attend(packed, backend)[0].reshape(*args.q.shape[:3], -1), None

    metadata = describe_call(args, mask, kwargs)
    if metadata.is_flat:
        return attend_to_real_tokens(metadata, args, mask, backend), None
    args = with_written_keys(metadata, args)
    is_decoding = not needs_bias and decodes_over_a_stock_cache(mask, args.q, backend)
    if is_decoding and (output := attend_to_stock_cache(mask, args, backend)) is not None:
        return output, None
    if metadata.is_dense:
        if not needs_bias or (not eager_options and fits_dense_sdpa(args)):
            return attend(args, backend)[0], None
    elif not (needs_bias or metadata.is_traced or metadata.past_length or _is_faster_masked(metadata, args, backend)):
        return attend_to_real_tokens(metadata, args, mask, backend), None
    output, weights = attend_under_mask(module, args, mask_as_bias(metadata, args, mask), eager_options)
    return output, None if weights is None else F.pad(weights, (0, metadata.num_unwritten))


def _is_faster_masked(metadata: AttentionMetadata, args: AttentionArgs, backend: str) -> bool:
    """Whether a padded batch is so small that gathering its real tokens would cost more than it saves."""
    q, keys = args.q, args.k.shape[1]
    is_small = keys <= MAX_MASKED_LENGTH or (not q.is_cpu and q.numel() * keys < HOPPER_MIN_WORK)
    needs_eager = not q.is_cpu and (args.options.softcap > 0 or args.sinks is not None)  # slower than any kernel
    return backend == "auto" and not metadata.is_packed and is_small and not needs_eager
