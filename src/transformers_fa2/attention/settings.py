"""What a model's config asks for, and what `patch` has set."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..ops.availability import Backend, check_backend

FLASH_ATTENTION_2 = "flash_attention_2"
# In older releases, continuous batching adds the prefix.
FLASH_NAMES = (FLASH_ATTENTION_2, f"paged|{FLASH_ATTENTION_2}")
SETTINGS_ATTRIBUTE = "_fa2_settings"


@dataclass(frozen=True)
class Settings:
    """The arguments of `patch`. They live on the modules, so they follow copies and stay out of saved configs."""

    backend: Backend = "auto"
    keep_padding: bool | None = None
    cuda_graphs: bool = True
    fused_loss: bool = False

    def __post_init__(self) -> None:
        check_backend(self.backend)


_DEFAULT_SETTINGS = Settings()


def settings_of(module: nn.Module | None) -> Settings:
    return _DEFAULT_SETTINGS if module is None else module.__dict__.get(SETTINGS_ATTRIBUTE, _DEFAULT_SETTINGS)


def is_flash(config: PreTrainedConfig) -> bool:
    """This is asked several times in each layer, so it goes past the slow `_attn_implementation` property."""
    return getattr(config, "_attn_implementation_internal", None) in FLASH_NAMES


def wants_weights(config: PreTrainedConfig, kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("output_attentions", config.output_attentions))


def has_dynamic_rope(config: PreTrainedConfig) -> bool:
    """Whether RoPE takes its frequencies from the highest position in the batch."""
    return any("dynamic" in it["rope_type"] or it["rope_type"] == "longrope" for it in rope_settings(config))


def rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The config's `rope_parameters`. Some models have a set of them for each type of layer."""
    parameters = config.rope_parameters
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
