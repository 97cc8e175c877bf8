"""Everything of a model that a captured graph bakes in: its structure, its tensors' addresses and its settings."""

import functools
import itertools
from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.function import is_attention_replaced
from ..attention.settings import SETTINGS_ATTRIBUTE, has_dynamic_rope
from ..layers.bitsandbytes import is_from_bitsandbytes
from ..layers.spec import Decoder
from ..layers.stand_in import CONFIG_ATTRIBUTE
from ..layers.user_code import LIBRARIES, VERDICT_ATTRIBUTE, Obstacle

GRAPHS_ATTRIBUTE = "_fa2_graphs"
_NUMBERS = itertools.count()
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
# `decide` looks at the hooks, the settings and other dropout, and a step's own key holds what it takes from the config.
_PASSED_OVER = frozenset(
    {*vars(nn.Module()), "config", CONFIG_ATTRIBUTE, SETTINGS_ATTRIBUTE, VERDICT_ATTRIBUTE, GRAPHS_ATTRIBUTE}
)


class GraphKey:
    """What a graph is filed under.

    Attributes:
        facts: Equal for two models exactly when one graph serves both. It refers to no module and no tensor. A graph
            reads its tensors' current values by itself, so only their addresses and layouts are here.
        obstacle: Set if the model has an attribute that `facts` cannot represent. It must then have no graph.
        number: Stands for `facts`. It starts out unique, and `StepGraphs` may give it that of an equal key.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.facts: list[Any] = [global_settings()]
        self.obstacle: Obstacle | None = None
        self.number = next(_NUMBERS)
        for name, child in decoder._modules.items():
            # Dynamic RoPE replaces its own buffers, and runs outside the graph.
            if name != "rotary_emb" or not has_dynamic_rope(decoder.config):
                self._add_module(name, child)

    def _add_module(self, path: str, module: nn.Module | None) -> None:
        self.facts += path, type(module)
        if module is None:
            return
        state = vars(module)
        if isinstance(module, nn.Dropout):  # the kernels draw LoRA's masks in training mode only
            self.facts.append(module.training)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            self.facts.append(name)
            self._add_value(tensor)
        for name in itertools.filterfalse(_PASSED_OVER.__contains__, state):
            self.facts.append(name)
            if not self._add_value(value := state[name]) and self.obstacle is None:
                self.obstacle = Obstacle(
                    f"{path}.{name} holds a {type(value).__name__}, whose changes a graph would miss",
                    "Store a number or a tensor on the GPU there, or delete the attribute.",
                )
        for name, child in module._modules.items():
            self._add_module(f"{path}.{name}", child)

    def _add_value(self, value: Any) -> bool:
        """Returns whether the value can be represented."""
        if type(value) in _SCALARS:
            self.facts.append(value)
        elif is_from_bitsandbytes(value) and not isinstance(value, nn.Module):
            self.facts.append(layout_of(value) if isinstance(value, Tensor) else None)
            return self._add_value(vars(value))
        elif isinstance(value, Tensor):
            self.facts.append(layout_of(value))
        elif isinstance(value, np.generic):
            self.facts.append(value.item())
        elif isinstance(value, dict):
            self.facts.append(tuple(map(str, value)))
            return self._add_items(value.values())
        elif isinstance(value, list | tuple | set | frozenset):
            return self._add_items(value)
        elif isinstance(value, functools.partial):
            return self._add_items((value.func, value.args, value.keywords))
        else:
            # No kernel takes a value from a library's own objects, such as accelerate's hooks, so only the kind counts.
            named = value if isinstance(value, FunctionType | MethodType | BuiltinFunctionType | type) else type(value)
            self.facts += named.__module__, named.__qualname__
            return str(named.__module__).partition(".")[0] in LIBRARIES
        return True

    def _add_items(self, items: Collection[Any]) -> bool:
        self.facts.append(len(items))
        return all(map(self._add_value, items))


def is_baked_in_by_value(tensor: Tensor) -> bool:
    """A kernel takes a scalar that is on the CPU by value."""
    return tensor.is_cpu and tensor.numel() == 1


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    if is_baked_in_by_value(tensor):
        return tensor.dtype, repr(tensor.item())
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def global_settings() -> tuple[Any, ...]:
    """These choose cuBLAS's kernels and their precision, and the attention function."""
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        torch.are_deterministic_algorithms_enabled(),
        is_attention_replaced(),
    )
