"""Everything of a model that a captured graph bakes in: its structure, its tensors' addresses and its settings."""

import functools
import itertools
import operator
import sys
from collections.abc import Collection, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.function import is_attention_replaced
from ..attention.settings import SETTINGS_ATTRIBUTE, has_dynamic_rope
from ..layers.spec import Decoder
from ..layers.stand_in import CONFIG_ATTRIBUTE
from ..layers.user_code import LIBRARIES, VERDICT_ATTRIBUTE, Obstacle, global_hooks

GRAPHS_ATTRIBUTE = "_fa2_graphs"
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
# `decide` looks at the hooks, the settings and `training`, and a step's own key holds what it takes from the config.
_PASSED_OVER = frozenset(
    {*vars(nn.Module()), "config", CONFIG_ATTRIBUTE, SETTINGS_ATTRIBUTE, VERDICT_ATTRIBUTE, GRAPHS_ATTRIBUTE}
)
_REGISTRIES = operator.itemgetter("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")


class GraphKey:
    """What a graph is filed under. The runner takes it once for a `generate` call.

    Attributes:
        facts: Equal for two models exactly when one graph serves both. It refers to no module and no tensor. A graph
            reads its tensors' current values by itself, so only their addresses and layouts are here.
        obstacle: Set if the model has an attribute that `facts` cannot represent. It must then have no graph.
    """

    def __init__(self, decoder: Decoder, *, watch: bool = False) -> None:
        """`watch` keeps what `is_current` needs."""
        self.facts: list[Any] = [_global_settings()]
        self.obstacle: Obstacle | None = None
        self._tensors: list[Tensor] = []
        self._modules: list[nn.Module] = [decoder]
        self._containers: list[Collection[Any]] = []
        for name, child in decoder._modules.items():
            # Dynamic RoPE replaces its own buffers, and runs outside the graph.
            if name != "rotary_emb" or not has_dynamic_rope(decoder.config):
                self._add_module(name, child)
        self._pinned = [tensor.data for tensor in self._tensors]  # so that no graph reads freed memory meanwhile
        self._layouts = list(map(_layout, self._tensors))
        self.facts += self._layouts
        if watch:
            states = [vars(module) for module in self._modules]
            registries = itertools.chain.from_iterable(map(_REGISTRIES, states))
            names = vars(sys.modules[type(decoder).__module__])
            self._containers += (mapping.values() for mapping in (*states, *registries, *global_hooks(), names))
            self._contents = list(self._current_contents())

    def is_current(self) -> bool:
        """Whether the model is still as it was. This compares identities, and costs a fraction of a new key."""
        pairs = itertools.zip_longest(self._current_contents(), self._contents, fillvalue=self)
        return (
            all(itertools.starmap(operator.is_, pairs))
            and list(map(_layout, self._tensors)) == self._layouts
            and _global_settings() == self.facts[0]
        )

    def _current_contents(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._containers)

    def _add_module(self, path: str, module: nn.Module | None) -> None:
        self.facts += path, type(module)
        if module is None:
            return
        state = vars(module)
        self._modules.append(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            self.facts += name, tensor is None
            if tensor is not None:
                self._tensors.append(tensor)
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
        elif isinstance(value, Tensor):
            self.facts.append(Tensor)
            self._tensors.append(value)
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
        self._containers.append(items)
        self.facts.append(len(items))
        return all(map(self._add_value, items))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """A kernel takes a scalar that is on the CPU by value, so that value is baked in."""
    if tensor.is_cpu and tensor.numel() == 1:
        return tensor.dtype, repr(tensor.item())
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _global_settings() -> tuple[Any, ...]:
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
