"""Tell quickly whether anything in a model has changed, so that the slow look at it need not be repeated."""

import itertools
import operator
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.settings import has_dynamic_rope
from ..layers.bitsandbytes import has_lasting_state
from ..layers.spec import Decoder
from ..layers.user_code import global_hooks
from .cuda_graphs import StepGraphs
from .graph_key import global_settings, is_baked_in_by_value

_HOOKS = operator.attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LAYOUT = Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype")
_CONTAINERS = dict, list, set, tuple
_STOCK_MODELS = "transformers.models."


class Snapshot:
    """Every attribute of a decoder's modules, of their classes and of the config, at any depth.

    A comparison is a few loops inside the interpreter, with no Python code for each module. Most containers are
    compared with a copy. But a snapshot must keep no module and no tensor alive. So it notes the `id` of a module, and
    expires when one is freed and its `id` could be given to another object. A tensor is looked up in its container each
    time, and compared by its layout, since `torch.utils.swap_tensors` refuses one that has a weak reference.
    """

    def __init__(self, decoder: Decoder) -> None:
        contents = _Contents(decoder)
        held = self._held = [contents]

        def expire(_: Any) -> None:
            held.clear()

        self._watched = [weakref.ref(value, expire) for value in contents.weakly_held]
        self._modules = [it for it in self._watched if isinstance(it(), nn.Module)]
        contents.weakly_held.clear()
        # Each of these picks some of these values.
        values = contents.values(contents.mappings())
        self._is_no_tensor = [not isinstance(value, Tensor) for value in values]
        self._has_an_address = list(map(_has_an_address, values))
        self._is_scalar = [_has_an_address(value) and is_baked_in_by_value(value) for value in values]
        self._has_state = [isinstance(value, Tensor) and has_lasting_state(value) for value in values]
        self._readings = self._read(contents)

    def is_current(self, decoder: Decoder) -> bool:
        for contents in self._held.copy():
            try:
                is_same = self._modules[0]() is decoder and not any(contents.empty)
                return is_same and contents.plain == contents.copies and self._read(contents) == self._readings
            except Exception:  # a new value has no plain answer to `==`, or is no tensor where there was one
                break
        return False

    def pin(self) -> list[Any]:
        """References that keep the tensors' present memory allocated, even if the model lets go of it."""
        values = itertools.chain.from_iterable(it.values(it.mappings()) for it in self._held.copy())
        with torch._C.DisableTorchFunctionSubclass():
            return [
                it.untyped_storage() for it in itertools.compress(values, self._has_an_address) if torch.is_tensor(it)
            ]

    def _read(self, contents: "_Contents") -> list[Any]:
        modules, mappings = _resolve(self._modules), contents.mappings()
        values = contents.values(mappings)
        tensors = list(itertools.compress(values, self._has_an_address))
        with torch._C.DisableTorchFunctionSubclass():
            layouts = [list(map(read, tensors)) for read in _LAYOUT]
        return [
            global_settings(),
            list(map(type, modules)),
            list(map(id, map(vars, modules))),
            contents.outline(mappings),
            list(map(type, values)),
            list(map(id, itertools.compress(values, self._is_no_tensor))),
            layouts,
            [repr(scalar.tolist()) for scalar in itertools.compress(values, self._is_scalar)],
            [list(map(id, vars(weight).values())) for weight in itertools.compress(values, self._has_state)],
        ]


def _resolve(references: list[Any]) -> list[Any]:
    return list(map(operator.call, references))


def _has_an_address(value: Any) -> bool:
    """Another library's tensors may only wrap others."""
    is_known = type(value) in (Tensor, nn.Parameter) or (isinstance(value, Tensor) and has_lasting_state(value))
    return is_known and value.layout == torch.strided


def _has_watched_attributes(value: Any) -> bool:
    """Accelerate's hook says whether its module is offloaded."""
    return isinstance(value, nn.Module) or has_lasting_state(value) or type(value).__module__ == "accelerate.hooks"


def _must_not_be_held(value: Any) -> bool:
    """A function may be bound to a module, and the graphs hold the snapshot."""
    if not type(value).__weakrefoffset__ or isinstance(value, _CONTAINERS):
        return False
    return callable(value) or isinstance(value, (Tensor, StepGraphs)) or _has_watched_attributes(value)


class _Contents:
    """Walks a decoder, and sorts the containers that it finds by how they are compared.

    Attributes:
        empty: Those that must stay empty.
        plain, copies: Those whose items may all be held, and a copy of each. `values` and `outline` read the others.
        weakly_held: The modules and functions that it has found. The snapshot takes them away.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.empty: list[Any] = []
        self.plain: list[Any] = []
        self.weakly_held: list[Any] = [decoder]
        self._mappings: list[Any] = []
        self._sequences: list[Any] = []
        self._owners: list[weakref.ref[Any]] = []  # of the mappings that are an object's own attributes
        self._neighbours: list[Any] = []  # what else those containers hold, kept so that its `id` stays its own
        self._seen = {id(decoder)}
        if has_dynamic_rope(decoder.config):  # it replaces its own buffers, and is always called from Python
            self._seen.add(id(decoder.rotary_emb))
            self.weakly_held.append(decoder.rotary_emb)
            self._visit(_HOOKS(decoder.rotary_emb))
        self._visit_container(vars(decoder), decoder)
        self._visit([vars(decoder.config), *global_hooks()])
        module_classes = {type(value) for value in self.weakly_held if isinstance(value, nn.Module)}
        classes = {base for cls in module_classes for base in cls.__mro__[:-1]}
        files = {sys.modules[cls.__module__] for cls in classes if cls.__module__.startswith(_STOCK_MODELS)}
        self.plain += map(vars, classes | files)
        self.copies = [container.copy() for container in self.plain]
        self._seen.clear()

    def mappings(self) -> list[Any]:
        return [*map(vars, _resolve(self._owners)), *self._mappings]

    def values(self, mappings: list[Any]) -> list[Any]:
        by_mapping: Any = map(dict.values, mappings)
        return list(itertools.chain(*by_mapping, *self._sequences))

    def outline(self, mappings: list[Any]) -> list[Any]:
        """The lengths and the keys."""
        return [*map(len, mappings), *map(len, self._sequences), *itertools.chain.from_iterable(mappings)]

    def _visit(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, _CONTAINERS):
                self._visit_container(value)
            elif isinstance(value, Tensor):
                self._visit(vars(value).values() if has_lasting_state(value) else ())
            elif _must_not_be_held(value):
                self.weakly_held.append(value)
                if _has_watched_attributes(value):
                    self._visit_container(vars(value), value)

    def _visit_container(self, container: Any, owner: Any = None) -> None:
        values = container.values() if isinstance(container, dict) else container
        if any(map(_must_not_be_held, values)):
            self._neighbours += itertools.filterfalse(_must_not_be_held, values)
            if owner is not None:
                self._owners.append(weakref.ref(owner))
            else:
                (self._mappings if isinstance(container, dict) else self._sequences).append(container)
        elif not isinstance(container, tuple):
            (self.plain if container else self.empty).append(container)
        self._visit(values)
