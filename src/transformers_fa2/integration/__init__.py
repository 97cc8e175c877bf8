"""Every wrap of a stock class. A model that does not ask for `flash_attention_2` passes straight through them."""

from ..models import ATTENTION_CLASSES
from . import backbone, continuous_batching, generation, heads, loading, quantizer
from .description import describe
from .patching import patch, unpatch


def install() -> None:
    for shared in (loading, generation, continuous_batching, quantizer):
        shared.install_shared()
    for attention in ATTENTION_CLASSES.values():
        for part in (loading, backbone, heads, generation, continuous_batching):
            part.install(attention)


__all__ = ["describe", "install", "patch", "unpatch"]
