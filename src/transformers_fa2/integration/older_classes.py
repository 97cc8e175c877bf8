"""The few architectures that bypass `AttentionInterface`, with one attention class for each implementation."""

import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import modeling_flash_attention_utils
from transformers.integrations.flash_attention import get_target_dtype

from ..attention.settings import FLASH_ATTENTION_2, is_flash
from ..layers.stand_in import change_class
from ..layers.user_code import is_library_code
from .wrapping import Change, Method, wrap

ARCHITECTURES = ("bark", "falcon", "gpt_neo", "gptj")
# These classes do not say who is calling, and the settings and the window depend on that.
_CALLER: contextvars.ContextVar[Any] = contextvars.ContextVar("caller", default=None)


def _classes_in(file: Any) -> dict[str, type[nn.Module]]:
    """The file's attention class for each implementation. Newer releases have moved some files to the interface."""
    tables = (value for name, value in vars(file).items() if name.endswith("_ATTENTION_CLASSES"))
    return next((table for table in tables if FLASH_ATTENTION_2 in table), {})


def changes(file: Any) -> Iterator[Change]:
    if classes := _classes_in(file):
        yield wrap(classes[FLASH_ATTENTION_2], "forward", _forward)
        # Older releases import these two names only where flash-attn is installed.
        yield Change(file, "get_target_dtype", getattr(file, "get_target_dtype", get_target_dtype))
        if is_library_code(getattr(file, "_flash_attention_forward", None)):
            yield Change(file, "_flash_attention_forward", _flash_attention_forward)


def _forward(module: nn.Module, stock: Method, *args: Any, **kwargs: Any) -> Any:
    token = _CALLER.set(module)
    try:
        return stock(*args, **kwargs)
    finally:
        _CALLER.reset(token)


def _flash_attention_forward(*args: Any, **kwargs: Any) -> Tensor:
    if (module := _CALLER.get()) is not None and is_flash(config := module.config):
        kwargs |= {"attention_module": module, "attn_implementation": FLASH_ATTENTION_2}
        if config.model_type == "gpt_neo" and config.attention_layers[module.layer_id] == "local":
            kwargs["sliding_window"] = config.window_size  # stock's flash class forgets it
    return modeling_flash_attention_utils._flash_attention_forward(*args, **kwargs)


def sync_older_class(module: Any) -> None:
    """If it is such an attention module, give it the class for its config's implementation."""
    if type(module).__module__.rpartition(".modeling_")[2] in ARCHITECTURES:
        classes = _classes_in(sys.modules[type(module).__module__])
        if type(module) in classes.values() and module.config._attn_implementation in classes:
            change_class(module, classes[module.config._attn_implementation])
            if is_flash(module.config):
                module._flash_attn_uses_top_left_mask = False
