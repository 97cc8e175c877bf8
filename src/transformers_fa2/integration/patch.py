"""Switch a loaded model to flash attention and back."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..attention.settings import FLASH_ATTENTION_2, SETTINGS_ATTRIBUTE, Settings, is_flash
from ..ops.availability import Backend
from ..runtime.graph_key import GRAPHS_ATTRIBUTE
from .hub_kernels import remove_default_kernels
from .older_classes import sync_older_class
from .swapping import sync_classes

Model = TypeVar("Model", bound=nn.Module)
_PREVIOUS_ATTRIBUTE = "_fa2_previous_implementation"


def flash_capable_modules(model: nn.Module) -> list[tuple[Any, PreTrainedModel]]:
    """The modules that have a config, each with the nearest model around it, where that supports flash attention."""

    def walk(module: nn.Module, owner: Any) -> Iterator[tuple[Any, PreTrainedModel]]:
        owner = module if isinstance(module, PreTrainedModel) else owner
        has_config = isinstance(vars(module).get("config"), PreTrainedConfig)
        if has_config and owner is not None and owner._supports_flash_attn:
            yield module, owner
        for child in module.children():
            yield from walk(child, owner)

    if found := list(walk(model, None)):
        return found
    raise ValueError(f"{type(model).__name__} holds no transformers model that supports flash attention.")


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
        model: A model that supports flash attention, or a module that holds one, such as PEFT's. Parts of it that do
            not support flash attention keep what they have.
        backend: `"auto"`, `"triton"`, `"torch"` or `"flash_attn"`. One that is named and cannot run raises when the
            model is called. The other settings concern the families only.
        keep_padding: Whether the decoder layers see `(batch, length)` and not just the real tokens. By default they
            do only where a hook or an unknown module may need that.
        cuda_graphs: Whether a decode step may be captured and replayed.
        fused_loss: Whether a call with `labels` in training mode computes its loss from one part of the logits at a
            time. It then returns no logits.
    """
    settings, modules = Settings(backend, keep_padding, cuda_graphs, fused_loss), flash_capable_modules(model)
    for module, owner in modules:
        if module is owner:  # some architectures refuse it for some of their configs
            owner._check_and_adjust_attn_implementation(FLASH_ATTENTION_2)
    for module, _ in modules:
        if not is_flash(module.config):
            module.__dict__[_PREVIOUS_ATTRIBUTE] = module.config._attn_implementation
    for module, _ in modules:
        if not is_flash(module.config):  # the public property would set the sub-configs too
            module.config._attn_implementation_internal = FLASH_ATTENTION_2
        module.__dict__[SETTINGS_ATTRIBUTE] = settings
        sync_older_class(module)
    sync_classes(model)
    remove_default_kernels(model)
    return model


def unpatch(model: Model) -> Model:
    """Switch `model` back in place to the attention it had before `patch`, or else to the default, and return it."""
    modules = flash_capable_modules(model)
    for module, _ in modules:
        previous = module.__dict__.pop(_PREVIOUS_ATTRIBUTE, None)
        if previous is not None and is_flash(module.config):
            module.config._attn_implementation_internal = previous
    for module, owner in modules:
        if is_flash(module.config):
            module.config._attn_implementation_internal = owner.get_correct_attn_implementation(None)
        for attribute in (SETTINGS_ATTRIBUTE, GRAPHS_ATTRIBUTE):
            module.__dict__.pop(attribute, None)
        sync_older_class(module)
    sync_classes(model)
    return model
