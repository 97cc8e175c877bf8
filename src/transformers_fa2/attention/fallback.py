"""Attention under a 4-D mask, by stock's SDPA function or by the model's own eager one."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import logging

from ..ops.attention import AttentionArgs, Options
from ..ops.availability import without_autocast
from ..ops.fusing import can_read_on_host, is_watched
from .from_inputs import describe_batch
from .metadata import AttentionMetadata, LayerMask, is_explicit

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


class _Layer(NamedTuple):
    """All that stock's SDPA function reads from a layer."""

    num_key_value_groups: int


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
    biases = mask.biases if isinstance(mask, LayerMask) and not is_watched(q) else {}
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
