"""Load FP8 checkpoints in the compressed-tensors layout straight into `Fp8Linear`, for flash attention only."""

import functools
from typing import Any

from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from ..compat import as_keywords, positional_names
from ..fp8 import checkpoint
from ..fp8.scheme import METHOD, Scheme, describe_scheme, read_scheme
from ..models import ATTENTION_CLASSES
from ..models.settings import is_flash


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
        checkpoint.finish(model)
        model.config.quantization_config = describe_scheme(model)
        return model


def install_shared() -> None:
    stock = modeling_utils.get_hf_quantizer
    names = positional_names(stock)

    @functools.wraps(stock)
    def get_hf_quantizer(*args: Any, **kwargs: Any) -> Any:
        kwargs = as_keywords(names, args, kwargs)
        config = kwargs["config"]
        settings = getattr(config, "quantization_config", None)
        if config.model_type in ATTENTION_CLASSES and is_flash(config) and isinstance(settings, dict):
            _refuse_quantized_queries(settings)
            if kwargs["quantization_config"] is None and (scheme := read_scheme(settings)):
                return Fp8Quantizer(settings, scheme), config, kwargs["device_map"]
        return stock(**kwargs)

    modeling_utils.get_hf_quantizer = get_hf_quantizer


def _refuse_quantized_queries(settings: dict[str, Any]) -> None:
    """For a `q_scale`, compressed-tensors would switch the model to an attention implementation of its own."""
    groups = (settings.get("config_groups") or {}).values() if settings.get("quant_method") == METHOD else ()
    for group in groups:
        if isinstance(group, dict) and group.get("input_activations") and not group.get("weights"):
            raise ValueError(
                f"This checkpoint quantizes the queries of {', '.join(group.get('targets', ()))} (q_scale), which "
                'flash_attention_2 does not do. Load it with attn_implementation="sdpa".'
            )
