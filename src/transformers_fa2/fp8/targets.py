"""The modules of a model that FP8 concerns."""

from typing import Any

from torch import nn

from ..layers.decoder import decoder_of
from ..models import FAMILIES, spec_of
from .linear import Fp8Linear

# Matches a router, the experts and all that they hold, under transformers' names, a checkpoint's and vLLM's.
EXPERTS_PATTERN = r".*\.(gate|experts)(\..*)?$"


def has_experts(model: Any) -> bool:
    """Whether any layer is a mixture of experts. FP8 leaves those and their routers as they are."""
    spec = spec_of(model.config)
    return spec is not None and any(spec.has_experts(module) for module in model.modules())


def attention_modules(model: Any) -> dict[str, nn.Module]:
    """By their names in the decoder."""
    return {f"layers.{index}.self_attn": layer.self_attn for index, layer in enumerate(decoder_of(model).layers)}


def linear_groups(model: Any) -> list[dict[str, nn.Linear]]:
    """The decoder layers' linears by their names in the decoder, in groups that read the same input."""
    spec = spec_of(model.config)
    assert spec is not None
    layer_groups = (
        ("self_attn", spec.qkv_projections),
        ("self_attn", [spec.output_projection]),
        ("mlp", spec.mlp_inputs),
        ("mlp", [spec.mlp_output]),
    )
    decoder = decoder_of(model)
    return [
        {(path := f"layers.{index}.{owner}.{name}"): decoder.get_submodule(path) for name in names}
        for index, layer in enumerate(decoder.layers)
        for owner, names in layer_groups
        if not (owner == "mlp" and spec.has_experts(layer.mlp))
    ]


def unquantized_linears(model: Any) -> dict[str, nn.Linear]:
    """All of `linear_groups`. It raises unless they are stock layers with their weights at hand."""
    config = getattr(model, "config", None)
    if hasattr(model, "peft_config"):
        raise ValueError("The model has PEFT adapters. Merge them first, or add them after quantizing.")
    if spec_of(config) is None:
        raise ValueError(
            f"{type(model).__name__} is none of the supported architectures for FP8: {', '.join(FAMILIES)}."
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
