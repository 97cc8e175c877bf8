"""The modules of a model that FP8 concerns."""

from typing import Any

from torch import nn

from ..models import ATTENTION_CLASSES
from .linear import Fp8Linear


def attention_modules(model: Any) -> dict[str, nn.Module]:
    """By their names in the decoder."""
    return {f"layers.{index}.self_attn": layer.self_attn for index, layer in enumerate(model.base_model.layers)}


def linear_groups(model: Any) -> list[dict[str, nn.Linear]]:
    """The decoder layers' linears by their names in the decoder, in groups that read the same input."""
    attention = ATTENTION_CLASSES[model.config.model_type]
    parts = attention.layer_parts
    layer_groups = (
        ("self_attn", attention.input_projections),
        ("self_attn", [attention.output_projection]),
        ("mlp", parts.mlp_inputs),
        ("mlp", [parts.mlp_output]),
    )
    backbone = model.base_model
    return [
        {(path := f"layers.{index}.{owner}.{name}"): backbone.get_submodule(path) for name in names}
        for index in range(len(backbone.layers))
        for owner, names in layer_groups
    ]


def unquantized_linears(model: Any) -> dict[str, nn.Linear]:
    """All of `linear_groups`. It raises unless they are stock layers with their weights at hand."""
    config = getattr(model, "config", None)
    if hasattr(model, "peft_config"):
        raise ValueError("The model has PEFT adapters. Merge them first, or add them after quantizing.")
    if getattr(config, "model_type", None) not in ATTENTION_CLASSES:
        raise ValueError(
            f"{type(model).__name__} is none of the supported architectures: {', '.join(ATTENTION_CLASSES)}."
        )
    linears = {name: linear for group in linear_groups(model) for name, linear in group.items()}
    for name, linear in linears.items():
        if isinstance(linear, Fp8Linear) or getattr(config, "quantization_config", None):
            raise ValueError("The model is quantized already.")
        if type(linear) is not nn.Linear or type(linear.weight) is not nn.Parameter:
            raise ValueError(f"{name} is a {type(linear).__name__} that is wrapped or sharded, not a plain nn.Linear.")
        if linear.weight.is_meta:
            raise ValueError(f"{name} is offloaded. Load the whole model, on the CPU if it does not fit the GPU.")
    return linears
