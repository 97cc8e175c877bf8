"""Switch a loaded model to flash attention and back."""

from typing import TypeVar

from torch import nn

from ..generation.graphs import GRAPHS_ATTRIBUTE
from ..models import ATTENTION_CLASSES, Backbone, FlashAttention2
from ..models.settings import FLASH_ATTENTION_2, SETTINGS_ATTRIBUTE, Settings, is_flash
from ..ops.availability import Backend
from .hub_kernels import remove_default_kernels
from .swapping import backbones, sync_classes

Model = TypeVar("Model", bound=nn.Module)
PREVIOUS_ATTRIBUTE = "_fa2_previous_implementation"


def supported_backbones(model: nn.Module) -> list[tuple[Backbone, type[FlashAttention2]]]:
    if found := backbones(model):
        return found
    raise ValueError(
        f"{type(model).__name__} holds none of the supported architectures: {', '.join(ATTENTION_CLASSES)}."
    )


def patch(
    model: Model,
    *,
    backend: Backend = "auto",
    keep_padding: bool | None = None,
    cuda_graphs: bool = True,
    fused_loss: bool = False,
) -> Model:
    """Switch `model` to flash attention in place, or replace its settings, and return it.

    Args:
        model: A Llama, Mistral, Phi or Persimmon model with any head, or a module that holds one, such as PEFT's.
        backend: `"auto"`, `"triton"`, `"torch"` or `"flash_attn"`. One that is named and cannot run raises when the
            model is called.
        keep_padding: Whether the decoder layers see `(batch, length)` and not just the real tokens. By default they
            do only where a hook or an unknown module may need that.
        cuda_graphs: Whether a decode step may be captured and replayed.
        fused_loss: Whether a call with `labels` in training mode computes its loss from one part of the logits at a
            time. It then returns no logits.
    """
    settings = Settings(backend, keep_padding, cuda_graphs, fused_loss)
    for backbone, attention in supported_backbones(model):
        if not is_flash(backbone.config):
            previous = backbone.config._attn_implementation
            backbone.set_attn_implementation(FLASH_ATTENTION_2)
            setattr(backbone, PREVIOUS_ATTRIBUTE, previous)
        setattr(backbone, SETTINGS_ATTRIBUTE, settings)
        sync_classes(backbone, attention)
    remove_default_kernels(model)
    return model


def unpatch(model: Model) -> Model:
    """Switch `model` back in place to the attention it had before `patch`, or else to `sdpa`, and return it."""
    for backbone, attention in supported_backbones(model):
        for attribute in (SETTINGS_ATTRIBUTE, GRAPHS_ATTRIBUTE):
            backbone.__dict__.pop(attribute, None)
        previous = backbone.__dict__.pop(PREVIOUS_ATTRIBUTE, "sdpa")
        if is_flash(backbone.config):
            backbone.set_attn_implementation(previous)
        sync_classes(backbone, attention)
    return model
