"""The Hub kernels that `from_pretrained` installs by default, on a model that asks for flash attention.

They replace the `forward` of norms and activations, which would switch off a family's fast paths, so a family does not
get them. Another architecture does, unless they cannot be downloaded. Kernels that a user asks for, with
`use_kernels=True` or `kernel_config`, are installed as in stock.
"""

import logging
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..attention.settings import is_flash
from .pretrained import LOADING
from .swapping import decoders
from .wrapping import Change, Method, wrap

logger = logging.getLogger(__name__)

# True on a model, and on the decoders in it, whose Hub kernels nobody asked for.
_BY_DEFAULT_ATTRIBUTE = "_fa2_has_default_kernels"


def changes() -> Iterator[Change]:
    yield wrap(PreTrainedModel, "set_use_kernels", _set_use_kernels)


def _set_use_kernels(model: PreTrainedModel, stock: Method, use_kernels: bool, *args: Any, **kwargs: Any) -> None:
    loading = LOADING.get()
    # `train` and `eval` repeat this call, with nothing but a mode, on a model that has kernels.
    is_repeated = model.__dict__.get(_BY_DEFAULT_ATTRIBUTE, False) and not args and list(kwargs) == ["mode"]
    is_default = is_repeated or (loading is not None and not loading.asks_for_kernels)
    use_kernels = use_kernels and not (is_default and _has_flash_decoder(model))
    try:
        stock(use_kernels, *args, **kwargs)
    except Exception as error:  # the Hub's client and `kernels` each report a failed download in their own way
        if not (is_default and any(is_flash(it.config) for it in model.modules() if isinstance(it, PreTrainedModel))):
            raise
        logger.warning("The model runs without the Hub's default kernels, which did not load: %s", error)
        model.reset_kernels()
        use_kernels = False
    for owner in (model, *(decoder for decoder, _ in decoders(model))):
        owner.__dict__.pop(_BY_DEFAULT_ATTRIBUTE, None)
        if is_default and use_kernels:
            owner.__dict__[_BY_DEFAULT_ATTRIBUTE] = True


def remove_default_kernels(model: nn.Module) -> None:
    """For a model that was loaded with another attention, and has just been switched."""
    for owner in model.modules():
        if owner.__dict__.get(_BY_DEFAULT_ATTRIBUTE) and _has_flash_decoder(owner):
            owner.reset_kernels()  # type: ignore[operator]
            del owner.__dict__[_BY_DEFAULT_ATTRIBUTE]


def _has_flash_decoder(model: nn.Module) -> bool:
    return any(is_flash(decoder.config) for decoder, _ in decoders(model))
