"""How far a model can leave the stock forward. Each stage needs the one before it."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..models import Backbone, FlashAttention2
from ..models.attention import fp8_cache_scales
from ..models.classes import stock_class_of
from ..models.plain import Obstacle, why_not_plain
from ..models.settings import settings_of
from ..ops.availability import HALF_TYPES, inference_obstacle
from ..ops.fp8 import FP8, has_fp8_tensor_cores

logger = logging.getLogger(__name__)

ONE_HALF_TYPE = 'Load the whole model with dtype="bfloat16" or "float16", and use that type for the inputs and cache.'


@dataclass(frozen=True)
class Route:
    """Each obstacle is None where the stage is on."""

    why_not_chunked: Obstacle | None  # our own loop over the layers
    why_not_fused: Obstacle | None  # our kernels in place of the layers' code
    why_no_graphs: Obstacle | None


def choose_route(backbone: Backbone, attention: type[FlashAttention2], cache_dtype: torch.dtype | None = None) -> Route:
    """For a forward pass without gradients, on the model as it is now."""
    modules = list(backbone.named_modules(prefix=backbone.base_model_prefix))
    if obstacle := _why_not_chunked(backbone, attention, modules):
        return Route(obstacle, obstacle, obstacle)
    if obstacle := _why_not_fused(backbone, modules, cache_dtype):
        return Route(None, obstacle, obstacle)
    return Route(None, None, _why_no_graphs(backbone, modules))


def report_lost_graphs(backbone: Backbone, obstacle: Obstacle | None) -> None:
    """Log once for each obstacle that `generate` on a GPU is slow, unless the user's own settings rule graphs out."""
    settings = settings_of(backbone)
    wants_graphs = settings.cuda_graphs and settings.backend in ("auto", "triton")
    if obstacle is not None and obstacle.remedy is not None and wants_graphs and _is_on_a_gpu(backbone):
        _log_once(obstacle)


def _is_on_a_gpu(backbone: Backbone) -> bool:
    return any(parameter.is_cuda for parameter in backbone.parameters())


@functools.cache
def _log_once(obstacle: Obstacle) -> None:
    logger.warning("generate runs without CUDA graphs, and so much slower, because %s. %s", *obstacle)


def attention_by_layer(backbone: Backbone) -> list[tuple[int, Any]]:
    """The attention modules that a forward pass runs, each with its `layer_idx`, which is its place in a cache."""
    layers = list(backbone.layers)[: backbone.config.num_hidden_layers]
    modules = (getattr(layer, "self_attn", None) for layer in layers)
    return [(module.layer_idx, module) for module in modules if module is not None and hasattr(module, "layer_idx")]


def why_no_flash_cache(backbone: Backbone) -> Obstacle | None:
    """Deleting or repeating layers can leave them without a place of their own in a cache of the config's size."""
    indices, count = [index for index, _ in attention_by_layer(backbone)], backbone.config.num_hidden_layers
    if len(set(indices).intersection(range(count))) == len(indices):
        return None
    return Obstacle(
        f"the layers' layer_idx are {indices}, and not distinct numbers below num_hidden_layers={count}",
        "Number each layer's self_attn.layer_idx from 0.",
    )


def _why_not_chunked(
    backbone: Backbone, attention: type[FlashAttention2], modules: list[tuple[str, nn.Module]]
) -> Obstacle | None:
    if settings_of(backbone).keep_padding:
        return Obstacle("keep_padding=True")
    for name, module in modules:
        rate = module.p if isinstance(module, nn.Dropout) else module.dropout_p if isinstance(module, attention) else 0
        if module.training and rate:
            return Obstacle(f"{name} has dropout and is in training mode", "Call model.eval() first.")
    if obstacle := why_not_plain(modules, bypassed_on=backbone.device):
        return obstacle
    stock = attention.stock_name("{}DecoderLayer"), attention.stock_class, attention.stock_name("{}MLP")
    for layer in backbone.layers:
        parts = layer, getattr(layer, "self_attn", None), getattr(layer, "mlp", None)
        if tuple(map(stock_class_of, parts)) != stock:
            return Obstacle("a layer lacks its stock attention or MLP", "Restore that part, or delete the whole layer.")
    return why_no_flash_cache(backbone)


def _why_not_fused(
    backbone: Backbone, modules: list[tuple[str, nn.Module]], cache_dtype: torch.dtype | None
) -> Obstacle | None:
    first, weight = backbone.layers[0].self_attn, backbone.embed_tokens.weight
    if (cache_dtype == FP8 or fp8_cache_scales(first)) and weight.is_cuda and not has_fp8_tensor_cores(weight.device):
        return Obstacle("the cache is in FP8, and the GPU has no FP8 units", "Keep the cache in 16 bits.")
    if first.attention_dtype(weight.device) != weight.dtype or cache_dtype not in (None, FP8, weight.dtype):
        return Obstacle("the weights, the autocast and the cache differ in type", ONE_HALF_TYPE)
    for name, module in modules:
        own = module._parameters.get("weight")
        if type(own) is nn.Parameter and own.dtype not in (FP8, weight.dtype) and ".lora_" not in name:
            return Obstacle(f"{name} is in {own.dtype}, and the embedding in {weight.dtype}", ONE_HALF_TYPE)
    if reason := inference_obstacle(settings_of(backbone).backend, weight.device, weight.dtype, first.head_dim):
        # For a 16-bit model, `inference_obstacle` has logged the reason itself.
        is_16_bit = weight.dtype in HALF_TYPES
        return Obstacle(f"the triton back end is off: {reason}", None if is_16_bit else ONE_HALF_TYPE)
    return None


def _why_no_graphs(backbone: Backbone, modules: list[tuple[str, nn.Module]]) -> Obstacle | None:
    if not settings_of(backbone).cuda_graphs:
        return Obstacle("cuda_graphs=False")
    if not backbone.embed_tokens.weight.is_cuda:
        return Obstacle("the model is not on a GPU")
    if torch.cuda.get_allocator_backend() != "native":
        return Obstacle("the CUDA allocator has no private pools", "Remove `backend` from PYTORCH_CUDA_ALLOC_CONF.")
    for name, module in modules:
        # These may read values back to the host, or keep tensors between calls.
        weight = module._parameters.get("weight")
        if module.__dict__.get("lora_variant"):
            return Obstacle(f"{name} is a LoRA variant such as DoRA", "Call merge_and_unload() first.")
        if weight is not None and type(weight) is not nn.Parameter:
            return Obstacle(f"{name} is quantized by another library", "Load it in 16 bits, or use fp8.quantize.")
    return None
