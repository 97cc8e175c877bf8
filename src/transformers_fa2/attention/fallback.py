"""The calls that go to stock's SDPA function or to the model's own eager one: small ones, and those with a 4-D mask."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import logging

from ..ops.attention import HOPPER_MIN_WORK, MAX_SDPA_ROWS, AttentionArgs, Options, is_deterministic_by_default
from ..ops.availability import HALF_TYPES, without_autocast
from ..ops.fusing import can_read_on_host, is_transformed, is_watched
from .from_inputs import describe_batch
from .metadata import AttentionMetadata, LayerMask, is_explicit
from .settings import settings_of
from .stock_cache import decodes_over_a_stock_cache

logger = logging.get_logger(__name__)

# The parameters of eager functions that flash attention has too.
_FLASH_OPTIONS = (
    "attention_mask",
    "dropout",
    "is_causal",
    "output_attentions",
    "s_aux",
    "scaling",
    "sliding_window",
    "softcap",
)
# Models with sparse attention pass the chosen keys under these names, and under flash attention make no mask of them.
_SPARSE_OPTIONS = ("indices", "block_indices", "block_table")
_BEYOND_SDPA = ("cache", "cu_seq_lens_q", "s_aux", "sliding_window", "softcap", *_SPARSE_OPTIONS)


class _Layer(NamedTuple):
    """All that stock's SDPA function reads from a layer."""

    num_key_value_groups: int


