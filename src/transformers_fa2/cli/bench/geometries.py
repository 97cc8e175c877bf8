"""Published models' dimensions, for timing with random weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ...models.settings import FLASH_ATTENTION_2, is_flash
from ..common import load_model

# Changes to each architecture's default config.
GEOMETRIES: dict[str, dict[str, Any]] = {
    "mistral-7b": {"model_type": "mistral", "sliding_window": None, "max_position_embeddings": 32768},
    "llama-2-7b": {"model_type": "llama", "max_position_embeddings": 4096},
    "persimmon-8b": {"model_type": "persimmon"},
    "phi-2": {
        "model_type": "phi",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 32,
        "partial_rotary_factor": 0.4,
    },
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = f"A name on the Hub, a folder, or a geometry to fill with random weights: {', '.join(GEOMETRIES)}."


def use_flash(model: Any, flash: bool) -> None:
    """Ours and stock `sdpa` take turns on the same weights."""
    if flash != is_flash(model.config):
        model.set_attn_implementation(FLASH_ATTENTION_2 if flash else "sdpa")


def build_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    if name not in GEOMETRIES:
        return load_model(name, device, dtype)
    with device:
        config = AutoConfig.for_model(**GEOMETRIES[name])
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=FLASH_ATTENTION_2).eval()
