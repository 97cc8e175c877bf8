"""Fit a model's modules to the tensors of an FP8 checkpoint, before and after transformers loads them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..layers.attention import FP8_CACHE_ATTRIBUTE
from ..ops.fp8 import FP8
from .linear import Fp8Linear, is_quantized
from .scheme import Scheme
from .targets import EXPERTS_PATTERN, attention_modules, linear_groups

# What other tools call each scale: transformers for its own FP8, ModelOpt, and AutoFP8 with one for keys and values.
_OTHER_NAMES = {
    "weight_scale": ("weight_scale_inv",),
    "input_scale": ("activation_scale", "act_scale"),
    "k_scale": ("k_proj.k_scale", "qkv_proj.k_scale", "query_key_value.k_scale", "kv_scale"),
    "v_scale": ("v_proj.v_scale", "qkv_proj.v_scale", "query_key_value.v_scale", "kv_scale"),
}


class Stored(NamedTuple):
    dtype: str
    shape: list[int]


def _read_headers(files: Sequence[str]) -> dict[str, Stored]:
    tensors = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118 (it is no dict)
                    part = opened.get_slice(name)
                    tensors[name] = Stored(part.get_dtype(), part.get_shape())
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from None
    return tensors


def can_load(files: Sequence[str]) -> bool:
    """Whether `Fp8Linear` can take all of the checkpoint's FP8 weights. Its config does not tell that reliably."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return False
    tensors = _read_headers(files)
    for name, stored in tensors.items():
        if not stored.dtype.startswith("F8"):
            continue
        if re.match(EXPERTS_PATTERN, name):
            return False
        # Stock's own FP8 has scales in blocks also where the config names no block size.
        if (scale := tensors.get(f"{name}_scale_inv")) and math.prod(scale.shape) not in (1, stored.shape[0]):
            return False
    return True


def _by_module_names(model: Any, tensors: dict[str, Stored], key_mapping: dict[str, str] | None) -> dict[str, Stored]:
    """Rename them as loading will, and drop the base model's prefix, which a model with no head does not write."""
    renamings = [it for it in get_model_conversion_mapping(model, key_mapping) if isinstance(it, WeightRenaming)]
    prefix = f"{model.base_model_prefix}."
    return {rename_source_key(name, renamings, [])[0].removeprefix(prefix): it for name, it in tensors.items()}


def _find_scale(tensors: dict[str, Stored], owner: str, scale: str) -> str | None:
    """The name under which the checkpoint holds this scale of the module `owner`."""
    return next((name for name in (scale, *_OTHER_NAMES[scale]) if f"{owner}.{name}" in tensors), None)


def _make_room(module: nn.Module, tensors: dict[str, Stored], owner: str, scale: str, channels: int = 1) -> None:
    """Register a buffer under the checkpoint's name for this scale. `finish` gives it ours."""
    if (name := _find_scale(tensors, owner, scale)) is None:
        raise ValueError(f"The FP8 checkpoint lacks {owner}.{scale}.")
    if math.prod(shape := tensors[f"{owner}.{name}"].shape) not in (1, channels):
        raise ValueError(f"The FP8 checkpoint's {owner}.{name} has shape {tuple(shape)}, but needs {channels} values.")
    holder, _, buffer = name.rpartition(".")
    module.get_submodule(holder).register_buffer(buffer, torch.empty(shape, dtype=torch.float32, device="meta"))


def prepare(model: Any, scheme: Scheme, files: Sequence[str], key_mapping: dict[str, str] | None) -> None:
    """The model is on the meta device. The tensors tell which linears are in FP8."""
    prefix = f"{model.base_model_prefix}."
    tensors = _by_module_names(model, _read_headers(files), key_mapping)
    names = {module: path.removeprefix(prefix) for path, module in model.named_modules()}
    for name in (names[linear] for group in linear_groups(model) for linear in group.values()):
        if f"{name}.weight" not in tensors:
            raise ValueError(f"The FP8 checkpoint lacks {name}.weight.")
    for linear, name in names.items():
        is_fp8 = getattr(tensors.get(f"{name}.weight"), "dtype", None) == "F8_E4M3"
        if is_fp8 != bool(_find_scale(tensors, name, "weight_scale")) or (is_fp8 and type(linear) is not nn.Linear):
            raise ValueError(f"The FP8 checkpoint's {name} is no linear with both an e4m3 weight and a weight_scale.")
        if is_fp8:
            if (shape := tuple(tensors[f"{name}.weight"].shape)) != (needed := tuple(linear.weight.shape)):
                raise ValueError(f"The FP8 checkpoint's {name}.weight has shape {shape}, but its config says {needed}.")
            Fp8Linear.take_over(linear, torch.empty_like(linear.weight, dtype=FP8), None, None)
            _make_room(linear, tensors, name, "weight_scale", linear.out_features)
            if scheme.static_inputs:
                _make_room(linear, tensors, name, "input_scale")
    if not is_quantized(model):
        raise ValueError("The checkpoint's config says FP8, but none of its weights is.")
    for attention in attention_modules(model).values() if scheme.fp8_cache else ():
        name = names[attention]
        setattr(attention, FP8_CACHE_ATTRIBUTE, True)
        is_stored = any(_find_scale(tensors, name, scale) for scale in ("k_scale", "v_scale"))
        if is_stored if scheme.static_cache is None else scheme.static_cache:
            _make_room(attention, tensors, name, "k_scale")
            _make_room(attention, tensors, name, "v_scale")


def _rename_scales(module: nn.Module) -> None:
    buffers = dict(module.named_buffers())
    renamed = {scale: name for scale, names in _OTHER_NAMES.items() for name in names if name in buffers}
    for scale, name in renamed.items():
        module.register_buffer(scale, buffers[name].clone())
    for holder, _, buffer in (name.rpartition(".") for name in set(renamed.values())):
        delattr(module.get_submodule(holder), buffer)


def finish(model: Any) -> None:
    """Bring the loaded scales into the names and shapes that `quantize` gives them."""
    for path, module in model.named_modules():
        if isinstance(module, Fp8Linear) or FP8_CACHE_ATTRIBUTE in vars(module):
            _rename_scales(module)
        for name in _OTHER_NAMES:
            if (scale := module._buffers.get(name)) is None:
                continue
            if scale.is_meta:
                raise ValueError("An FP8 checkpoint cannot load with offload_buffers=True.")
            if not (scale.isfinite() & (scale >= 0)).all():
                raise ValueError(f"The FP8 checkpoint's {path}.{name} is negative or not finite.")
            shape = (module.out_features, 1) if name == "weight_scale" else (1,)
            module._buffers[name] = scale.float().flatten().expand(shape[0]).reshape(shape).contiguous()
        if isinstance(module, Fp8Linear):
            module.weight.requires_grad_(False)
    for group in linear_groups(model):  # an input is rounded once, for all the linears that read it
        static = [scale for linear in group.values() if (scale := getattr(linear, "input_scale", None)) is not None]
        for scale in static:
            scale.copy_(max(static))
