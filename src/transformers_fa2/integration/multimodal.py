"""A family's decoder beside a vision tower. The model around it would build the masks, and hide the padding in them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..attention.metadata import is_explicit
from ..attention.settings import is_flash
from ..compat import CACHE
from ..layers.spec import DecoderSpec
from ..layers.user_code import has_class_forward, has_hooks, is_library_code
from ..ops.fusing import can_read_on_host
from .forward import HEAD_REQUEST, HeadRequest
from .wrapping import Change, Method, wrap_flash

# The value of `token_type_ids` at an image's tokens, which see each other in both directions.
IMAGE = 1


def family_changes(spec: DecoderSpec) -> Iterator[Change]:
    if spec.multimodal is not None:
        applies_to = functools.partial(_hands_over_to_our_forward, spec)
        yield wrap_flash(spec.multimodal.model, "forward", _forward, applies_to)


def _hands_over_to_our_forward(spec: DecoderSpec, model: Any) -> bool:
    """Any other code between the two would expect the masks that stock builds."""
    decoder = model.language_model
    if not (isinstance(decoder, spec.decoder) and is_flash(decoder.config)) or spec.uncovered_option(decoder.config):
        return False
    return is_library_code(type(decoder).forward) and has_class_forward(decoder) and not has_hooks(decoder)


def columns_to_keep(model: Any, kwargs: dict[str, Any], width: int) -> tuple[int, int]:
    """The fewest and the most of a prompt's `width` columns that `generate` may take from the caller's cache.

    The images that a call brings are the prompt's last, and must be read. Earlier ones exist only in the cache.
    """
    is_image = kwargs["input_ids"] == model.config.image_token_id
    columns = (is_image.T.nonzero()[:, 0] + width - is_image.shape[1]).tolist()
    cached = max(len(columns) - _image_tokens_given(model, kwargs), 0)
    return columns[cached - 1] + 1 if cached else 0, columns[cached] if cached < len(columns) else width


def _image_tokens_given(model: Any, kwargs: dict[str, Any]) -> int:
    """How many tokens the call's images fill. Newer releases have encoded the images before the loop starts."""
    encoded = (kwargs.get("mm_encoder_outputs") or {}).get("image")
    images = kwargs.get("pixel_values") if encoded is None else encoded.pooler_output
    return 0 if images is None else len(images) * model.config.mm_tokens_per_image


def _forward(model: Any, stock: Method, kwargs: dict[str, Any]) -> Any:
    """Pass the caller's mask to the decoder. Stock builds its own masks too only if there is an image."""
    mask, token_types = kwargs.get("attention_mask"), kwargs.get("token_type_ids")
    if is_explicit(mask) or not isinstance(mask, Tensor | None):
        return stock(**kwargs)
    request = kwargs.setdefault(HEAD_REQUEST, HeadRequest())
    request.is_multimodal, request.attention_mask = True, mask
    if token_types is None or (can_read_on_host(token_types) and not (token_types == IMAGE).any()):
        kwargs["attention_mask"] = {}  # stock takes any dictionary for masks that are ready
    elif (cache := kwargs.get(CACHE)) is not None and can_read_on_host(token_types):
        # Stock's masks count the types from the first cached token, but 5.17's `generate` passes the new tokens' alone.
        inputs = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
        if token_types.shape[1] == inputs.shape[1]:
            kwargs["token_type_ids"] = F.pad(token_types, (int(cache.get_seq_length()), 0))
    return stock(**kwargs)
