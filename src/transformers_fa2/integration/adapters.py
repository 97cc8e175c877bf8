"""PEFT over FP8 weights. PEFT reads a weight's raw FP8 values without their scales, so what needs them is refused."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn

from ..fp8 import Fp8Linear, is_quantized
from .wrapping import Change, Method, wrap

# These methods, and these ways to initialise LoRA, never read a linear layer's weight.
_METHODS = ("LORA", "LN_TUNING", "TRAINABLE_TOKENS")
_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva", "nora")
# These options of `LoraConfig` read it, or take their type from it.
_OPTIONS = ("use_dora", "use_bdlora", "kasa_config", "velora_config")


def changes(peft: Any) -> Iterator[Change]:
    lora = peft.tuners.lora
    yield wrap(peft.tuners.tuners_utils.BaseTuner, "inject_adapter", _inject_adapter)
    yield wrap(lora.Linear, "merge", _merge)
    if hasattr(lora.LoraLayer, "orthogonal_init"):
        yield wrap(lora.LoraLayer, "orthogonal_init", _orthogonal_init)


def _inject_adapter(tuner: Any, stock: Method, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    if is_quantized(model) and (setting := _setting_that_reads_weights(model, tuner.peft_config[adapter_name])):
        del tuner.peft_config[adapter_name]  # PEFT has noted the adapter, and has not touched a layer yet
        raise ValueError(
            f"{setting} is not supported over FP8 weights, since PEFT would read them without their scales. Use plain "
            "LoRA, or adapt the unquantized model and quantize the merged result."
        )
    return stock(model, adapter_name, *args, **kwargs)


def _setting_that_reads_weights(model: nn.Module, config: Any) -> str | None:
    if config.peft_type not in _METHODS:
        return type(config).__name__
    if (initialisation := getattr(config, "init_lora_weights", True)) not in _INITIALISATIONS:
        return f"init_lora_weights={initialisation!r}"
    # LoRA on a parameter adds to its values, which is harmless for experts, since they are not in FP8.
    targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    if any(f".{name}.weight".endswith(targets) for name, it in model.named_modules() if isinstance(it, Fp8Linear)):
        return "target_parameters"
    return next((option for option in _OPTIONS if getattr(config, option, None)), None)


def _merge(layer: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if isinstance(layer.get_base_layer(), Fp8Linear):
        raise ValueError(
            "An adapter cannot be merged into FP8 weights, whose rounding would erase most of it. Merge it into the "
            "unquantized model, and quantize the result."
        )
    return stock(*args, **kwargs)


def _orthogonal_init(layer: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """PEFT rounds the factors to the base weight's type, and in FP8 their product would no longer be zero."""
    base = layer.get_base_layer()
    if not isinstance(base, Fp8Linear):
        return stock(*args, **kwargs)
    layer.get_base_layer = lambda: SimpleNamespace(weight=base.weight.new_empty(0, dtype=base.compute_dtype))
    try:
        return stock(*args, **kwargs)
    finally:
        del layer.get_base_layer
