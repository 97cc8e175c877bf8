"""The architectures that shun flash attention because it has no 4-D masks. Ours serves those, on SDPA."""

import inspect
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from ..attention.settings import FLASH_NAMES
from .register import accept_flash_attention
from .wrapping import Change, wrap

# These refuse to load, since their image tokens see each other in both directions.
REFUSING = ("gemma3", "gemma4", "gemma4_unified", "molmo2", "molmo3", "paligemma")
# These have a branch for flash attention that drops or refuses a part of the mask, or hands a 2-D mask to eager code.
BRANCHING = ("esmc", "kosmos2_5", "pixtral", "unlimited_ocr")


def lift_refusal(file: Any) -> Iterator[Change]:
    for cls in vars(file).values():
        if isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.__module__ == file.__name__:
            if vars(cls).get("_supports_flash_attn") is False and cls._supports_sdpa:  # type: ignore[attr-defined]
                yield Change(cls, "_supports_flash_attn", True)
            if "_check_and_adjust_attn_implementation" in vars(cls):
                yield wrap(cls, "_check_and_adjust_attn_implementation", accept_flash_attention)


def take_the_branch_for_sdpa(file: Any) -> Iterator[Change]:
    def is_other_flash_attention(config: Any) -> bool:
        return config._attn_implementation not in FLASH_NAMES and is_flash_attention_requested(config)

    if "cu_seq_lens_q" not in inspect.getsource(file):  # newer releases have mended Pixtral's branch with offsets
        yield Change(file, "is_flash_attention_requested", is_other_flash_attention)
