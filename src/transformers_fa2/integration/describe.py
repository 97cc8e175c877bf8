"""Say what runs for a model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..attention.function import attention_dtype, is_attention_replaced
from ..attention.settings import is_flash, settings_of
from ..fp8 import Fp8Linear
from ..fp8.targets import has_experts
from ..layers.attention import fp8_cache_scales
from ..layers.decoder import decoder_of
from ..layers.lora import is_lora, why_peft_runs
from ..layers.spec import Decoder, DecoderSpec
from ..ops.attention import CallKind, explain
from ..ops.availability import HALF_TYPES, BackendUnavailableError
from ..ops.fp8 import has_fp8_tensor_cores
from ..ops.fusing import can_fuse
from ..runtime.cuda_graphs import graphs_of
from ..runtime.graph_key import GraphKey
from ..runtime.support import FastPath, decide
from .patch import flash_capable_modules
from .swapping import decoders, sync_classes

_HEAD_PATHS = FastPath.HEAD_SKIPS_PADDING, FastPath.FUSED_LOSS


def describe(model: nn.Module) -> str:
    """What runs for each kind of attention layer on the model's present device and type, and which fast paths are on.

    Call it under the autocast that the model will run in.
    """
    sync_classes(model)
    modules, specs = flash_capable_modules(model), dict(decoders(model))
    layers: dict[Any, list[Any]] = {}
    for module, owner in modules:
        if "Attention" in type(module).__name__ and not any("config" in vars(child) for child in module.children()):
            layers.setdefault(owner, []).append(module)
    lines: list[str] = []
    for owner, attentions in (layers or {modules[0][1]: []}).items():
        if not attentions or not is_flash(attentions[0].config):
            implementation = (attentions or [owner])[0].config._attn_implementation
            lines.append(f"{type(owner).__name__}: stock {implementation} attention; `patch(model)` switches it")
            continue
        for block in dict.fromkeys(tuple(_attention_lines(owner, module)) for module in attentions):
            lines += block
        if owner in specs:
            lines += _family_lines(model, owner, specs[owner], attentions[0])
        else:
            lines.append("  everything but attention: stock's code, since the architecture is none of the families")
    return "\n".join(lines)


def _device_and_dtype(owner: Any, module: nn.Module) -> tuple[torch.device, torch.dtype]:
    # An offloaded module's weights are on the meta device, and accelerate's hooks know where it runs.
    places = [getattr(getattr(part, "_hf_hook", None), "execution_device", None) for part in module.modules()]
    place = next((place for place in places if place is not None), next(module.parameters(), owner).device)
    device = torch.empty(0, device=place).device
    return device, attention_dtype(module, device) or owner.dtype


def _attention_lines(owner: Any, module: Any) -> Iterator[str]:
    (device, dtype), backend = _device_and_dtype(owner, module), settings_of(module).backend
    yield f"{type(owner).__name__}: {type(module).__name__} on {device} in {dtype}, backend={backend!r}"
    if is_attention_replaced():
        yield "  another attention function has been installed; if it calls ours, then:"
    sizes = (getattr(module, name, None) for name in ("qk_head_dim", "head_dim", "attention_head_size"))
    head_dim = next(filter(None, sizes), 64)
    group, softcap = getattr(module, "num_key_value_groups", 1), bool(getattr(module, "attn_logit_softcapping", None))
    for phase, training in (("prefill", False), ("backward", True)):
        dropout = training and bool(getattr(module.config, "attention_dropout", 0))
        for layout, packed in (("unpadded", False), ("padded or packed", True)):
            kind = CallKind(device, dtype, head_dim, group, packed, softcap, dropout, training)
            try:
                runs, reason = explain(backend, kind)
            except BackendUnavailableError as error:
                runs, reason = f"raises: {error}", None
            yield f"  {phase}, {layout}: {runs}" + (f"; not triton: {reason}" if reason else "")


def _family_lines(model: nn.Module, decoder: Decoder, spec: DecoderSpec, attention: nn.Module) -> Iterator[str]:
    (device, dtype), backend = _device_and_dtype(decoder, attention), settings_of(decoder).backend
    if linear := next((module for module in decoder.modules() if isinstance(module, Fp8Linear)), None):
        inputs = "a scale for each token" if linear.input_scale is None else "static scales"
        is_fast = has_fp8_tensor_cores(device) and dtype in HALF_TYPES
        how = "multiplied on FP8 tensor cores" if is_fast else "expanded for each use, for lack of FP8 tensor cores"
        experts = "; experts and routers stay in 16 bits" if has_experts(decoder) else ""
        yield f"  FP8 weights: {how}; inputs have {inputs}{experts}"
    if scales := fp8_cache_scales(attention):
        yield "  FP8 cache: " + ("a scale for each token's head" if scales[0] is None else "static scales")
    if reasons := [why_peft_runs(module, device, dtype, backend) for module in decoder.modules() if is_lora(module)]:
        reason = next(filter(None, reasons), None)
        yield f"  LoRA: PEFT's own forward, because {reason}" if reason else "  LoRA: two 16-bit products a layer"

    head = next((it for it in model.modules() if isinstance(it, spec.causal_lms) and decoder_of(it) is decoder), None)
    try:
        is_fused = can_fuse(backend, torch.empty(1, device=device, dtype=dtype))
        decision = decide(decoder, spec, *(path for path in FastPath if head or path not in _HEAD_PATHS), head=head)
    except BackendUnavailableError as error:
        yield f"  everything else: raises: {error}"
        return
    yield "  norms, RoPE, activation and loss: " + ("fused Triton kernels, in plain modules" if is_fused else "torch")
    decision[FastPath.CUDA_GRAPHS] = decision[FastPath.CUDA_GRAPHS] or GraphKey(decoder).obstacle
    for path, obstacle in decision.items():
        yield f"  {path.value}: " + (f"off, because {obstacle}" if obstacle else "on")
    yield f"  graphs held: {len(graphs_of(decoder))}"
