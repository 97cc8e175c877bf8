"""Find the decoder in a model with a head."""

from typing import Any

from .spec import Decoder


def _decoder_or_its_compiled_form(model: Any) -> Any:
    base = model._modules.get(model.base_model_prefix)  # `base_model` is slow enough to show in a decode step
    if base is None:
        base = model.base_model
    return base._modules.get("language_model", base)


def decoder_of(model: Any) -> Decoder:
    """The decoder of a model with a head, also where it has been compiled by itself or sits beside a vision tower."""
    held = _decoder_or_its_compiled_form(model)
    compiled = held._modules.get("_orig_mod")
    return held if compiled is None else compiled._modules.get("language_model", compiled)


def has_compiled_decoder(model: Any) -> bool:
    return "_orig_mod" in _decoder_or_its_compiled_form(model)._modules