def attend_as_sdpa_does(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
) -> Tensor | None:
    """The output for a small, plain call of `attention_forward`, or None for any other.

    Such a call would end in SDPA anyway. It waits for the host and not for the device, so every step on the way counts.
    """
    (rows, heads, queries, head_dim), (_, kv_heads, keys, _) = query.shape, key.shape
    is_causal, dropout, bias = kwargs["is_causal"], kwargs.get("dropout") or 0.0, None
    if not (query.dtype in HALF_TYPES and query.dtype == key.dtype == value.dtype) or is_transformed():
        return None
    if rows * heads * queries * head_dim * keys >= HOPPER_MIN_WORK or rows > MAX_SDPA_ROWS:
        return None
    for name in _BEYOND_SDPA + _eager_only_parameters(type(module)):
        if kwargs.get(name) is not None:
            return None
    if kwargs.get("output_attentions") or settings_of(module).backend != "auto":
        return None
    if (dropout or torch.is_grad_enabled()) and (kwargs.get("deterministic") or is_deterministic_by_default()):
        return None
    has_new_positions = queries > 1 and kwargs.get("position_ids") is not None
    if isinstance(mask, LayerMask):
        metadata = mask.metadata
        overrides_the_layer = mask.sliding_window is not None or mask.is_causal is not None
        if overrides_the_layer or metadata.cache_step or metadata.num_unwritten or metadata.key_length > keys:
            return None
        if decodes_over_a_stock_cache(mask, query, "auto"):
            return None
        has_new_positions = has_new_positions and metadata.position_ids is None and not metadata.is_final
        if not metadata.is_dense:  # the first layer has left its mask here, if it ran under one
            bias = mask.shared.get((-1, 0 if is_causal else -1, query.dtype, query.device))
            if bias is None or bias.shape[3] != keys or is_watched(query):
                return None
    elif mask is not None:
        return None
    if has_new_positions or (bias is None and is_causal and queries not in (1, keys)) or not (queries and keys):
        return None
    scale, is_causal = kwargs.get("scaling"), bool(is_causal and bias is None and queries > 1)
    if heads != kv_heads:  # stock's function knows which of SDPA's kernels take grouped heads
        return sdpa_attention_forward(_Layer(heads // kv_heads), query, key, value, bias, dropout, scale, is_causal)[0]
    output = F.scaled_dot_product_attention(query, key, value, bias, dropout, is_causal, scale=scale)
    return output.transpose(1, 2).contiguous()


def eager_options_of(module: nn.Module | None, mask: Tensor | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a call asks for that only the model's eager function can give, such as a `position_bias` or the weights."""
    for name in _SPARSE_OPTIONS:
        if kwargs.get(name) is not None and not is_explicit(mask):
            raise NotImplementedError(f"flash_attention_2 cannot attend to the keys in `{name}` alone. Use sdpa.")
    options = {name: kwargs[name] for name in _eager_only_parameters(type(module)) if kwargs.get(name) is not None}
    if kwargs.get("output_attentions"):
        options["output_attentions"] = True
    if (options or is_explicit(mask)) and not torch.compiler.is_compiling():
        cause, route = (next(iter(options)), "eager attention") if options else ("a 4-D mask", "SDPA")
        logger.warning_once(f"Flash attention cannot serve {cause}, so such calls run on {route}.")
    return options


def _eager_function(layer_class: type) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """The `eager_attention_forward` of the modeling file that the class or its nearest base comes from."""
    for cls in layer_class.__mro__:
        if hasattr(sys.modules.get(cls.__module__), "eager_attention_forward"):
            return sys.modules[cls.__module__].eager_attention_forward
    return None


@torch.compiler.assume_constant_result
def _eager_only_parameters(layer_class: type) -> tuple[str, ...]:
    return _read_eager_only_parameters(layer_class)


@functools.cache
def _read_eager_only_parameters(layer_class: type) -> tuple[str, ...]:
    function = _eager_function(layer_class)
    after_the_states = list(inspect.signature(function).parameters)[4:] if function else []
    return tuple(name for name in after_the_states if name not in _FLASH_OPTIONS)


def mask_as_bias(metadata: AttentionMetadata, args: AttentionArgs, mask: Tensor | None) -> Tensor:
    """The additive 4-D mask for the metadata. It is kept on a `LayerMask`, for the next layers to use again."""
    q, options = args.q, args.options
    biases = mask.shared if isinstance(mask, LayerMask) and not is_watched(q) else {}
    key = options.left, options.right, q.dtype, q.device
    if key not in biases:
        visible = metadata.visible_keys(options, q.device)
        biases[key] = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -torch.inf)
    return biases[key]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask marks what is seen, and any other is added to the scores."""
    lowest = torch.finfo(dtype).min
    if mask.dtype == torch.bool:
        return torch.full_like(mask, lowest, dtype=dtype).masked_fill(mask, 0)
    return mask if mask.dtype == dtype else mask.to(dtype).clamp(min=lowest)


def attend_under_mask(
    module: nn.Module | None,
    args: AttentionArgs,
    mask: Tensor,
    eager_options: dict[str, Any],
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The mask replaces the window of `args`. Any `eager_options`, a soft cap or sinks need the eager function."""
    query, options = args.q, args.options
    if mask.shape[-1] > args.k.shape[1] or mask.device != query.device:
        mask = mask[..., : args.k.shape[1]].to(query.device)
    if offsets is not None and mask.dtype == torch.bool and not can_read_on_host(query):
        # A model that is being traced has made this mask without the offsets, which it hands to attention alone.
        packed = describe_batch((query.shape[0], query.shape[1]), query.device, cu_seq_lens_q=offsets)
        mask = mask & packed.visible_keys(Options(1.0), query.device)
    states = [tensor.transpose(1, 2) for tensor in args[:3]]
    keywords: dict[str, Any] = {"dropout": options.dropout_p, "scaling": options.softmax_scale}
    with without_autocast(query.device):
        if not (eager_options or options.softcap or args.sinks is not None):
            mask = mask if mask.dtype == torch.bool else _additive(mask, query.dtype)
            return sdpa_attention_forward(_Layer(query.shape[2] // args.k.shape[2]), *states, mask, **keywords)

        if (eager := _eager_function(type(module))) is None:
            raise NotImplementedError(
                f"{type(module).__name__} has no eager_attention_forward, which this call needs for its attention "
                'weights, soft cap or sinks. Load the model with attn_implementation="eager".'
            )
        keywords |= eager_options | {"softcap": options.softcap or None, "s_aux": args.sinks}
        # Eager attention holds its scores in the type of its inputs, and Phi's overflow fp16.
        dtype = torch.promote_types(query.dtype, torch.float32)
        output, weights = eager(module, *(tensor.to(dtype) for tensor in states), _additive(mask, dtype), **keywords)
    return output.to(query.dtype), weights.to(query.dtype)
