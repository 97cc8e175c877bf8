"""Make a cache that the caller brings to `generate` agree with the prompt."""

import contextlib

from torch import Tensor
from transformers import Cache

from ..attention.from_hf_cache import last_real_token
from ..cache import FlashCache
from ..compat import reset_cache


def fit_to_prompt(cache: Cache | None, mask: Tensor | None, width: int, fewest: int, most: int) -> int:
    """Returns how many of the prompt's `width` columns stay cached.

    Each row's last token must be left out, since its logits are needed. A cache that cannot go back that far is
    emptied, and the prompt is read again.

    Args:
        fewest: The columns before this one cannot be read again, since the call does not bring them.
        most: Those from this one on must be read.
    """
    if cache is None or not (past := int(cache.get_seq_length())):
        return 0
    if past > width:
        raise ValueError(
            f"The cache holds {past} columns, but the prompt has only {width}. Pass the whole text so far, or an "
            "attention_mask over it."
        )
    keep = min(past, width - 1, most)
    if mask is not None:
        keep = min(keep, int(last_real_token(mask != 0)[:, 0].where(mask.any(1), keep).min()))
    if keep >= max(fewest, 1):
        with contextlib.suppress(ValueError):  # a window has moved on too far
            if isinstance(cache, FlashCache) and mask is not None and len(mask) == cache.batch_size:
                cache.block_manager.drop_tails((mask[:, :past] != 0).cpu().numpy())
            if keep == past:
                return keep
            if _can_crop(cache):
                cache.crop(keep - past)
                return keep
    if fewest:
        raise ValueError(
            f"The cache cannot go back to column {keep}, where this prompt leaves it. Pass the whole text, with "
            "any images in it."
        )
    reset_cache(cache)
    return 0


def _can_crop(cache: Cache) -> bool:
    full_windows = (layer.is_sliding and layer.get_seq_length() >= layer.get_max_length() for layer in cache.layers)
    return cache.is_croppable and not any(full_windows)
