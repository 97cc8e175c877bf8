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
from ..layers.bitsandbytes import is_from_bitsandbytes
from ..layers.spec import Decoder
from ..layers.user_code import global_hooks
from .cuda_graphs import StepGraphs
from .graph_key import global_settings, is_baked_in_by_value

_HOOKS = operator.attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LAYOUT = Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype")
_CONTAINERS = dict, list, set
_STOCK_MODELS = "transformers.models."


class Snapshot:
    """Every attribute of a decoder's modules, of their classes and of the config, at any depth.

    A comparison is a few loops inside the interpreter, with no Python code for each module. Most containers are
    compared with a copy. But a snapshot must keep no module and no tensor alive, so of the containers that hold those
    it notes the `id`s, and it expires as soon as one of them is freed and its `id` could be given to another object.
    """

    def __init__(self, decoder: Decoder) -> None:
        contents = _Contents(decoder)
        held = self._held = [contents]

        def expire(_: Any) -> None:
            held.clear()

        self._watched = [weakref.ref(value, expire) for value in contents.weakly_held]
        self._modules = [it for it in self._watched if isinstance(it(), nn.Module)]
        plain = list(filter(_has_an_address, contents.weakly_held))
        self._tensors = list(map(weakref.ref, plain))
        self._scalars = [weakref.ref(tensor) for tensor in plain if is_baked_in_by_value(tensor)]
        contents.weakly_held.clear()
        self._readings = self._read(contents)

    def is_current(self, decoder: Decoder) -> bool:
        for contents in self._held.copy():
            try:
                is_same = self._modules[0]() is decoder and not any(contents.empty)
                return is_same and contents.plain == contents.copies and self._read(contents) == self._readings
            except Exception:  # a new value, such as an array, has no plain answer to `==`
                break
        return False

    def pin(self) -> list[Any]:
        """References that keep the tensors' present memory allocated, even if the model lets go of it."""
        with torch._C.DisableTorchFunctionSubclass():
            return [tensor.untyped_storage() for tensor in _resolve(self._tensors) if tensor is not None]

    def _read(self, contents: "_Contents") -> list[Any]:
        modules, tensors = _resolve(self._modules), _resolve(self._tensors)
        with torch._C.DisableTorchFunctionSubclass():
            layouts = [list(map(read, tensors)) for read in _LAYOUT]
        mappings: list[Any] = [*map(vars, _resolve(contents.owners)), *contents.mappings]
        values: Any = itertools.chain(map(dict.values, mappings), contents.sequences)
        return [
            global_settings(),
            list(map(type, modules)),
            list(map(id, map(vars, modules))),
            list(map(len, itertools.chain(mappings, contents.sequences))),
            list(itertools.chain.from_iterable(mappings)),
            list(map(id, itertools.chain.from_iterable(values))),
            layouts,
            [repr(scalar.tolist()) for scalar in _resolve(self._scalars)],
        ]


def _resolve(references: list[Any]) -> list[Any]:
    return list(map(operator.call, references))


def _has_an_address(value: Any) -> bool:
    """Another library's tensors may only wrap others."""
    is_known = type(value) in (Tensor, nn.Parameter) or (isinstance(value, Tensor) and is_from_bitsandbytes(value))
    return is_known and value.layout == torch.strided


def _has_watched_attributes(value: Any) -> bool:
    """Accelerate's hook says whether its module is offloaded."""
    return isinstance(value, nn.Module) or is_from_bitsandbytes(value) or type(value).__module__ == "accelerate.hooks"


def _is_held_weakly(value: Any) -> bool:
    """A function may be bound to a module, and the graphs hold the snapshot."""
    if not type(value).__weakrefoffset__ or isinstance(value, _CONTAINERS):
        return False
    return callable(value) or isinstance(value, (Tensor, StepGraphs)) or _has_watched_attributes(value)


class _Contents:
    """Walks a decoder, and sorts the containers that it finds by how they are compared.

    Attributes:
        empty: Those that must stay empty.
        plain, copies: Those that hold nothing of `weakly_held`, and a copy of each.
        mappings, sequences: The others.
        owners: Weak references to the objects whose own attributes are among the others.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.empty: list[Any] = []
        self.plain: list[Any] = []
        self.mappings: list[dict[Any, Any]] = []
        self.sequences: list[Any] = []
        self.owners: list[weakref.ref[Any]] = []
        self.weakly_held: list[Any] = [decoder]
        self._neighbours: list[Any] = []  # what else the others hold, kept so that its `id` stays its own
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

    def _visit(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, _CONTAINERS):
                self._visit_container(value)
            elif isinstance(value, tuple):
                self._visit(value)
            elif _is_held_weakly(value):
                self.weakly_held.append(value)
                if _has_watched_attributes(value):
                    self._visit_container(vars(value), value)

    def _visit_container(self, container: Any, owner: Any = None) -> None:
        values = container.values() if isinstance(container, dict) else container
        if not container:
            self.empty.append(container)
        elif not any(map(_is_held_weakly, values)):
            self.plain.append(container)
        else:
            self._neighbours += itertools.filterfalse(_is_held_weakly, values)
            if owner is not None:
                self.owners.append(weakref.ref(owner))
            else:
                (self.mappings if isinstance(container, dict) else self.sequences).append(container)
        self._visit(values)
