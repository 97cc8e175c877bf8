"""The one decision on which fast paths a family's model may use. `describe` prints the same decision."""

import enum
import itertools
import sys
from typing import Any

import torch
from torch import nn
from transformers.loss import loss_utils
from transformers.utils import logging

from ..attention.function import attention_dtype, is_attention_replaced
from ..attention.settings import has_dynamic_rope, settings_of
from ..layers.attention import fp8_cache_scales, has_stock_rope
from ..layers.bitsandbytes import why_not_captured
from ..layers.experts import as_experts
from ..layers.lora import is_lora
from ..layers.spec import Decoder, DecoderSpec, Window
from ..layers.user_code import (
    RESTORE_THE_CODE,
    Obstacle,
    find_user_code,
    has_class_forward,
    has_hooks,
    has_library_forward,
    is_library_code,
    why_not_replaceable,
)
from ..ops.availability import HALF_TYPES, inference_obstacle
from ..ops.fp8 import FP8, has_fp8_tensor_cores
from ..ops.graph_capture import Arena

logger = logging.get_logger(__name__)

ONE_HALF_TYPE = 'Load the whole model with dtype="bfloat16" or "float16", and use that type for the inputs and cache.'


class FastPath(enum.Enum):
    """Each value is the name that `describe` prints."""

    SKIP_PADDING = "layers run on real tokens only"
    HEAD_SKIPS_PADDING = "head skips the padding"
    FUSED_LOSS = "loss without the whole logits"
    FLASH_CACHE = "generate, on a FlashCache"
    CHUNKED_PREFILL = "generate, prefill in chunks"
    FUSED_DECODER = "generate, decode on fused Triton layers"
    CUDA_GRAPHS = "generate, decode as a CUDA graph"


# These paths are the `ModelRunner`'s, and each needs the one before it.
RUNNER_PATHS = FastPath.CHUNKED_PREFILL, FastPath.FUSED_DECODER, FastPath.CUDA_GRAPHS
Decision = dict[FastPath, Obstacle | None]


def decide(
    decoder: Decoder, spec: DecoderSpec, *paths: FastPath, head: Any = None, cache_dtype: torch.dtype | None = None
) -> Decision:
    """What stands in the way of each of `paths` for the model as it is now, or None where the path is on.

    Args:
        paths: Those of the runner are asked for together, as `RUNNER_PATHS`.
        head: The language model that holds the decoder, for the two paths of its head.
        cache_dtype: The type that the cache stores, if that is known.
    """
    decision: Decision = {}
    for path in paths:
        if path is FastPath.SKIP_PADDING:
            obstacle = _why_padding_is_kept(decoder, spec)
        elif path is FastPath.HEAD_SKIPS_PADDING:
            obstacle = _why_stock_head(decoder, spec, head)
        elif path is FastPath.FUSED_LOSS:
            obstacle = _why_no_fused_loss(decoder, spec, head)
        elif path is FastPath.FLASH_CACHE:
            obstacle = _why_no_flash_cache(decoder, spec)
        elif path is FastPath.CHUNKED_PREFILL:
            modules = list(decoder.named_modules(prefix=decoder.base_model_prefix))
            obstacle = _why_not_chunked(decoder, spec, modules)
        elif path is FastPath.FUSED_DECODER:
            obstacle = decision[FastPath.CHUNKED_PREFILL] or _why_not_fused(decoder, spec, modules, cache_dtype)
            if obstacle and has_dynamic_rope(decoder.config):
                # Stock's layers would give each chunk its own frequencies.
                decision[FastPath.CHUNKED_PREFILL] = obstacle
        else:
            obstacle = decision[FastPath.FUSED_DECODER] or _why_no_graphs(decoder, spec, modules)
        decision[path] = obstacle
    return decision


def report_lost_graphs(decoder: Decoder, obstacle: Obstacle | None) -> None:
    """Log once for each obstacle that `generate` on a GPU is slow, unless the user's own settings rule graphs out."""
    settings = settings_of(decoder)
    wants_graphs = settings.cuda_graphs and settings.backend in ("auto", "triton")
    if obstacle is not None and obstacle.remedy is not None and wants_graphs and _is_on_a_gpu(decoder):
        logger.warning_once("generate runs without CUDA graphs, and so much slower, because %s. %s", *obstacle)


def _is_on_a_gpu(decoder: Decoder) -> bool:
    return any(parameter.is_cuda for parameter in decoder.parameters())


def attention_modules(decoder: Decoder) -> list[Any]:
    """Those that a forward pass runs, and that have a place in a cache."""
    layers = itertools.islice(decoder.layers, decoder.config.num_hidden_layers)
    return [module for layer in layers if hasattr(module := getattr(layer, "self_attn", None), "layer_idx")]


