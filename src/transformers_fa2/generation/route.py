"""How far a model can leave the stock forward. Each stage needs the one before it."""

from dataclasses import dataclass

import torch
from torch import nn

from ..models import Backbone, FlashAttention2
from ..models.attention import fp8_cache_scales
from ..models.classes import stock_class_of
from ..models.plain import why_not_plain
from ..models.settings import settings_of
from ..ops.backends import inference_obstacle
from ..ops.fp8 import FP8, has_fp8_units


@dataclass(frozen=True)
class Route:
    """Each reason is None where the stage is on."""

    why_not_chunked: str | None  # our own loop over the layers
    why_not_fused: str | None  # our kernels in place of the layers' code
    why_no_graphs: str | None


def choose_route(backbone: Backbone, attention: type[FlashAttention2], cache_dtype: torch.dtype | None = None) -> Route:
    """For a forward pass without gradients, on the model as it is now."""
    modules = list(backbone.named_modules(prefix=backbone.base_model_prefix))
    if reason := _why_not_chunked(backbone, attention, modules):
        return Route(reason, reason, reason)
    if reason := _why_not_fused(backbone, modules, cache_dtype):
        return Route(None, reason, reason)
    return Route(None, None, _why_no_graphs(backbone, modules))


def _why_not_chunked(
    backbone: Backbone, attention: type[FlashAttention2], modules: list[tuple[str, nn.Module]]
) -> str | None:
    if settings_of(backbone).keep_padding:
        return "keep_padding=True"
    for name, module in modules:
        rate = module.p if isinstance(module, nn.Dropout) else module.dropout_p if isinstance(module, attention) else 0
        if module.training and rate:
            return f"{name} has dropout and is in training mode"
    if reason := why_not_plain(modules, called=False):
        return reason
    stock = attention.stock_name("{}DecoderLayer"), attention.stock_class, attention.stock_name("{}MLP")
    for layer in backbone.layers:
        parts = layer, getattr(layer, "self_attn", None), getattr(layer, "mlp", None)
        if tuple(map(stock_class_of, parts)) != stock:
            return "a layer lacks its stock attention or MLP"
    return None


def _why_not_fused(
    backbone: Backbone, modules: list[tuple[str, nn.Module]], cache_dtype: torch.dtype | None
) -> str | None:
    first, weight = backbone.layers[0].self_attn, backbone.embed_tokens.weight
    if (cache_dtype == FP8 or fp8_cache_scales(first)) and weight.is_cuda and not has_fp8_units(weight.device):
        return "the cache is in FP8, and the GPU has no FP8 units"
    if first.attention_dtype(weight.device) != weight.dtype or cache_dtype not in (None, FP8, weight.dtype):
        return "the weights, the autocast and the cache differ in type"
    for name, module in modules:
        own = module._parameters.get("weight")
        if type(own) is nn.Parameter and own.dtype not in (FP8, weight.dtype) and ".lora_" not in name:
            return f"{name} is in {own.dtype}, and the embedding in {weight.dtype}"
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
