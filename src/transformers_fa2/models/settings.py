"""What the config asks for, and what `patch` sets."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

from ..ops.availability import Backend, check_backend

FLASH_ATTENTION_2 = "flash_attention_2"
# Continuous batching adds the prefix, in older releases.
FLASH_NAMES = (FLASH_ATTENTION_2, f"paged|{FLASH_ATTENTION_2}")
SETTINGS_ATTRIBUTE = "_fa2_settings"


@dataclass(frozen=True)
class Settings:
    """They live on the modules, so they follow pickles and copies and stay out of saved configs."""

    backend: Backend = "auto"
    keep_padding: bool | None = None
    cuda_graphs: bool = True
    fused_loss: bool = False

    def __post_init__(self) -> None:
        check_backend(self.backend)


DEFAULT_SETTINGS = Settings()


def settings_of(module: nn.Module) -> Settings:
    return module.__dict__.get(SETTINGS_ATTRIBUTE, DEFAULT_SETTINGS)


def is_flash(config: PreTrainedConfig) -> bool:
    return config._attn_implementation in FLASH_NAMES


def has_moving_frequencies(config: PreTrainedConfig) -> bool:
    """Whether RoPE takes its frequencies from the batch's highest position."""
    kind = config.rope_parameters["rope_type"]
    return "dynamic" in kind or kind == "longrope"