def why_layers_do_not_fit_a_cache(decoder: Decoder, spec: DecoderSpec) -> Obstacle | None:
    """Deleting or repeating layers can leave them without a place of their own in a cache of the config's size."""
    indices, count = [module.layer_idx for module in attention_modules(decoder)], decoder.config.num_hidden_layers
    remedy = "Number each layer's self_attn.layer_idx from 0."
    if len(set(indices).intersection(range(count))) != len(indices):
        return Obstacle(
            f"the layers' layer_idx are {indices}, and not distinct numbers below num_hidden_layers={count}", remedy
        )
    if spec.window is Window.BY_LAYER_TYPE:  # stock's loop goes by a layer's place, and a cache by its number
        layer_types = decoder.config.layer_types
        if [layer_types[index] for index in indices] != list(layer_types[: len(indices)]):
            return Obstacle(f"the layers' layer_idx are {indices}, which do not match the config's layer_types", remedy)
    return None


def _why_code_is_replaced(decoder: Decoder, spec: DecoderSpec) -> Obstacle | None:
    """Only our attention class, our function and our mask know of flat tokens and of pages."""
    stock = spec.attention.stock_class
    if option := spec.uncovered_option(decoder.config):
        return Obstacle(f"the config sets {option}, which only stock's layers implement")
    if is_attention_replaced():
        return Obstacle("another attention function has been installed", RESTORE_THE_CODE)
    if not (has_library_forward(stock) and has_stock_rope(stock)):
        return Obstacle(f"the forward of {stock.__name__}, or its RoPE function, has been replaced", RESTORE_THE_CODE)
    for name in ("create_causal_mask", "create_sliding_window_causal_mask"):
        if not is_library_code(vars(sys.modules[stock.__module__]).get(name)):
            return Obstacle(f"{name} has been replaced", RESTORE_THE_CODE)
    for module in attention_modules(decoder):
        if not (isinstance(module, spec.attention) and has_class_forward(module)):
            return Obstacle(f"the attention of layer {module.layer_idx} has a forward of its own", RESTORE_THE_CODE)
    return None


def _why_padding_is_kept(decoder: Decoder, spec: DecoderSpec) -> Obstacle | None:
    keep_padding = settings_of(decoder).keep_padding
    obstacle = Obstacle("keep_padding=True") if keep_padding else _why_code_is_replaced(decoder, spec)
    if obstacle or keep_padding is not None:
        return obstacle
    if not is_library_code(type(decoder).forward):
        return Obstacle(f"{type(decoder).__name__} has a forward of its own")
    # The embedding always sees rows.
    modules = (entry for entry in decoder.named_modules() if entry[0].partition(".")[0] not in ("", "embed_tokens"))
    return find_user_code(modules, spec.known_classes)


def _why_stock_head(decoder: Decoder, spec: DecoderSpec, head: Any) -> Obstacle | None:
    """Why the head must see `(batch, length)`, and feed the model's `loss_function`."""
    if settings_of(decoder).keep_padding:
        return Obstacle("keep_padding=True")
    if spec.uncovered_option(decoder.config):
        return _why_code_is_replaced(decoder, spec)
    around = (spec.multimodal.model,) if spec.multimodal else ()
    if not all(is_library_code(cls.forward) for cls in (*spec.causal_lms, *around, type(decoder))):
        return Obstacle("the model has a forward of its own")
    holders = (decoder, head.base_model) if isinstance(head.base_model, around) else (decoder,)
    if has_hooks(head.base_model) or any(has_hooks(it) or not has_class_forward(it) for it in holders):
        return Obstacle("the decoder has a hook")
    if head.loss_function is not loss_utils.ForCausalLMLoss or not is_library_code(loss_utils.fixed_cross_entropy):
        return Obstacle("the model has a loss function of its own")
    return find_user_code(head.lm_head.named_modules(prefix="lm_head"))


def _why_no_fused_loss(decoder: Decoder, spec: DecoderSpec, head: Any) -> Obstacle | None:
    if not settings_of(decoder).fused_loss:
        return Obstacle("fused_loss=False")
    device = getattr(getattr(decoder, spec.final_norm), "weight", head).device
    return _why_stock_head(decoder, spec, head) or why_not_replaceable(head.lm_head, "lm_head", device)


def _why_no_flash_cache(decoder: Decoder, spec: DecoderSpec) -> Obstacle | None:
    """A user's code that is handed the cache may edit or replace it, and expects stock's."""
    modules = [(decoder.base_model_prefix, decoder)]
    for index, layer in decoder.layers._modules.items():
        modules += (f"layers.{index}", layer), (f"layers.{index}.self_attn", layer._modules.get("self_attn", layer))
    return (
        _why_code_is_replaced(decoder, spec)
        or find_user_code(modules, spec.known_classes)
        or why_layers_do_not_fit_a_cache(decoder, spec)
    )


