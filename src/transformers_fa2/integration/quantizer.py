"""Save FP8 checkpoints. For flash attention load them into `Fp8Linear`, and never without their scales."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from ..attention.settings import is_flash
from ..fp8 import checkpoint, is_quantized
from ..fp8.scheme import METHOD, Scheme, describe_scheme, read_scheme
from ..models import spec_of
from .pretrained import LOADING, Loading
from .wrapping import Change, Method, wrap, wrap_function

# What stock's quantizers add to the name of an 8-bit weight to find its scale.
_SCALE_SUFFIXES = {
    QuantizationMethod.COMPRESSED_TENSORS: "_scale",
    QuantizationMethod.FBGEMM_FP8: "_scale",
    QuantizationMethod.FP8: "_scale_inv",
}
# The keywords of `from_pretrained` that say where its files are.
_DOWNLOAD_OPTIONS = ("cache_dir", "proxies", "local_files_only", "token", "revision", "subfolder")


class Fp8Config(QuantizationConfigMixin):
    """Stock's class for this method needs the compressed-tensors package."""

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings, quant_method=QuantizationMethod.COMPRESSED_TENSORS)


class Fp8Quantizer(HfQuantizer):
    is_trainable = True  # through adapters
    is_compileable = True

    def __init__(self, settings: dict[str, Any], scheme: Scheme, key_mapping: dict[str, str] | None) -> None:
        super().__init__(Fp8Config(**settings), pre_quantized=True)
        self.scheme, self.key_mapping = scheme, key_mapping

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        checkpoint.prepare(model, self.scheme, kwargs["checkpoint_files"], self.key_mapping)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        if (model.tp_size or 1) > 1:
            raise ValueError("An FP8 checkpoint cannot load under tensor parallelism. Split it with device_map.")
        checkpoint.finish(model)
        model.config.quantization_config = describe_scheme(model)
        return model


def changes() -> Iterator[Change]:
    needs = "config", "quantization_config", "device_map"
    yield wrap_function(modeling_utils, "get_hf_quantizer", _get_quantizer, needs)
    loading_needs = "model", "state_dict", "checkpoint_files", "load_config"
    yield wrap_function(PreTrainedModel, "_load_pretrained_model", _load_weights, loading_needs)
    yield wrap(PreTrainedModel, "save_pretrained", _save_pretrained)


def _is_ours(config: Any) -> bool:
    return spec_of(config) is not None and is_flash(config.get_text_config())


def _get_quantizer(stock: Method, kwargs: dict[str, Any]) -> Any:
    config, loading = kwargs["config"], LOADING.get()
    if loading is None or not _is_ours(config):
        return stock(**kwargs)
    if (settings := getattr(config, "quantization_config", None)) is None:
        settings = loading.read_json("hf_quant_config.json")  # where ModelOpt kept them until its release 0.29
    if isinstance(settings, dict):
        _refuse_quantized_queries(settings)
        scheme = read_scheme(settings) if kwargs["quantization_config"] is None else None
        if scheme and checkpoint.can_load(_checkpoint_files(loading, config)):
            return Fp8Quantizer(settings, scheme, loading.keywords.get("key_mapping")), config, kwargs["device_map"]
        if kwargs["quantization_config"] is None and _has_integer_weights_only(settings):
            # Stock would expand these at the first pass anyway, but leave every module in wrappers of the library's.
            config.quantization_config = settings | {"dequantize": True}
    return stock(**kwargs)


def _has_integer_weights_only(settings: dict[str, Any]) -> bool:
    """Whether it is a compressed-tensors checkpoint such as W4A16, whose expanded weights make a plain model."""
    if settings.get("quant_method") != METHOD or settings.get("quantization_status") != "compressed":
        return False
    if any(settings.get(name) for name in ("kv_cache_scheme", "transform_config", "sparsity_config")):
        return False
    groups = (settings.get("config_groups") or {}).values()
    return bool(groups) and all(
        isinstance(group, dict)
        and (group.get("weights") or {}).get("type") == "int"
        and not (group.get("input_activations") or group.get("output_activations"))
        for group in groups
    )


def _checkpoint_files(loading: Loading, config: Any) -> list[str]:
    """Stock finds them only after it has chosen a quantizer, and then has them in its cache."""
    source, keywords = loading.source, loading.keywords
    if loading.read_json(CONFIG_NAME) is None and (adapter := loading.read_json(ADAPTER_CONFIG_NAME)):
        source = adapter["base_model_name_or_path"]
    options: Any = {name: keywords[name] for name in _DOWNLOAD_OPTIONS if name in keywords}
    files, _ = modeling_utils._get_resolved_checkpoint_files(
        source,
        variant=keywords.get("variant"),
        gguf_file=keywords.get("gguf_file"),
        use_safetensors=keywords.get("use_safetensors"),
        user_agent=None,
        is_remote_code=False,
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs=options,
    )
    return files or []


def _load_weights(stock: Method, kwargs: dict[str, Any]) -> Any:
    settings = kwargs["load_config"]
    if _is_ours(kwargs["model"].config) and not isinstance(settings.hf_quantizer, Fp8Quantizer):
        tensors = dict(kwargs["state_dict"] or {})
        for file in map(str, kwargs["checkpoint_files"] or ()):
            if file.endswith((".safetensors", ".bin")):  # neither reads the values: a pickle is memory-mapped
                place = "meta" if file.endswith(".safetensors") else "cpu"
                tensors |= modeling_utils.load_state_dict(file, map_location=place, weights_only=settings.weights_only)
        _refuse_unscaled_weights(tensors, settings.hf_quantizer)
    return stock(**kwargs)


def _refuse_unscaled_weights(tensors: dict[str, Any], quantizer: HfQuantizer | None) -> None:
    """Stock casts an 8-bit weight to the model's type if no quantizer claims it, or if its scale is not found."""
    for name, tensor in tensors.items():
        if not name.endswith(".weight") or tensor.dtype.itemsize > 1:
            continue
        if quantizer is None or not quantizer.pre_quantized:
            raise ValueError(
                f"{name} is stored in {tensor.dtype}, but the checkpoint's quantization_config is missing, or names a "
                "format that neither this package nor transformers reads. The weight would load without its scales."
            )
        suffix = _SCALE_SUFFIXES.get(quantizer.quantization_config.quant_method)
        if suffix is not None and name + suffix not in tensors:
            raise ValueError(f"{name} is stored in {tensor.dtype}, but the checkpoint lacks {name}{suffix}.")


def _save_pretrained(model: PreTrainedModel, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """The modules tell the scheme. `quantize` leaves the config alone, since other models may share it."""
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapter or not is_quantized(model):
        return stock(*args, **kwargs)
    if spec_of(model.config) is None:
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
