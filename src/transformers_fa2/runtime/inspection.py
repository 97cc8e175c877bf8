"""What is known of a model, kept from call to call for as long as the model stays as it is."""

from typing import Any

import torch

from ..layers.experts import runs_without_sync
from ..layers.lora import is_dropping
from ..layers.spec import Decoder, DecoderSpec
from .cuda_graphs import graphs_of
from .graph_key import GraphKey
from .snapshot import Snapshot
from .step_sizes import MAX_GRAPH_TOKENS
from .support import RUNNER_PATHS, Decision, FastPath, attention_modules, decide

# A trainer switches between a few states of one model, such as with and without its adapter.
MAX_INSPECTIONS = 4


class Inspection:
    """The decisions on a decoder and its graphs' key. Each walks every module, so it is worked out only once.

    It is stored on the decoder, and so refers to none of its modules.

    Attributes:
        snapshot: None if the model runs on stock's forward pass, which sees every change by itself. A user's code in it
            may change it with each pass, so nothing is kept of such a model.
        has_dropout: Some dropout is active, so two passes over the same tokens differ.
    """

    def __init__(self, decoder: Decoder, spec: DecoderSpec) -> None:
        self._spec = spec
        self._decisions: dict[tuple[Any, ...], Decision] = {}
        self._graph_key: GraphKey | None = None
        self._kv_heads: dict[int, tuple[int, int]] = {}
        self._max_ragged_tokens = 0
        uses_runner = self.decide(decoder, *RUNNER_PATHS)[FastPath.CHUNKED_PREFILL] is None
        self.snapshot = Snapshot(decoder) if uses_runner else None
        self.has_dropout = uses_runner and any(map(is_dropping, decoder.modules()))

    def has_changed(self, decoder: Decoder) -> bool:
        return self.snapshot is not None and not self.snapshot.is_current(decoder)

    def decide(self, decoder: Decoder, *paths: FastPath, cache_dtype: torch.dtype | None = None) -> Decision:
        autocast = (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))
        question = paths, cache_dtype, *autocast
        if question not in self._decisions:
            self._decisions[question] = decide(decoder, self._spec, *paths, cache_dtype=cache_dtype)
        return self._decisions[question].copy()

    def graph_key(self, decoder: Decoder) -> GraphKey:
        if self._graph_key is None:
            self._graph_key = GraphKey(decoder)
        return self._graph_key

    def kv_heads(self, decoder: Decoder) -> dict[int, tuple[int, int]]:
        """The number and the size of the KV heads, by layer index."""
        if not self._kv_heads:
            self._kv_heads = {it.layer_idx: (it.kv_heads, it.head_dim) for it in attention_modules(decoder)}
        return self._kv_heads

    def max_ragged_tokens(self, decoder: Decoder) -> int:
        """For the graph of a prefill. It is fewer where the grouped product of the experts needs a sync."""
        if not self._max_ragged_tokens:
            from ..ops.experts import MAX_STREAMED_TOKENS

            blocks = (layer.mlp for layer in decoder.layers if self._spec.has_experts(layer.mlp))
            self._max_ragged_tokens = MAX_GRAPH_TOKENS if all(map(runs_without_sync, blocks)) else MAX_STREAMED_TOKENS
        return self._max_ragged_tokens


def inspection_of(decoder: Decoder, spec: DecoderSpec) -> Inspection:
    """An earlier one if the model is as it was then, and else a new one."""
    graphs = graphs_of(decoder)
    kept = graphs.inspections
    inspection = next((it for it in kept if not it.has_changed(decoder)), None) or Inspection(decoder, spec)
    if inspection.snapshot is not None:
        graphs.inspections = [inspection, *(it for it in kept if it is not inspection)][:MAX_INSPECTIONS]
    return inspection