def _why_not_chunked(decoder: Decoder, spec: DecoderSpec, modules: list[tuple[str, Any]]) -> Obstacle | None:
    if settings_of(decoder).keep_padding:
        return Obstacle("keep_padding=True")
    for name, module in modules:
        if module.training and _noise_of(module, spec) and ".lora_dropout." not in name:
            return _has_dropout(name)
    obstacle = _why_code_is_replaced(decoder, spec) or find_user_code(modules, spec.known_classes, decoder.device)
    return obstacle or why_layers_do_not_fit_a_cache(decoder, spec)


def _has_dropout(name: str) -> Obstacle:
    return Obstacle(f"{name} has dropout and is in training mode", "Call model.eval() first.")


def _noise_of(module: Any, spec: DecoderSpec) -> float:
    """The module's rate of dropout, or the jitter of its router."""
    if isinstance(module, nn.Dropout):
        return module.p
    return module.dropout_p if type(module) is spec.attention else module.__dict__.get("jitter_noise", 0)


def _why_layers_differ_from_the_spec(decoder: Decoder, spec: DecoderSpec) -> Obstacle | None:
    parts = spec.layer_parts
    for layer in decoder.layers:
        attention, mlp = layer._modules.get("self_attn"), layer._modules.get("mlp")
        has_mlp = spec.has_experts(mlp) or (spec.mlp is not None and isinstance(mlp, spec.mlp.stock_class))
        if not (type(layer) is spec.layer and type(attention) is spec.attention and has_mlp):
            return Obstacle("a layer lacks its stock attention or MLP", "Restore that part, or delete the whole layer.")
        for name, module in (*layer._modules.items(), *attention._modules.items(), *mlp._modules.items()):
            if name not in parts and not isinstance(module, nn.Dropout):
                return Obstacle(f"a layer has a module {name}, which the family's spec does not name", "Remove it.")
    return None


def _why_not_fused(
    decoder: Decoder, spec: DecoderSpec, modules: list[tuple[str, Any]], cache_dtype: torch.dtype | None
) -> Obstacle | None:
    if obstacle := _why_layers_differ_from_the_spec(decoder, spec):
        return obstacle
    first, weight = decoder.layers[0].self_attn, decoder.embed_tokens.weight
    if (cache_dtype == FP8 or fp8_cache_scales(first)) and weight.is_cuda and not has_fp8_tensor_cores(weight.device):
        return Obstacle("the cache is in FP8, and the GPU has no FP8 tensor cores", "Keep the cache in 16 bits.")
    if attention_dtype(first, weight.device) != weight.dtype or cache_dtype not in (None, FP8, weight.dtype):
        return Obstacle("the weights, the autocast and the cache differ in type", ONE_HALF_TYPE)
    for name, module in modules:
        own = module._parameters.get("weight")
        if type(own) is nn.Parameter and own.dtype not in (FP8, weight.dtype) and ".lora_" not in name:
            return Obstacle(f"{name} is in {own.dtype}, and the embedding in {weight.dtype}", ONE_HALF_TYPE)
    if reason := inference_obstacle(settings_of(decoder).backend, weight.device, weight.dtype, first.head_dim):
        # For a 16-bit model, `inference_obstacle` has logged the reason itself.
        return Obstacle(f"the triton back end is off: {reason}", None if weight.dtype in HALF_TYPES else ONE_HALF_TYPE)
    return None


def _why_no_graphs(decoder: Decoder, spec: DecoderSpec, modules: list[tuple[str, Any]]) -> Obstacle | None:
    if not settings_of(decoder).cuda_graphs:
        return Obstacle("cuda_graphs=False")
    if not Arena.serves(decoder.embed_tokens.weight.device):
        return Obstacle("the model is not on a GPU")
    if torch.cuda.get_allocator_backend() != "native":
        return Obstacle("the CUDA allocator has no private pools", "Remove `backend` from PYTORCH_CUDA_ALLOC_CONF.")
    from .fused_modules import calls_torch_dropout

    for name, module in modules:
        if is_lora(module) and calls_torch_dropout(module, decoder.embed_tokens.weight):
            return _has_dropout(name)
        # These may read values back to the host, or keep tensors between calls.
        weight = module._parameters.get("weight")
        if module.__dict__.get("lora_variant"):
            return Obstacle(f"{name} is a LoRA variant such as DoRA", "Call merge_and_unload() first.")
        if weight is not None and type(weight) is not nn.Parameter and (obstacle := why_not_captured(name, module)):
            return obstacle
        if (
            spec.experts
            and spec.has_experts(module)
            and not as_experts(spec.experts, module, decoder.embed_tokens.weight)
        ):
            return Obstacle(
                f"{name} has adapters on its experts, or experts that our kernels do not compute",
                "Call merge_and_unload() first, and keep the default experts_implementation.",
            )
    return None
