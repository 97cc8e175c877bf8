"""How far a model can leave the stock forward. Each stage needs the one before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..models import Backbone, FlashAttention2
from ..models.plain import why_not_plain
from ..models.settings import has_moving_frequencies, settings_of
from ..ops.backends import inference_obstacle

# What else decides which kernels a LoRA layer launches.
_LORA_STATE = ("scaling", "_active_adapter", "merged_adapters")
_SCALARS = frozenset({bool, int, float, str})


@dataclass(frozen=True)
class Route:
    """Each reason is None where the stage is on."""

    why_not_chunked: str | None  # our own loop over the layers
    why_not_fused: str | None  # our kernels in place of the layers' code
    why_no_graphs: str | None
    fingerprint: int = 0  # of all that a graph has baked in
    weights: tuple[Tensor, ...] = ()  # kept alive, so that a graph never reads freed memory


def choose_route(backbone: Backbone, attention: type[FlashAttention2], cache_dtype: torch.dtype | None = None) -> Route:
    """For a forward pass without gradients, on the model as it is now."""
    modules = list(backbone.named_modules(prefix=backbone.base_model_prefix))
    if reason := _why_not_chunked(backbone, attention, modules):
        return Route(reason, reason, reason)
    if reason := _why_not_fused(backbone, cache_dtype):
        return Route(None, reason, reason)
    if reason := _why_no_graphs(backbone, modules):
        return Route(None, None, reason)
    return Route(None, None, None, *fingerprint(backbone))


def _why_not_chunked(
    backbone: Backbone, attention: type[FlashAttention2], modules: list[tuple[str, nn.Module]]
) -> str | None:
    if settings_of(backbone).keep_padding:
        return "keep_padding=True"
    for name, module in modules:
        rate = module.p if isinstance(module, nn.Dropout) else module.dropout_p if isinstance(module, attention) else 0
        if module.training and rate:
            return f"{name} has dropout and is in training mode"
    if reason := why_not_plain(modules, attention, called=False):
        return reason
    stock = attention.stock_name("{}DecoderLayer"), attention, attention.stock_name("{}MLP")
    for layer in backbone.layers:
        if (type(layer), type(getattr(layer, "self_attn", None)), type(getattr(layer, "mlp", None))) != stock:
            return "a layer lacks its stock attention or MLP"
    return None


def _why_not_fused(backbone: Backbone, cache_dtype: torch.dtype | None) -> str | None:
    first, weight = backbone.layers[0].self_attn, backbone.embed_tokens.weight
    if {first.attention_dtype(weight.device), cache_dtype or weight.dtype} != {weight.dtype}:
        return "the weights, the autocast and the cache differ in type"
    return inference_obstacle(settings_of(backbone).backend, weight.device, weight.dtype, first.head_dim)


def _why_no_graphs(backbone: Backbone, modules: list[tuple[str, nn.Module]]) -> str | None:
    if not settings_of(backbone).cuda_graphs:
        return "cuda_graphs=False"
    if not backbone.embed_tokens.weight.is_cuda:
        return "the model is not on a GPU"
    for name, module in modules:
        # These may read values back to the host, or keep tensors between calls.
        weight = module._parameters.get("weight")
        if module.__dict__.get("lora_variant") or (weight is not None and type(weight) is not nn.Parameter):
            return f"{name} is quantized, or is a LoRA variant such as DoRA"
    return None


def fingerprint(backbone: Backbone) -> tuple[int, tuple[Tensor, ...]]:
    """A hash of the layers' addresses and settings, and their weights. A graph sees a change of values by itself."""
    facts: list[Any] = []
    weights = []
    for module in _captured_modules(backbone):
        state = module.__dict__
        facts += type(module), *(item for item in state.items() if type(item[1]) in _SCALARS and item[0] != "training")
        if "merged_adapters" in state:
            facts += (repr(state.get(name)) for name in _LORA_STATE)
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if weight is not None:
                facts += weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
                weights.append(weight.data)
    return hash((backbone.config.num_hidden_layers, *facts)), tuple(weights)


def _captured_modules(backbone: Backbone) -> Iterator[nn.Module]:
    for name, child in backbone.named_children():
        if name != "rotary_emb" or not has_moving_frequencies(backbone.config):
            yield from child.modules()
