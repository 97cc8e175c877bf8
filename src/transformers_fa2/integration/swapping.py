"""Keep the classes of a model's attention modules, norms and MLPs in step with its config."""

import itertools
from typing import Any

from torch import nn

from ..attention.settings import SETTINGS_ATTRIBUTE, is_flash
from ..layers.decoder import decoder_of
from ..layers.spec import Decoder, DecoderSpec
from ..layers.stand_in import CONFIG_ATTRIBUTE, change_class
from ..models import spec_of


def decoders(model: nn.Module) -> list[tuple[Decoder, DecoderSpec]]:
    """The families' decoders in `model`, which may be one or hold some, each with its spec."""
    found = ((module, spec_of(module)) for module in model.modules() if "config" in vars(module))
    return [(module, spec) for module, spec in found if spec is not None and isinstance(module, spec.decoder)]


def has_flash_decoder(model: Any) -> bool:
    """In a multimodal model the decoder has a config of its own, which may name another attention."""
    return is_flash(decoder_of(model).config)


def is_family_language_model(model: Any) -> bool:
    """Whether it is a family's causal language model, with its decoder on flash attention."""
    return (spec := spec_of(model)) is not None and isinstance(model, spec.causal_lms) and has_flash_decoder(model)


def ensure_swapped(decoder: Decoder, spec: DecoderSpec) -> None:
    """The shared config may have been switched through another model, or a layer may have been replaced."""
    wrong = spec.attention if spec.uncovered_option(decoder.config) else spec.attention.stock_class
    if any(type(getattr(layer, "self_attn", None)) is wrong for layer in decoder.layers):
        sync_classes(decoder)


def sync_classes(model: nn.Module) -> None:
    """Swap to the package's classes or back, and hand the decoder's settings down. A user's subclass stays as it is."""
    for decoder, spec in decoders(model):
        uses_ours = is_flash(decoder.config) and not spec.uncovered_option(decoder.config)
        for module, cls in itertools.product(decoder.modules(), spec.stand_ins):
            if not isinstance(module, cls.stock_class):
                continue
            old, new = (cls.stock_class, cls) if uses_ours else (cls, cls.stock_class)
            if type(module) is old:
                change_class(module, new)
            for attribute in (SETTINGS_ATTRIBUTE, CONFIG_ATTRIBUTE):
                module.__dict__.pop(attribute, None)
            if SETTINGS_ATTRIBUTE in decoder.__dict__:
                module.__dict__[SETTINGS_ATTRIBUTE] = decoder.__dict__[SETTINGS_ATTRIBUTE]
            if cls is not spec.attention and isinstance(module, cls):
                module.__dict__[CONFIG_ATTRIBUTE] = decoder.config
