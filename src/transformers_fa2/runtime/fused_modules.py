"""A layer's norms and linear layers on the fused decoder's kernels. Importing this needs Triton.

Where a module is not what a kernel computes, a DoRA layer for example, it is called.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..fp8 import Fp8Linear
from ..layers.lora import applied_adapters, call_linear, is_dropping, is_lora
from ..layers.mlp import ACTIVATIONS
from ..layers.norm import FusedNorm
from ..ops import projection
from ..ops.availability import HALF_TYPES, without_autocast
from ..ops.fp8 import has_fp8_tensor_cores
from ..ops.norm import Norm
from ..ops.projection import Adapter, Dropout, Input, Linear

_ADAPTER_TYPES = torch.float32, *HALF_TYPES


class DropoutMasks:
    """Lets the kernels draw the masks of LoRA's dropout, for one pass through the layers.

    `seed` is one int64 on the device, and must be new at each step. Without this, a layer with dropout is called.
    """

    def __init__(self, seed: Tensor) -> None:
        self._seed, self._streams = seed, itertools.count()

    def draw(self, p: float) -> Dropout:
        """A mask that is independent of all others."""
        return Dropout(float(p), self._seed, next(self._streams))


def children(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """A short prefill waits for the host, so the fused decoder avoids the slow attribute lookup of `nn.Module`."""
    return [module._modules[name] for name in names]


def _fitting_parameters(module: Any, x: Tensor) -> Linear | None:
    """The kernels check no shape, so a module that does not fit its input is called, and torch raises."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if type(weight) is not nn.Parameter or weight.dtype != x.dtype or weight.device != x.device:
        return None
    shapes_fit = weight.shape[-1] == x.shape[-1] and (bias is None or bias.shape == weight.shape[:1])
    return Linear(weight, bias) if shapes_fit and weight.is_contiguous() else None


def as_norm(module: Any, x: Tensor) -> Norm | None:
    return module.as_norm() if isinstance(module, FusedNorm) and _fitting_parameters(module, x) else None


def normed(owner: nn.Module, name: str | None, x: Tensor) -> Input:
    """`x` under the owner's norm of this name, or as it is for None."""
    if name is None:
        return Input(x)
    module: Any = owner._modules[name]
    norm = as_norm(module, x)
    return Input(module(x).to(x.dtype)) if norm is None else Input(x, norm)


def _as_base_linear(module: Any, x: Tensor) -> Linear | None:
    if type(module) is Fp8Linear and (has_fp8_tensor_cores(x.device) or x.is_cpu):
        weight, bias, scales = module._parameters["weight"], module._parameters["bias"], module._buffers
        return Linear(weight, bias, scales["weight_scale"], scales["input_scale"])  # type: ignore[arg-type]
    return _fitting_parameters(module, x) if type(module) is nn.Linear else None


def _as_adapter(layer: Any, name: str, outputs: int, x: Tensor, masks: DropoutMasks | None) -> Adapter | None:
    *factors, dropout = (part._modules[name] for part in children(layer, ("lora_A", "lora_B", "lora_dropout")))
    a, b = (factor._parameters["weight"] for factor in factors)
    if a.shape[1:] != x.shape[1:] or b.shape != (outputs, a.shape[0]) or not a.shape[0]:
        return None
    if not all(it.dtype in _ADAPTER_TYPES and it.device == x.device and it.is_contiguous() for it in (a, b)):
        return None
    adapter = Adapter(a, b, float(layer.scaling[name]))
    if type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not is_dropping(dropout)):
        return adapter
    return adapter._replace(dropout=masks.draw(dropout.p)) if masks and type(dropout) is nn.Dropout else None


def _as_linear(module: Any, x: Tensor, masks: DropoutMasks | None) -> Linear | None:
    if not is_lora(module):
        return _as_base_linear(module, x)
    linear = _as_base_linear(module._modules["base_layer"], x)
    if linear is None or (names := applied_adapters(module, x.device, x.dtype)) is None:
        return None
    adapters: Any = tuple(_as_adapter(module, name, linear.weight.shape[0], x, masks) for name in names)
    return linear._replace(adapters=adapters) if all(adapters) else None


def _as_linears(modules: list[Any], x: Tensor, masks: DropoutMasks | None) -> list[Linear]:
    """The tensors of the modules if one launch can stand in for all of them, and else nothing."""
    linears: list[Linear] = []
    for module in modules:
        linear = _as_linear(module, x, masks)
        if linear is None or (linears and linear.weight.dtype != linears[0].weight.dtype):
            return []
        linears.append(linear)
    return linears


def calls_torch_dropout(layer: Any, like: Tensor) -> bool:
    """Whether a LoRA layer draws from torch's generator in spite of `DropoutMasks`, which no graph may do.

    `like` has the type and the device of the layer's input.
    """
    if not any(map(is_dropping, layer.lora_dropout.modules())):
        return False
    with without_autocast(like.device):  # as in the fused decoder
        return _as_linear(layer, like.new_empty(0, layer.in_features), DropoutMasks(like)) is None


def project(modules: list[Any], source: Input, masks: DropoutMasks | None = None) -> Sequence[Tensor]:
    if linears := _as_linears(modules, source.x, masks):
        return projection.project(linears, source)
    x = source.evaluate()
    if len(modules) > 1:  # whether a module is called must not depend on the others, for `calls_torch_dropout`
        return [project([module], Input(x), masks)[0] for module in modules]
    return [call_linear(modules[0], x, "triton").to(x.dtype)]


def project_and_activate(
    modules: list[Any], source: Input, activation: nn.Module, joined: bool, masks: DropoutMasks | None = None
) -> Input:
    """With `joined` there is one module, and the first half of its output gates the second."""
    name, linears = ACTIVATIONS.get(type(activation).__name__), _as_linears(modules, source.x, masks)
    if joined and linears:
        linears = linears[0].halves()
    if name is not None and len({linear.weight.shape[0] for linear in linears}) == 1:
        return projection.project_and_activate(linears, source, name)
    outputs = project(modules, source, masks)
    gate, *up = outputs[0].chunk(2, dim=-1) if joined else outputs
    if name is not None and all(it.shape == gate.shape for it in up):
        return Input(gate, None, name, *up)
    return Input(activation(gate) * up[0] if up else activation(gate))


def project_and_add(
    module: Any, source: Input, residual: Tensor, multiplier: float, masks: DropoutMasks | None = None
) -> None:
    linears = _as_linears([module], source.x, masks)
    if linears and linears[0].weight.shape[0] == residual.shape[1]:
        projection.project_and_add(linears[0], source, residual, multiplier)
    else:
        residual.add_(project([module], source, masks)[0], alpha=multiplier)
