"""Keep the class of each attention module in step with the config."""

from torch import nn

from ..models import ATTENTION_CLASSES, Backbone, FlashAttention2
from ..models.classes import change_class
from ..models.settings import SETTINGS_ATTRIBUTE, is_flash


def backbones(model: nn.Module) -> list[tuple[Backbone, type[FlashAttention2]]]:
    """The supported decoders in `model`, which may be one, or wrap some, each with its attention class."""
    return [
        (module, attention)
        for module in model.modules()
        for attention in ATTENTION_CLASSES.values()
        if isinstance(module, attention.stock_name("{}Model"))
    ]


def ensure_swapped(backbone: Backbone, attention: type[FlashAttention2]) -> None:
    """The shared config may have been switched through another model, or a layer may have been replaced."""
    if not all(isinstance(getattr(layer, "self_attn", None), attention) for layer in backbone.layers):
        sync_attention(backbone, attention)


def sync_attention(backbone: Backbone, attention: type[FlashAttention2]) -> None:
    """Swap to the flash class or back, and hand down the settings. If one module cannot be swapped, none is."""
    stock = attention.stock_class
    modules = [module for module in backbone.modules() if isinstance(module, stock)]
    old, new = (stock, attention) if is_flash(backbone.config) else (attention, stock)
    if new is attention:
        _check_swappable(backbone, attention, modules)
    for module in modules:
        module.__dict__.pop(SETTINGS_ATTRIBUTE, None)
        if SETTINGS_ATTRIBUTE in backbone.__dict__:
            module.__dict__[SETTINGS_ATTRIBUTE] = backbone.__dict__[SETTINGS_ATTRIBUTE]
        if type(module) is old:
            change_class(module, new)


def _check_swappable(backbone: Backbone, attention: type[FlashAttention2], modules: list[nn.Module]) -> None:
    stock = attention.stock_class
    unknown = [module for module in modules if type(module) is not stock and not isinstance(module, attention)]
    unknown += [
        layer.self_attn
        for layer in backbone.layers
        if hasattr(layer, "self_attn") and not any(isinstance(module, stock) for module in layer.self_attn.modules())
    ]
    if unknown:
        raise TypeError(
            f"flash_attention_2 replaces {stock.__name__}, and cannot replace {type(unknown[0]).__name__} without "
            f"losing its code. Derive that class from transformers_fa2.{attention.__name__}, or use sdpa."
        )
