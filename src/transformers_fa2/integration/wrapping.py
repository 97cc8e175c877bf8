"""Wrap a method of a stock class in place, keeping its name, signature and docs."""

import functools
from collections.abc import Callable
from typing import Any

from ..compat import as_keywords, positional_names
from ..models.settings import is_flash

Method = Callable[..., Any]


def wrap(cls: type, name: str, wrapper: Method) -> None:
    """Make `cls.name(self, ...)` call `wrapper(self, stock, ...)`, where `stock` is the bound stock method."""
    own = cls.__dict__.get(name)

    @functools.wraps(getattr(cls, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An inherited method is looked up on each call, so that later changes to the base class still apply.
        stock = getattr(super(cls, self), name) if own is None else functools.partial(own, self)
        return wrapper(self, stock, *args, **kwargs)

    setattr(cls, name, method)


def wrap_flash(cls: type, name: str, wrapper: Method) -> None:
    """`wrap` for models on flash attention only. `wrapper(self, stock, kwargs)` gets every argument by name."""
    names = positional_names(getattr(cls, name))

    def dispatch(self: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not is_flash(self.config):
            return stock(*args, **kwargs)
        return wrapper(self, stock, as_keywords(names, args, kwargs))

    wrap(cls, name, dispatch)
