"""A layer's norms and linear layers on the fused decoder's kernels. Importing this needs Triton.

Where a module is not what a kernel computes, a LoRA layer for example, it is called.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..fp8 import Fp8Linear
from ..layers.lora import call_linear
from ..layers.mlp import ACTIVATIONS
from ..layers.norm import FusedNorm
from ..ops import projection
from ..ops.fp8 import has_fp8_tensor_cores
from ..ops.norm import Norm
from ..ops.projection import Input, Linear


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


def _as_linears(modules: list[Any], x: Tensor) -> list[Linear]:
    """The tensors of the modules if the kernels can stand in for all of them, and else nothing."""
    linears = []
    for module in modules:
        if type(module) is not type(modules[0]):
            return []
        if type(module) is Fp8Linear and (has_fp8_tensor_cores(x.device) or x.is_cpu):
            weight, bias, scales = module._parameters["weight"], module._parameters["bias"], module._buffers
            linears.append(Linear(weight, bias, scales["weight_scale"], scales["input_scale"]))  # type: ignore[arg-type]
        elif type(module) is nn.Linear and (linear := _fitting_parameters(module, x)):
            linears.append(linear)
        else:
            return []
    return linears


def project(modules: list[Any], source: Input) -> Sequence[Tensor]:
    if linears := _as_linears(modules, source.x):
        return projection.project(linears, source)
    x = source.evaluate()
    return [call_linear(module, x, "triton").to(x.dtype) for module in modules]


def project_and_activate(modules: list[Any], source: Input, activation: nn.Module, joined: bool) -> Input:
    """With `joined` there is one module, and the first half of its output gates the second."""
    name, linears = ACTIVATIONS.get(type(activation).__name__), _as_linears(modules, source.x)
    if joined and linears:
        linears = linears[0].halves()
    if name is not None and len({linear.weight.shape[0] for linear in linears}) == 1:
        return projection.project_and_activate(linears, source, name)
    outputs = project(modules, source)
    gate, *up = outputs[0].chunk(2, dim=-1) if joined else outputs
    if name is not None and all(it.shape == gate.shape for it in up):
        return Input(gate, None, name, *up)
    return Input(activation(gate) * up[0] if up else activation(gate))


def project_and_add(module: Any, source: Input, residual: Tensor, multiplier: float) -> None:
    linears = _as_linears([module], source.x)
    if linears and linears[0].weight.shape[0] == residual.shape[1]:
        projection.project_and_add(linears[0], source, residual, multiplier)
    else:
        residual.add_(project([module], source)[0], alpha=multiplier)
