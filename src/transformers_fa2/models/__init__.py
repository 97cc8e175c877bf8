"""The table of families: the architectures that get more than attention. Each has one folder here."""

import importlib
from typing import Any

from ..layers.spec import DecoderSpec

# Each family's folder, which has the same name in transformers, and its public attention class.
FAMILIES = {
    "llama": "LlamaFlashAttention2",
    "mistral": "MistralFlashAttention2",
    "persimmon": "PersimmonFlashAttention2",
    "phi": "PhiFlashAttention2",
}


def load_spec(family: str) -> DecoderSpec:
    """A family's folder is imported on first use, so that importing the package takes no longer with more of them."""
    return importlib.import_module(f"{__name__}.{family}").SPEC


def spec_of(instance: Any) -> DecoderSpec | None:
    """The spec for a model or a config whose class is a family's, or derives from one."""
    for cls in type(instance).__mro__:
        package, _, family = cls.__module__.rpartition(".")[0].rpartition(".")
        if package == "transformers.models" and family in FAMILIES:
            return load_spec(family)
    return None
