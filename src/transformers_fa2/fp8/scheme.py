"""The `quantization_config` of a checkpoint, in the schema of the compressed-tensors package."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ..models.attention import fp8_cache_scales
from .linear import Fp8Linear
from .targets import attention_modules

METHOD = "compressed-tensors"
FORMAT = "float-quantized"
# Older checkpoints, such as nm-testing/Meta-Llama-3.1-8B-Instruct-FP8-hf, hold the same tensors under the second.
FORMATS, STATUSES = (FORMAT, "naive-quantized"), ("compressed", "frozen")
# A strategy, and whether its scales are dynamic.
STATIC, BY_TOKEN, BY_CHANNEL = ("tensor", False), ("token", True), ("channel", False)


class Scheme(NamedTuple):
    static_inputs: bool
    fp8_cache: bool
    static_cache: bool


def _arguments(kind: tuple[str, bool]) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": kind[0], "dynamic": kind[1]}


def _kind(arguments: Mapping[str, Any] | None) -> tuple[str, bool] | None:
    """The inverse of `_arguments`, with the schema's defaults. None for anything but symmetric FP8."""
    given: dict[str, Any] = {"num_bits": 8, "symmetric": True, "dynamic": False, **(arguments or {})}
    group_size = given.get("group_size") or 0  # -1 is a whole channel
    if (given.get("type"), given["num_bits"], given["symmetric"]) != ("float", 8, True) or group_size > 0:
        return None
    return given.get("strategy") or ("channel" if group_size else "tensor"), given["dynamic"]


def describe_scheme(model: nn.Module) -> dict[str, Any]:
    """For a model that has FP8 linears."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    first = next(linear for linear in linears.values() if isinstance(linear, Fp8Linear))
    cache = fp8_cache_scales(next(iter(attention_modules(model).values())))
    ignored = {name for name, linear in linears.items() if not isinstance(linear, Fp8Linear)}
    group = {
        "targets": ["Linear"],
        "weights": _arguments(BY_CHANNEL),
        "input_activations": _arguments(BY_TOKEN if first.input_scale is None else STATIC),
    }
    return {
        "quant_method": METHOD,
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": None if cache is None else _arguments(BY_TOKEN if cache[0] is None else STATIC),
        "ignore": sorted(ignored if "lm_head" in linears else {*ignored, "lm_head"}),
    }


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """None unless it is FP8 weights and activations, in a layout that `Fp8Linear` computes."""
    groups = list((config.get("config_groups") or {}).values())
    if config.get("quant_method") != METHOD or config.get("format") not in FORMATS:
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
    inputs, cache = {_kind(group.get("input_activations")) for group in groups}, config.get("kv_cache_scheme")
    if inputs not in ({STATIC}, {BY_TOKEN}) or (cache and _kind(cache) not in (STATIC, BY_TOKEN)):
        return None
    return Scheme(inputs == {STATIC}, bool(cache), _kind(cache) == STATIC)
