"""Wrap a stock method or function, keeping its name, signature and docs."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import wrapt

from ..attention.settings import is_flash
from ..compat import as_keywords, positional_names

Method = Callable[..., Any]


class Change(NamedTuple):
    """An attribute of transformers to set. All are worked out before any is made, since a name may be missing."""

    owner: Any
    name: str
    value: Any


def make_changes(changes: Iterable[Change]) -> None:
    for change in list(changes):
        setattr(*change)


def change_on_import(name: str, changes_for: Callable[[Any], Iterable[Change]]) -> None:
    """Make `changes_for(module)` once the module is imported. Most are never needed, and all take time to import."""
    wrapt.register_post_import_hook(lambda module: make_changes(changes_for(module)), name)


def wrap(cls: type, name: str, wrapper: Method) -> Change:
    """Make `cls.name(self, ...)` call `wrapper(self, stock, ...)`, where `stock` is the bound stock method."""
    own = cls.__dict__.get(name)

    @functools.wraps(getattr(cls, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An inherited method is looked up on each call, so that later changes to the base class still apply.
        stock = getattr(super(cls, self), name) if own is None else functools.partial(own, self)
        return wrapper(self, stock, *args, **kwargs)

    return Change(cls, name, method)


def wrap_flash(cls: type, name: str, wrapper: Method, applies_to: Callable[[Any], bool] | None = None) -> Change:
    """`wrap` for models on flash attention, or some of them. `wrapper(self, stock, kwargs)` gets arguments by name."""
    names = positional_names(getattr(cls, name))

    def dispatch(self: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not is_flash(self.config) or (applies_to is not None and not applies_to(self)):
            return stock(*args, **kwargs)
        return wrapper(self, stock, as_keywords(names, args, kwargs))

    return wrap(cls, name, dispatch)


def wrap_function(owner: Any, name: str, wrapper: Method, needs: tuple[str, ...]) -> Change:
    """For a function that every model goes through. `wrapper(stock, kwargs)` `needs` some of its arguments by name."""
    stock = getattr(owner, name)
    names = positional_names(stock)
    if missing := [parameter for parameter in needs if parameter not in names]:
        raise AttributeError(f"{name} has no parameter {missing[0]!r}")

    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, as_keywords(names, args, kwargs))

    return Change(owner, name, staticmethod(function) if isinstance(owner, type) else function)
