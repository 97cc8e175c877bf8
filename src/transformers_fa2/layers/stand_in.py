"""The base of the classes that replace a stock one. They add no state, so a module switches by its `__class__`."""

import functools
from typing import Any, ClassVar

from torch import nn

from ..attention.settings import is_flash
from .user_code import is_library_code

# The decoder's config, on its norms and MLPs. It may be shared, and switched through another model.
CONFIG_ATTRIBUTE = "_fa2_config"


class StandIn(nn.Module):
    """Mixed in before a stock class, whose `forward` runs wherever ours cannot stand in for it."""

    stock_class: ClassVar[type[nn.Module]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        stock: Any = cls.__bases__[-1]
        if issubclass(stock, StandIn) or hasattr(cls, "stock_class"):
            return
        cls.stock_class = stock

        @functools.wraps(stock.forward)  # other libraries inspect the signature
        def forward(self: StandIn, *args: Any, **kwargs: Any) -> Any:
            output = self.fast_forward(*args, **kwargs)
            return stock.forward(self, *args, **kwargs) if output is None else output

        cls.forward = forward

    def may_stand_in(self) -> bool:
        """Whether the model is on flash attention, and the stock `forward` is unchanged."""
        config = self.__dict__.get(CONFIG_ATTRIBUTE, self.__dict__.get("config"))
        return config is not None and is_flash(config) and is_library_code(self.stock_class.forward)

    def fast_forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the stock `forward` would return, or None to run that."""
        raise NotImplementedError


def change_class(module: nn.Module, new: type[nn.Module]) -> None:
    """Give a module another class in place, so that its parameters, hooks and name stay."""
    old, module.__class__ = type(module), new
    # accelerate keeps the bound method in `_old_forward`, and puts it in `forward` when its hook is removed.
    for name in ("_old_forward", "forward"):
        if getattr(module.__dict__.get(name), "__func__", None) is old.forward:
            module.__dict__[name] = new.forward.__get__(module)
