"""All that a captured graph has baked in of a model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..models import Backbone
from ..models.settings import has_moving_frequencies

# What else decides which kernels a LoRA layer launches.
_LORA_STATE = ("scaling", "_active_adapter", "merged_adapters")
_SCALARS = frozenset({bool, int, float, str})


class Fingerprint(NamedTuple):
    digest: int
    weights: tuple[Tensor, ...]  # kept alive by its holder, so that a graph never reads freed memory


def fingerprint(backbone: Backbone) -> Fingerprint:
    """The layers' addresses and settings. A graph sees a change of values by itself."""
    facts: list[Any] = []
    weights = []
    for module in _captured_modules(backbone):
        state = module.__dict__
        facts += type(module), *(item for item in state.items() if type(item[1]) in _SCALARS and item[0] != "training")
        if "merged_adapters" in state:
            facts += (repr(state.get(name)) for name in _LORA_STATE)
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if weight is not None:
                facts += weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
                weights.append(weight.data)
    return Fingerprint(hash(tuple(facts)), tuple(weights))


def _captured_modules(backbone: Backbone) -> Iterator[nn.Module]:
    for name, child in backbone.named_children():
        if name != "rotary_emb" or not has_moving_frequencies(backbone.config):
            yield from child.modules()
