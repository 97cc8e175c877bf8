"""One LoRA step, forward and backward with gradient checkpointing, under each of the settings that are compared."""

import contextlib
import statistics
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import fp8, patch, unpatch
from ...layers.decoder import decoder_of
from ...models import load_spec
from ..meters import memory_bytes
from ..report import Row
from .geometries import build_model, padded_batch, with_bitsandbytes
from .measuring import wall_seconds
from .optional import Unavailable, require

RANK = 16


class Attention(StrEnum):
    eager = "eager"
    sdpa_no_flash = "sdpa-no-flash"
    sdpa = "sdpa"
    liger = "liger"
    ours = "ours"
    ours_fused_loss = "ours-fused-loss"


class Base(StrEnum):
    half = "16-bit"
    bitsandbytes = "bnb-8-bit"
    fp8 = "fp8"


def lora_model(name: str, base: Base, device: torch.device, dtype: torch.dtype) -> Any:
    """With adapters on attention's projections, in PEFT's default types."""
    peft = require("peft", "peft")
    if base is Base.bitsandbytes:
        require("bitsandbytes", "bitsandbytes")
    torch.manual_seed(0)
    model = build_model(name, device, dtype)
    if fp8.is_quantized(model) and base is not Base.fp8:
        raise Unavailable("the checkpoint is in FP8")
    if base is Base.fp8 and not fp8.is_quantized(model):
        fp8.quantize(model, kv_cache=False)
    elif base is Base.bitsandbytes:
        model = with_bitsandbytes(unpatch(model), load_in_8bit=True)
    spec = load_spec(model.config.get_text_config().model_type)
    names = "|".join((*spec.qkv_projections, spec.output_projection))
    targets = rf"(?!.*vision_tower).*\.self_attn\.({names})"
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=targets)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def measure_step(
    model: Any, attention: Attention, compiled: bool, lengths: list[int], steps: int, budget: float
) -> Row:
    """After one step to warm up, the median of `steps`, or of fewer once they have taken `budget` seconds."""
    device, batch = model.device, _batch(model, lengths, packed=attention is Attention.liger)
    losses: list[Tensor] = []

    def step() -> None:
        model.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        losses.append(loss.detach())

    with _attending(model.get_base_model(), attention), _compiling(model.get_base_model(), compiled):
        first = wall_seconds(step, device)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        times: list[float] = []
        while not times or (len(times) < steps and sum(times) < budget):
            times.append(wall_seconds(step, device))
    seconds = statistics.median(times)
    return {
        "s a step": seconds,
        "real tokens/s": sum(lengths) / seconds,
        "peak, GB": memory_bytes(device)["peak"] / 1e9 if device.type == "cuda" else None,
        "steps": len(times),
        "first step, s": first,
        "loss": losses[-1].item(),
    }


def _batch(model: Any, lengths: list[int], packed: bool) -> dict[str, Tensor]:
    """Padded or packed, it has the same loss terms. Equal rows need neither."""
    batch = padded_batch(model, lengths)
    input_ids, real = batch["input_ids"], batch["attention_mask"].bool()
    if len(set(lengths)) == 1:
        return {"input_ids": input_ids, "labels": input_ids}
    if not packed:
        return batch | {"labels": input_ids.masked_fill(~real, -100)}
    input_ids, positions = input_ids[real][None], (real.cumsum(1) - 1)[real][None]
    return {"input_ids": input_ids, "position_ids": positions, "labels": input_ids.masked_fill(positions == 0, -100)}


@contextlib.contextmanager
def _attending(model: Any, attention: Attention) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if attention in (Attention.ours, Attention.ours_fused_loss):
            patch(model, fused_loss=attention is Attention.ours_fused_loss)
        else:
            unpatch(model).set_attn_implementation("eager" if attention is Attention.eager else "sdpa")
        if attention is Attention.sdpa_no_flash:
            stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
        if attention is Attention.liger:
            stack.enter_context(_liger(model))
        yield


@contextlib.contextmanager
def _liger(model: Any) -> Iterator[None]:
    """Liger rebinds names on the modules and in their modeling file, and has no way back."""
    model_type = model.config.model_type
    apply = getattr(require("liger_kernel.transformers", "liger-kernel"), f"apply_liger_kernel_to_{model_type}", None)
    if apply is None or model.device.type != "cuda":
        raise Unavailable(f"Liger has no patch for {model_type}" if apply is None else "Liger needs a GPU")
    before = [(vars(owner), dict(vars(owner))) for owner in (sys.modules[type(model).__module__], *model.modules())]
    try:
        apply(model=model)
        yield
    finally:
        for names, values in before:
            names.clear()
            names.update(values)


@contextlib.contextmanager
def _compiling(model: Any, compiled: bool) -> Iterator[None]:
    """Layer by layer, so that one compile serves them all."""
    decoder = decoder_of(model)
    layers = decoder.layers
    try:
        if compiled:
            decoder.layers = type(layers)(map(torch.compile, layers))
        # Without this, a layer that changes any state inside its checkpoint is not compiled.
        with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
            yield
    finally:
        decoder.layers = layers
        if compiled:
            torch.compiler.reset()
