"""The table of families: the architectures that get more than attention. Each has one folder here."""

import importlib
from typing import Any

from transformers.models.auto.configuration_auto import model_type_to_module_name

from ..layers.spec import DecoderSpec

# Each family's model type, which is the name of its folder, and its public attention class.
FAMILIES = {
    "gemma": "GemmaFlashAttention2",
    "gemma2": "Gemma2FlashAttention2",
    "gemma3_text": "Gemma3FlashAttention2",
    "granite": "GraniteFlashAttention2",
    "llama": "LlamaFlashAttention2",
    "ministral": "MinistralFlashAttention2",
    "mistral": "MistralFlashAttention2",
    "mixtral": "MixtralFlashAttention2",
    "olmo2": "Olmo2FlashAttention2",
    "olmo3": "Olmo3FlashAttention2",
    "persimmon": "PersimmonFlashAttention2",
    "phi": "PhiFlashAttention2",
    "phi3": "Phi3FlashAttention2",
    "qwen2": "Qwen2FlashAttention2",
    "qwen3": "Qwen3FlashAttention2",
    "qwen3_moe": "Qwen3MoeFlashAttention2",
    "smollm3": "SmolLM3FlashAttention2",
}
_BY_STOCK_PACKAGE = {f"transformers.models.{model_type_to_module_name(family)}": family for family in FAMILIES}


def load_spec(family: str) -> DecoderSpec:
    """A family's folder is imported on first use, so that importing the package takes no longer with more of them."""
    return importlib.import_module(f"{__name__}.{family}").SPEC


def spec_of(instance: Any) -> DecoderSpec | None:
    """The spec for a model or a config whose class is a family's, or derives from one."""
    for cls in type(instance).__mro__:
        if family := _BY_STOCK_PACKAGE.get(cls.__module__.rpartition(".")[0]):
            return load_spec(family)
    return None
