"""Give a module another class in place, so that its parameters, hooks and name stay."""

from torch import nn


def stock_class_of(module: object) -> type:
    """The class that the module had before the package swapped it."""
    return vars(type(module)).get("stock_class", type(module))


def change_class(module: nn.Module, new: type[nn.Module]) -> None:
    old, module.__class__ = type(module), new
    # accelerate keeps the bound method in `_old_forward`, and puts it in `forward` when its hook is removed.
    for name in ("_old_forward", "forward"):
        if getattr(module.__dict__.get(name), "__func__", None) is old.forward:
            module.__dict__[name] = new.forward.__get__(module)
