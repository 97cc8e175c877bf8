"""Wrap parts of a module only once the program imports it, since most are never needed and all take time to import."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .wrapping import Change

ChangesFor = Callable[[Any], Iterable[Change]]


def change_on_import(name: str, changes_for: ChangesFor) -> None:
    """Make the changes that `changes_for(module)` yields, now if the module is there, or else when it arrives."""
    if sys.modules.get(name) is not None:
        _apply(changes_for, sys.modules[name])
        return
    _FINDER.awaited[name] = changes_for
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _apply(changes_for: ChangesFor, module: ModuleType) -> None:
    for change in list(changes_for(module)):
        setattr(*change)


class _Finder(importlib.abc.MetaPathFinder):
    """Lets the other finders find an awaited module, and adds a step to the end of its loading."""

    def __init__(self) -> None:
        self.awaited: dict[str, ChangesFor] = {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (changes_for := self.awaited.pop(fullname, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.awaited[fullname] = changes_for  # the caller may only be asking whether the module exists
        if spec is not None:
            spec.loader = _Loader(spec.loader, changes_for)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()


class _Loader:
    """Stands in for a loader until the module runs."""

    def __init__(self, loader: Any, changes_for: ChangesFor) -> None:
        self._loader, self._changes_for = loader, changes_for

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _apply(self._changes_for, module)
