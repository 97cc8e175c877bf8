"""FP8 checkpoints in the compressed-tensors layout: save them, and for flash attention load them into `Fp8Linear`."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from ..fp8 import checkpoint, is_quantized
from ..fp8.scheme import METHOD, Scheme, describe_scheme, read_scheme
from ..models import ATTENTION_CLASSES, is_ours
from .wrapping import Change, Method, wrap, wrap_function


class Fp8Config(QuantizationConfigMixin):
    """Stock's class for this method needs the compressed-tensors package."""

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings, quant_method=QuantizationMethod.COMPRESSED_TENSORS)


class Fp8Quantizer(HfQuantizer):
    is_trainable = True  # through adapters
    is_compileable = True

    def __init__(self, settings: dict[str, Any], scheme: Scheme) -> None:
        super().__init__(Fp8Config(**settings), pre_quantized=True)
        self.scheme = scheme

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        checkpoint.prepare(model, self.scheme, kwargs.get("checkpoint_files"))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        if (model.tp_size or 1) > 1:
            raise ValueError("An FP8 checkpoint cannot load under tensor parallelism. Split it with device_map.")
        checkpoint.finish(model)
        model.config.quantization_config = describe_scheme(model)
        return model


def shared_changes() -> Iterator[Change]:
    needs = "config", "quantization_config", "device_map"
    yield wrap_function(modeling_utils, "get_hf_quantizer", _get_quantizer, needs)
    yield wrap(PreTrainedModel, "save_pretrained", _save_pretrained)


def _get_quantizer(stock: Method, kwargs: dict[str, Any]) -> Any:
    config = kwargs["config"]
    settings = getattr(config, "quantization_config", None)
    if is_ours(config) and isinstance(settings, dict):
        _refuse_quantized_queries(settings)
        if kwargs["quantization_config"] is None and (scheme := read_scheme(settings)):
            return Fp8Quantizer(settings, scheme), config, kwargs["device_map"]
    return stock(**kwargs)


def _save_pretrained(model: PreTrainedModel, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """The modules tell the scheme. `quantize` leaves the config alone, since other models may share it."""
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapter or not is_quantized(model):
        return stock(*args, **kwargs)
    if model.config.model_type not in ATTENTION_CLASSES:
        raise ValueError(f"{type(model).__name__} holds an FP8 decoder, which can only be saved by itself.")
    settings = vars(model.config)
    previous = settings.get("quantization_config")
    settings["quantization_config"] = describe_scheme(model)
    try:
        return stock(*args, **kwargs)
    finally:
        del settings["quantization_config"]
        settings.update({} if previous is None else {"quantization_config": previous})


def _refuse_quantized_queries(settings: dict[str, Any]) -> None:
    """For a `q_scale`, compressed-tensors would switch the model to an attention implementation of its own."""
    groups = (settings.get("config_groups") or {}).values() if settings.get("quant_method") == METHOD else ()
    for group in groups:
        is_weightless = isinstance(group, dict) and group.get("input_activations") and not group.get("weights")
        if is_weightless and group.get("targets") != ["Linear"]:
            raise ValueError(
                f"This checkpoint quantizes the queries of {', '.join(group.get('targets', ()))} (q_scale), which "
                'flash_attention_2 does not do. Load it with attn_implementation="sdpa".'
            )
