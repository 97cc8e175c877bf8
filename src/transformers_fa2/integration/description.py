"""Say what runs for a model."""

from collections.abc import Iterator

import torch
from torch import nn

from ..fp8 import Fp8Linear
from ..generation import Fingerprint, choose_route, graphs_of
from ..models import Backbone, FlashAttention2
from ..models.attention import fp8_cache_scales
from ..models.lora import is_lora, why_peft_runs
from ..models.settings import is_flash, settings_of
from ..ops.attention import Traits, explain
from ..ops.availability import HALF_TYPES, BackendUnavailableError
from ..ops.fp8 import has_fp8_tensor_cores
from ..ops.fusing import can_fuse
from .backbone import why_rows
from .heads import why_no_fused_loss, why_stock_head
from .patching import supported_backbones
from .swapping import sync_classes


def describe(model: nn.Module) -> str:
    """What runs for prefill, backward and decode on the model's present device and type, and why a faster path is off.

    Call it under the autocast that the model will run in.
    """
    return "\n".join(line for found in supported_backbones(model) for line in _lines(model, *found))


def _lines(model: nn.Module, backbone: Backbone, attention: type[FlashAttention2]) -> Iterator[str]:
    config = backbone.config
    if not is_flash(config):
        yield f"{type(backbone).__name__}: stock {config._attn_implementation} attention; `patch(model)` switches it"
        return
    sync_classes(backbone, attention)
    module = next(module for module in backbone.modules() if isinstance(module, attention))
    hook = getattr(module, "_hf_hook", None)  # an offloaded module's weights are on the meta device
    device = torch.empty(0, device=getattr(hook, "execution_device", None) or next(module.parameters()).device).device
    dtype = module.attention_dtype(device)
    backend = settings_of(backbone).backend
    yield f"{type(backbone).__name__}: {attention.__name__} on {device} in {dtype}, backend={backend!r}"

    yield from _fp8_lines(backbone, module, device, dtype)
    reason = why_rows(backbone)
    yield f"  layers: keep their padding, because {reason}" if reason else "  layers: run on real tokens only"
    yield from _training_lines(model, backbone, attention, device, dtype)
    group = getattr(module, "num_key_value_groups", 1)
    for phase in ("prefill", "backward"):
        training = phase == "backward"
        for layout, packed in (("unpadded", False), ("padded or packed", True)):
            traits = Traits(device, dtype, module.head_dim, group, packed, training and module.dropout_p > 0, training)
            try:
                runs, reason = explain(backend, traits)
            except BackendUnavailableError as error:
                runs, reason = f"raises: {error}", None
            yield f"  {phase}, {layout}: {runs}" + (f"; not triton: {reason}" if reason else "")
    yield from _generation_lines(backbone, attention)


def _fp8_lines(backbone: Backbone, attention: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    if linear := next((module for module in backbone.modules() if isinstance(module, Fp8Linear)), None):
        inputs = "a scale a token" if linear.input_scale is None else "static scales"
        is_fast = has_fp8_tensor_cores(device) and dtype in HALF_TYPES
        how = "multiplied on the FP8 units" if is_fast else "expanded for each use, with no FP8 units for this type"
        yield f"  FP8 weights: {how}; inputs have {inputs}"
    if scales := fp8_cache_scales(attention):
        yield "  FP8 cache: " + ("a scale for each token's head" if scales[0] is None else "static scales")


def _training_lines(
    model: nn.Module, backbone: Backbone, attention: type[FlashAttention2], device: torch.device, dtype: torch.dtype
) -> Iterator[str]:
    settings = settings_of(backbone)
    try:
        is_fused = can_fuse(settings.backend, torch.empty(1, device=device, dtype=dtype))
    except BackendUnavailableError:
        is_fused = False  # the lines on attention tell why
    yield "  norms, RoPE, activation and loss: " + ("fused Triton kernels, in plain modules" if is_fused else "torch")
    if reasons := [why_peft_runs(it, device, dtype, settings.backend) for it in backbone.modules() if is_lora(it)]:
        reason = next(filter(None, reasons), None)
        yield f"  LoRA: PEFT's own forward, because {reason}" if reason else "  LoRA: two 16-bit products a layer"
    for owner in model.modules():
        if isinstance(owner, attention.stock_name("{}ForCausalLM")) and owner.base_model is backbone:
            reason = why_stock_head(owner, attention)
            yield f"  head: sees the padding, because {reason}" if reason else "  head: skips the padding"
            reason = why_no_fused_loss(owner, attention) if settings.fused_loss else "fused_loss=False"
            yield "  loss without the whole logits: " + (f"off, because {reason}" if reason else "on, in training mode")


def _generation_lines(backbone: Backbone, attention: type[FlashAttention2]) -> Iterator[str]:
    try:
        route = choose_route(backbone, attention)
    except BackendUnavailableError as error:
        yield f"  decode: raises: {error}"
        return
    stages = {
        "prefill in chunks": route.why_not_chunked,
        "decode on fused Triton layers": route.why_not_fused,
        "decode as a CUDA graph": route.why_no_graphs or Fingerprint(backbone).obstacle,
    }
    for stage, reason in stages.items():
        yield f"  generate, {stage}: " + (f"off, because {reason}" if reason else "on")
    yield f"  graphs held: {len(graphs_of(backbone))}"
