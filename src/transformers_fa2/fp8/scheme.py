"""Write a checkpoint's `quantization_config` in compressed-tensors' schema, and read that, AutoFP8's or ModelOpt's."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ..layers.attention import fp8_cache_scales
from ..layers.decoder import decoder_of
from .linear import Fp8Linear, is_quantized
from .targets import EXPERTS_PATTERN, attention_modules, has_experts

METHOD = "compressed-tensors"
FORMAT = "float-quantized"
# Older checkpoints, such as nm-testing/Meta-Llama-3.1-8B-Instruct-FP8-hf, hold the same tensors under the second.
FORMATS, STATUSES = (FORMAT, "naive-quantized"), ("compressed", "frozen")
# A strategy, and whether its scales are dynamic.
STATIC, BY_TOKEN, BY_CHANNEL = ("tensor", False), ("token", True), ("channel", False)
# vLLM refuses a `kv_cache_scheme` with a scale for each token, so that scheme goes under a key that only we read.
DYNAMIC_CACHE_KEY = "transformers_fa2_kv_cache_scheme"
# ModelOpt's algorithms that `Fp8Linear` computes, and whether their input scales are static.
MODELOPT_ALGORITHMS = {"FP8": True, "FP8_PER_CHANNEL_PER_TOKEN": False}


class Scheme(NamedTuple):
    static_inputs: bool
    fp8_cache: bool
    static_cache: bool | None  # None if the config does not say, and the stored scales decide


def _arguments(kind: tuple[str, bool]) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": kind[0], "dynamic": kind[1]}


def _kind(arguments: Mapping[str, Any] | None) -> tuple[str, bool] | None:
    """The inverse of `_arguments`, with the schema's defaults. None for anything but symmetric FP8."""
    given: dict[str, Any] = {"num_bits": 8, "symmetric": True, "dynamic": False, **(arguments or {})}
    group_size = given.get("group_size") or 0  # -1 is a whole channel
    if (given.get("type"), given["num_bits"], given["symmetric"]) != ("float", 8, True) or group_size > 0:
        return None
    return given.get("strategy") or ("channel" if group_size else "tensor"), given["dynamic"]


def _ignored(model: Any) -> list[str]:
    """What is not in FP8. A part whose names differ between a model, its files and vLLM is given as a pattern."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    names = {name for name, linear in linears.items() if not isinstance(linear, Fp8Linear)}
    if "lm_head" not in linears:
        names.add("lm_head")
    patterns = [EXPERTS_PATTERN] if has_experts(model) else []
    if (decoder := decoder_of(model)) is not model.base_model:
        beside = (
            name for name, part in model.base_model.named_children() if not (part is decoder or is_quantized(part))
        )
        patterns += [rf"(.*\.)?{name}(\..*)?$" for name in (*beside, *names & {"lm_head"})]
    unmatched = [name for name in names if not any(re.match(pattern, name) for pattern in patterns)]
    return sorted(unmatched) + [f"re:{pattern}" for pattern in patterns]


def describe_scheme(model: nn.Module) -> dict[str, Any]:
    """For a model that has FP8 linears."""
    first = next(module for module in model.modules() if isinstance(module, Fp8Linear))
    cache = fp8_cache_scales(next(iter(attention_modules(model).values())))
    group = {
        "targets": ["Linear"],
        "weights": _arguments(BY_CHANNEL),
        "input_activations": _arguments(BY_TOKEN if first.input_scale is None else STATIC),
    }
    is_static_cache = cache is not None and cache[0] is not None
    settings = {
        "quant_method": METHOD,
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": _arguments(STATIC) if is_static_cache else None,
        "ignore": _ignored(model),
    }
    if cache is not None and not is_static_cache:
        settings[DYNAMIC_CACHE_KEY] = _arguments(BY_TOKEN)
    return settings


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """None unless it is FP8 weights and activations, in a layout that `Fp8Linear` computes."""
    method = config.get("quant_method")
    if method == METHOD:
        return _read_compressed_tensors(config)
    if method == "fp8":
        return _read_auto_fp8(config)
    return _read_modelopt(config.get("quantization", config)) if method in ("modelopt", None) else None


def _read_auto_fp8(config: Mapping[str, Any]) -> Scheme | None:
    """Stock transformers uses this method's name for scales in blocks, which it computes itself."""
    if config.get("weight_block_size"):
        return None
    return Scheme(config.get("activation_scheme") == "static", bool(config.get("kv_cache_scheme")), None)


def _read_modelopt(config: Mapping[str, Any]) -> Scheme | None:
    static_inputs = MODELOPT_ALGORITHMS.get(str(config.get("quant_algo")).upper())
    cache = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    fp8_cache = _kind(cache) is not None if isinstance(cache, Mapping) else str(cache).upper() == "FP8"
    return None if static_inputs is None else Scheme(static_inputs, fp8_cache, None)


def _read_compressed_tensors(config: Mapping[str, Any]) -> Scheme | None:
    groups = list((config.get("config_groups") or {}).values())
    if config.get("format") not in FORMATS:
        return None
    if config.get("quantization_status", "frozen") not in STATUSES:
        return None
    if not all(isinstance(group, Mapping) for group in groups) or config.get("transform_config"):
        return None
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return None
    if any(
        _kind(group.get("weights")) not in (STATIC, BY_CHANNEL) or group.get("output_activations") for group in groups
    ):
        return None
    inputs = {_kind(group.get("input_activations")) for group in groups}
    cache = config.get("kv_cache_scheme") or config.get(DYNAMIC_CACHE_KEY)
    if inputs not in ({STATIC}, {BY_TOKEN}) or (cache and _kind(cache) not in (STATIC, BY_TOKEN)):
        return None
    return Scheme(inputs == {STATIC}, bool(cache), _kind(cache) == STATIC)
