"""What is known of a model, kept from call to call for as long as the model stays as it is."""

from typing import Any

import torch

from ..layers.lora import is_dropping
from ..layers.spec import Decoder, DecoderSpec
from .cuda_graphs import graphs_of
from .graph_key import GraphKey
from .snapshot import Snapshot
from .support import Decision, FastPath, decide


class Inspection:
    """The decisions on a decoder and its graphs' key. Each walks every module, so it is worked out only once.

    It is stored on the decoder, and so refers to none of its modules.

    Attributes:
        has_dropout: Some dropout is active, so two passes over the same tokens differ.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.snapshot = Snapshot(decoder)
        self.has_dropout = any(map(is_dropping, decoder.modules()))
        self._decisions: dict[tuple[Any, ...], Decision] = {}
        self._graph_key: GraphKey | None = None
        self._kv_heads: dict[int, tuple[int, int]] = {}

    def decide(
        self, decoder: Decoder, spec: DecoderSpec, *paths: FastPath, cache_dtype: torch.dtype | None = None
    ) -> Decision:
        autocast = (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))
        question = paths, cache_dtype, *autocast
        if question not in self._decisions:
            self._decisions[question] = decide(decoder, spec, *paths, cache_dtype=cache_dtype)
        return self._decisions[question].copy()

    def graph_key(self, decoder: Decoder) -> GraphKey:
        if self._graph_key is None:
            self._graph_key = GraphKey(decoder)
        return self._graph_key

    def kv_heads(self, attentions: list[Any]) -> dict[int, tuple[int, int]]:
        """The number and the size of the KV heads, by layer index."""
        if not self._kv_heads:
            self._kv_heads = {module.layer_idx: (module.kv_heads, module.head_dim) for module in attentions}
        return self._kv_heads


def inspection_of(decoder: Decoder) -> Inspection:
    """The last one if nothing has changed since, and else a new one."""
    graphs = graphs_of(decoder)
    inspection = graphs.inspection
    if inspection is None or not inspection.snapshot.is_current(decoder):
        inspection = graphs.inspection = Inspection(decoder)
    return inspection
