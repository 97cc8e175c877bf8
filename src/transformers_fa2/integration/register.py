"""Accept `flash_attention_2` without flash-attn, and serve it wherever transformers looks for an implementation."""

import functools
import inspect
import logging
import weakref
from collections.abc import Iterator
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers import modeling_flash_attention_utils as stock_utils
from transformers.integrations import flash_attention as stock_interface

from ..attention.function import attention_forward, flash_attention_forward
from ..attention.settings import FLASH_ATTENTION_2, FLASH_NAMES
from ..layers.user_code import is_library_code
from ..models import spec_of
from ..ops.attention import flash_attn_func, flash_attn_varlen_func
from ..ops.kvcache import flash_attn_with_kvcache
from ..ops.padding import pad_input, unpad_input
from .hub_kernels import remove_default_kernels
from .masks import flash_attention_mask
from .swapping import sync_classes
from .wrapping import Change, Method, wrap, wrap_function

logger = logging.getLogger(__name__)

# The sub-configs of models that support flash attention, by id. A part that does not, such as a convolutional
# backbone, inherits the request, and would keep the whole model from loading.
_PARTS: weakref.WeakValueDictionary[int, PreTrainedConfig] = weakref.WeakValueDictionary()


def changes() -> Iterator[Change]:
    for check in ("_check_and_adjust_attn_implementation", "get_correct_attn_implementation"):
        yield wrap(PreTrainedModel, check, accept_flash_attention)
    yield wrap(PreTrainedModel, "post_init", _post_init)
    yield wrap(PreTrainedModel, "set_attn_implementation", _set_attn_implementation)
    yield wrap_function(stock_utils, "_lazy_imports", _lazy_imports, ("implementation",))
    for file in (stock_utils, stock_interface):
        if is_library_code(file._flash_attention_forward):  # a user's replacement stays
            yield Change(file, "_flash_attention_forward", flash_attention_forward)


def register_functions() -> None:
    for name in FLASH_NAMES:
        if name in AttentionInterface() and is_library_code(AttentionInterface()[name]):
            AttentionInterface.register(name, attention_forward)
    if is_library_code(AttentionMaskInterface()[FLASH_ATTENTION_2]):
        AttentionMaskInterface.register(FLASH_ATTENTION_2, flash_attention_mask)


def accept_flash_attention(model: PreTrainedModel, stock: Method, *args: Any, **kwargs: Any) -> str:
    """The two checks give their first parameter different names."""
    name = next((name for name in FLASH_NAMES if name in (*args, *kwargs.values())), None)
    if name is not None and model._supports_flash_attn:
        stock_utils.lazy_import_flash_attention(FLASH_ATTENTION_2)
        _note_parts(model.config)
        return name
    if name is not None and id(model.config) in _PARTS:
        logger.info("%s does not support flash attention, and keeps its default.", type(model).__name__)
        model.config._attn_implementation = None
        return stock(None)
    return stock(*args, **kwargs)


def _note_parts(config: PreTrainedConfig) -> None:
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _PARTS[id(part)] = part
        _note_parts(part)


def _post_init(model: PreTrainedModel, stock: Method) -> None:
    stock()
    if (spec := spec_of(model)) is not None and isinstance(model, spec.decoder):
        sync_classes(model)


def _set_attn_implementation(model: PreTrainedModel, stock: Method, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    sync_classes(model)
    remove_default_kernels(model)


def _lazy_imports(stock: Method, kwargs: dict[str, Any]) -> Any:
    """For code that asks transformers for flash-attn's functions, as sentence-transformers does."""
    if kwargs["implementation"] not in FLASH_NAMES:
        return stock(**kwargs)
    functions = _taking_s_aux(flash_attn_func), _taking_s_aux(flash_attn_varlen_func), flash_attn_with_kvcache
    return *functions, pad_input, unpad_input


def _taking_s_aux(function: Method) -> Method:
    """Stock silently drops the sinks unless the signature has them under this name."""

    @functools.wraps(function)
    def renamed(*args: Any, s_aux: Any = None, **kwargs: Any) -> Any:
        return function(*args, **{"sinks": s_aux} | kwargs)

    signature = inspect.signature(function)
    parameters = *signature.parameters.values(), signature.parameters["sinks"].replace(name="s_aux")
    renamed.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return renamed
