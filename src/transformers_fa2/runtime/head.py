"""The language model's head as the end of a decode step's graph, which saves a small model's host its launches."""

from collections.abc import Hashable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.spec import DecoderSpec
from ..layers.user_code import why_not_replaceable
from ..ops.availability import without_autocast
from .graph_key import layout_of

# Each graph keeps its output, and the logits of more rows would take far more memory than their hidden states.
MAX_HEAD_ROWS = 16


class Head:
    """The weights of a plain `lm_head`, held for one `generate` call.

    Attributes:
        facts: What a graph bakes in of it.
    """

    def __init__(self, spec: DecoderSpec, model: Any) -> None:
        self._spec, self._config, linear = spec, model.config, model.lm_head
        self._tensors = [tensor.detach() for tensor in (linear.weight, linear.bias) if tensor is not None]
        self.facts: Hashable = *map(layout_of, self._tensors), *spec.logit_settings(model.config)

    @classmethod
    def of(cls, spec: DecoderSpec, model: Any, like: Tensor) -> "Head | None":
        """None unless the head is a plain linear layer with the type and the device of `like`."""
        linear = model.lm_head
        if type(linear) is not nn.Linear or why_not_replaceable(linear, "lm_head", like.device):
            return None
        kinds = {(type(tensor), tensor.dtype, tensor.device) for tensor in linear.parameters()}
        has_numbers = all(isinstance(it, int | float | None) for it in spec.logit_settings(model.config))
        return cls(spec, model) if kinds == {(nn.Parameter, like.dtype, like.device)} and has_numbers else None

    def __call__(self, hidden_states: Tensor) -> Tensor:
        # A step is a graph only if the autocast has the weights' type, so leaving it changes no result.
        with without_autocast(hidden_states.device):
            return self._spec.finish_logits(self._config, F.linear(hidden_states, *self._tensors))
