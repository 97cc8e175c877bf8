"""The supported architectures. A new one is a folder beside these and a row of `ATTENTION_CLASSES`."""

from typing import Any

from transformers import PreTrainedConfig

from .attention import FlashAttention2
from .llama import LlamaFlashAttention2
from .mistral import MistralFlashAttention2
from .persimmon import PersimmonFlashAttention2
from .phi import PhiFlashAttention2
from .settings import is_flash

# A stock `XModel` of a supported architecture. They share no base class that has `layers`.
Backbone = Any

# By `config.model_type`.
ATTENTION_CLASSES: dict[str, type[FlashAttention2]] = {
    "llama": LlamaFlashAttention2,
    "mistral": MistralFlashAttention2,
    "persimmon": PersimmonFlashAttention2,
    "phi": PhiFlashAttention2,
}


def is_ours(config: PreTrainedConfig) -> bool:
    """Whether it is of a supported architecture, and asks for flash attention."""
    return config.model_type in ATTENTION_CLASSES and is_flash(config)


__all__ = [
    "ATTENTION_CLASSES",
    "Backbone",
    "FlashAttention2",
    "LlamaFlashAttention2",
    "MistralFlashAttention2",
    "PersimmonFlashAttention2",
    "PhiFlashAttention2",
    "is_ours",
]
