"""Keep the classes of a model's attention modules, norms and MLPs in step with its config."""

import itertools
from typing import Any

from torch import nn

from ..attention.settings import SETTINGS_ATTRIBUTE, is_flash
from ..layers.spec import Decoder, DecoderSpec
from ..layers.stand_in import CONFIG_ATTRIBUTE, change_class
from ..models import spec_of


def decoders(model: nn.Module) -> list[tuple[Decoder, DecoderSpec]]:
    """The families' decoders in `model`, which may be one or hold some, each with its spec."""
    found = ((module, spec_of(module)) for module in model.modules() if "config" in vars(module))
    return [(module, spec) for module, spec in found if spec is not None and isinstance(module, spec.decoder)]


def decoder_of(model: Any) -> Decoder:
    """The decoder of a model with a head, also where it has been compiled by itself."""
    return getattr(model.base_model, "_orig_mod", model.base_model)


def is_family_language_model(model: Any) -> bool:
    return (spec := spec_of(model)) is not None and isinstance(model, spec.causal_lm)


def ensure_swapped(decoder: Decoder, spec: DecoderSpec) -> None:
    """The shared config may have been switched through another model, or a layer may have been replaced."""
    if any(type(getattr(layer, "self_attn", None)) is spec.attention.stock_class for layer in decoder.layers):
        sync_classes(decoder)


def sync_classes(model: nn.Module) -> None:
    """Swap to the package's classes or back, and hand the decoder's settings down. A user's subclass stays as it is."""
    for decoder, spec in decoders(model):
        for module, cls in itertools.product(decoder.modules(), (spec.attention, spec.norm, spec.mlp)):
            if not isinstance(module, cls.stock_class):
                continue
            old, new = (cls.stock_class, cls) if is_flash(decoder.config) else (cls, cls.stock_class)
            if type(module) is old:
                change_class(module, new)
            for attribute in (SETTINGS_ATTRIBUTE, CONFIG_ATTRIBUTE):
                module.__dict__.pop(attribute, None)
            if SETTINGS_ATTRIBUTE in decoder.__dict__:
                module.__dict__[SETTINGS_ATTRIBUTE] = decoder.__dict__[SETTINGS_ATTRIBUTE]
            if isinstance(module, (spec.norm, spec.mlp)):
                module.__dict__[CONFIG_ATTRIBUTE] = decoder.config
