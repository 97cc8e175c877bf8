"""What flash attention cannot express, through the stock attention functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import logging

from ..ops.availability import without_autocast

logger = logging.get_logger(__name__)


def masked_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    dropout_p: float,
    eager: Callable[..., tuple[Tensor, Tensor]] | None,
) -> tuple[Tensor, Tensor | None]:
    """Attention under a 4-D mask: by SDPA, or by the model's `eager` function where the weights are wanted.

    States are `(batch, length, heads, head_dim)`. A boolean mask marks what is seen, and any other is added.
    """
    if not torch.compiler.is_compiling():
        cause, route = ("output_attentions=True", "eager attention") if eager else ("a 4-D mask", "SDPA")
        logger.warning_once(f"Flash attention cannot serve {cause}, so such calls run on {route}.")
    # Eager attention holds its scores in the type of its inputs, and Phi's overflow fp16.
    dtype = torch.promote_types(query.dtype, torch.float32) if eager else query.dtype
    lowest = torch.finfo(dtype).min
    mask = mask.to(query.device)[..., : key.shape[1]]
    if mask.dtype == torch.bool:
        bias = torch.full_like(mask, lowest, dtype=dtype).masked_fill_(mask, 0)
    else:
        bias = mask.to(dtype).clamp(min=lowest)
    states = (tensor.transpose(1, 2).to(dtype) for tensor in (query, key, value))
    with without_autocast(query.device):
        output, weights = (eager or sdpa_attention_forward)(
            module, *states, bias, dropout=dropout_p, scaling=module.scaling
        )
    return output.to(query.dtype), None if weights is None else weights.to(query.dtype)
