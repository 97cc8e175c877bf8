"""Published models' dimensions, for timing with random weights."""

import copy
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from ...attention.settings import FLASH_ATTENTION_2, is_flash
from ..common import load_model


def _layers(count: int, hidden_size: int, intermediate_size: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {
        "num_hidden_layers": count,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_GEMMA_3_4B = _layers(34, 2560, 10240, 8, 4) | {"sliding_window": 1024}
_GEMMA_3_VISION = _layers(27, 1152, 4304, 16, 16) | {"image_size": 896, "patch_size": 14, "vision_use_head": False}
# Changes to each architecture's default config.
GEOMETRIES: dict[str, dict[str, Any]] = {
    "mistral-7b": {"model_type": "mistral", "sliding_window": None, "max_position_embeddings": 32768},
    "llama-2-7b": {"model_type": "llama", "max_position_embeddings": 4096},
    "llama-3.2-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
    },
    "llama-13b": {
        "model_type": "llama",
        "hidden_size": 5120,
        "intermediate_size": 13824,
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
        "max_position_embeddings": 4096,
    },
    "persimmon-8b": {"model_type": "persimmon"},
    "phi-2": {
        "model_type": "phi",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 32,
        "partial_rotary_factor": 0.4,
    },
    "phi-3-mini": {"model_type": "phi3", "sliding_window": 2047},
    "qwen2.5-7b": {"model_type": "qwen2", **_layers(28, 3584, 18944, 28, 4), "vocab_size": 152064},
    "qwen3-0.6b": {"model_type": "qwen3", **_layers(28, 1024, 3072, 16, 8), "tie_word_embeddings": True},
    "qwen3-8b": {"model_type": "qwen3", **_layers(36, 4096, 12288, 32, 8)},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    "gemma-2-9b": {"model_type": "gemma2", **_layers(42, 3584, 14336, 16, 8)},
    "gemma-3-4b": {"model_type": "gemma3", "text_config": _GEMMA_3_4B, "vision_config": _GEMMA_3_VISION},
    "gemma-3-4b-text": {"model_type": "gemma3_text", **_GEMMA_3_4B},
    "olmo-2-7b": {"model_type": "olmo2", "vocab_size": 100352},
    "smollm2-135m": {
        "model_type": "llama",
        **_layers(30, 576, 1536, 9, 3),
        "vocab_size": 49152,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    },
    "smollm3-3b": {"model_type": "smollm3"},
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A model and its rows' real tokens: log-normal lengths for a GPU, and a smaller batch, half padding, for a CPU.
FINETUNING_BATCHES = {
    "cuda": ("mistral-7b", (1972, 378, 69, 821, 185, 139, 708, 1047)),
    "cpu": (SMOLLM2, (256, 192, 160, 128, 112, 80, 64, 32)),
}
MODEL_HELP = f"A name on the Hub, a folder, or a geometry to fill with random weights: {', '.join(GEOMETRIES)}."
ModelOption = Annotated[str | None, typer.Option("--model", help=MODEL_HELP)]
LengthsOption = Annotated[
    list[int] | None, typer.Option("--length", min=1, help="A row's real tokens. Give it once for each row.")
]


def padded_batch(model: Any, lengths: list[int]) -> dict[str, Tensor]:
    """Random tokens, the same for every model of one vocabulary, padded on the right."""
    seeded = torch.Generator().manual_seed(0)
    input_ids = torch.randint(model.config.get_text_config().vocab_size, (len(lengths), max(lengths)), generator=seeded)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": input_ids.to(model.device), "attention_mask": mask.to(model.device)}


def use_flash(model: Any, flash: bool) -> None:
    """Ours and stock's default take turns on the same weights. That is `sdpa` wherever the model has it."""
    if flash != is_flash(model.config):
        model.set_attn_implementation(FLASH_ATTENTION_2 if flash else model.get_correct_attn_implementation(None))


def build_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    if name not in GEOMETRIES:
        return load_model(name, device, dtype)
    return random_model(AutoConfig.for_model(**copy.deepcopy(GEOMETRIES[name])), device, dtype)


def random_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=FLASH_ATTENTION_2).eval()


def with_bitsandbytes(model: Any, **settings: Any) -> Any:
    """A second model with the same attention, loaded from this one's weights under a `BitsAndBytesConfig`."""
    return type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=model.state_dict(),
        quantization_config=BitsAndBytesConfig(**settings),
        attn_implementation=model.config._attn_implementation,
        device_map=model.device,
        dtype=model.dtype,
        use_kernels=False,
    )
