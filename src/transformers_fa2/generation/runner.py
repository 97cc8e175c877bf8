"""Our own loop over a plain model's layers, for a forward pass over a `FlashCache` without gradients."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..cache import Step, Store
from ..cache.pages import Counts
from ..models import Backbone, FlashAttention2
from ..models.attention import fp8_cache_scales
from ..models.paged import PagedAttention
from ..models.plan import Plan
from ..models.settings import has_moving_frequencies
from ..ops.transfer import upload
from ..padding import Batch
from .descriptor import Descriptor
from .fingerprint import Fingerprint, fingerprint
from .graphs import Graph, bucket, graphs_of
from .route import Route, choose_route
from .unfused import run_unfused

# Rows share a chunk up to the first size, which is ample for the matrix units. One row stays whole up to the second,
# since attention is fastest when it needs nothing from the cache.
CHUNK_TOKENS = 16_384
ROW_TOKENS = 32_768
# Beyond this the host is no longer what a step waits for.
MAX_GRAPH_ROWS = 1024


def chunks(counts: Counts, limit: int | None) -> Iterator[Counts]:
    """Cut the rows' tokens, laid end to end, into chunks. Yields how many tokens each row has in each."""
    shared, alone = (min(size, limit or size) for size in (CHUNK_TOKENS, ROW_TOKENS))
    ends = counts.cumsum()
    start = 0
    while start < ends[-1]:
        row_ends = ends[ends > start]
        whole = row_ends[row_ends <= start + shared]
        end = whole[-1] if len(whole) else min(row_ends[0], start + alone)
        yield np.diff(np.clip(ends, start, end), prepend=start)
        start = end


class Runner:
    """Lives for one `generate` call, or one lone forward pass. The host bounds a small model's step, so what does not
    change between steps is looked up here, once.
    """

    def __init__(self, backbone: Backbone, attention: type[FlashAttention2], store: Store) -> None:
        config = backbone.config
        if len(store.pools) != config.num_hidden_layers:
            raise ValueError(f"The cache has {len(store.pools)} layers, but the model has {config.num_hidden_layers}.")
        self.backbone, self.attention, self.store = backbone, attention, store
        store.expect([fp8_cache_scales(getattr(layer, "self_attn", layer)) for layer in backbone.layers])
        self.route = choose_route(backbone, attention, store.stored_dtype)
        self.chunk_tokens: int | None = None
        self.defers_stop = False
        self.trusts_steps = False  # that after the prefill each pass brings a real token a row, at the next position
        self.has_prefilled = False
        self._kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self._has_moving_frequencies = has_moving_frequencies(config)
        self._fingerprint: Fingerprint | None = None

    def run_batch(self, batch: Batch, inputs: Tensor, keep: int) -> Tensor:
        """The last hidden states of the last `keep` columns, or of all for 0. `inputs` are ids or embeddings."""
        store, weight = self.store, self.backbone.embed_tokens.weight
        keep = min(keep or batch.columns, batch.columns)
        rows, columns = np.nonzero(store.new_columns)
        positions = batch.column_positions().numpy()
        # Dynamic and long RoPE take their frequencies from the highest position, so each chunk is shown the batch's.
        highest = np.array([positions.max()] * self._has_moving_frequencies, dtype=np.int64)
        like = inputs if inputs.is_floating_point() else weight
        output = like.new_zeros(batch.rows * keep, self.backbone.config.hidden_size)
        if self.route.why_not_fused is None and like.dtype != weight.dtype:
            reason = "the embeddings differ from the weights in type"
            self.route = Route(None, reason, reason)

        start = 0
        for counts in chunks(store.new_columns.sum(1), self.chunk_tokens):
            part = slice(start, start := start + counts.sum())
            row, column = rows[part], columns[part]
            kept = np.flatnonzero(column >= batch.columns - keep)
            targets = row[kept] * keep + column[kept] - (batch.columns - keep)
            parts = row, column, np.append(positions[row, column], highest), kept, targets
            joined = upload(torch.from_numpy(np.concatenate(parts)), weight.device)
            row_index, column_index, position_ids, kept_index, target_index = joined.split(list(map(len, parts)))
            hidden = self._run_layers(counts, inputs[row_index, column_index], position_ids)
            output.index_copy_(0, target_index, hidden.index_select(0, kept_index).to(output.dtype))
        self.has_prefilled = True
        store.unwritten.clear()  # the fused kernels write the pages themselves
        return output.unflatten(0, (batch.rows, keep))

    def run_decode_step(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """`run_batch` for one real token a row, without a look at the inputs and so without a sync."""
        rows = inputs.shape[0]
        hidden = self._run_layers(np.ones(rows, dtype=np.int64), inputs.squeeze(1), positions.squeeze(1).expand(rows))
        self.store.unwritten.clear()
        return hidden.unsqueeze(1)

    def _embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings, cos and sin, each with a row for each token. A last position may belong to no token."""
        embeds = tokens if tokens.is_floating_point() else self.backbone.embed_tokens(tokens)
        cos, sin = (table[0, : len(embeds)] for table in self.backbone.rotary_emb(embeds, positions[None]))
        return embeds, cos, sin

    def _run_layers(self, counts: Counts, tokens: Tensor, positions: Tensor) -> Tensor:
        """`tokens` are `(tokens,)` ids or `(tokens, hidden_size)` embeddings: `counts` of each row."""
        backbone, store, route = self.backbone, self.store, self.route
        step, layers = store.advance(counts), len(store.pools)
        if route.why_not_fused:
            hidden, cos, sin = (tensor[None] for tensor in self._embed(tokens, positions))
            plan = Plan(Batch(1, len(tokens)), None, store.reach, flat=True, paged=PagedAttention(store, step))
            return run_unfused(backbone, hidden, (cos, sin), plan)[0]

        if not self.has_prefilled:
            heads, weight = (self._kv_heads, backbone.layers[0].self_attn.head_dim), backbone.embed_tokens.weight
            for layer in range(layers):
                store.pool(layer, heads, weight.dtype, weight.device)
        if (
            route.why_no_graphs is None
            and len(counts) <= MAX_GRAPH_ROWS
            and store.before.columns
            and (counts == 1).all()
        ):
            return self._replay(step, tokens, positions)
        descriptor = Descriptor(layers, len(counts), len(tokens), tokens.device)
        descriptor.load(store, step)
        splits = self._splits(step, len(counts), tokens.device)
        return self._fused(descriptor, splits, PagedAttention(store, step))(*self._embed(tokens, positions))

    def _fused(self, descriptor: Descriptor, splits: int, paged: PagedAttention | None) -> Callable[..., Tensor]:
        from .fused import FusedLayers

        return FusedLayers(self.backbone, descriptor, self.store.reach, splits, paged, self.store.is_fp8)

    def _replay(self, step: Step, tokens: Tensor, positions: Tensor) -> Tensor:
        # Frequencies that move are decided on the host, so that kind of RoPE stays outside the graph.
        inputs = self._embed(tokens, positions) if self._has_moving_frequencies else (tokens, positions)
        rows, layers, device = len(step.counts), len(self.store.pools), tokens.device
        size = bucket(rows)
        splits = self._splits(step, size, device)
        shape = size, layers, self.store.reach, self.store.is_fp8, splits, *(tensor.dtype for tensor in inputs)
        graphs = graphs_of(self.backbone)
        with graphs.turn(device):
            graph = None if self._fingerprint is None else graphs.get((self._fingerprint.digest, shape))
            if graph is None:  # look again before any capture: a graph is filed under the model that it saw
                self._fingerprint = fingerprint(self.backbone)
                key = self._fingerprint.digest, shape
                graph = graphs.get(key) or Graph(size, layers, inputs)
            graph.descriptor.load(self.store, step)
            for buffer, tensor in zip(graph.inputs, inputs, strict=True):
                (buffer if rows == size else buffer[:rows]).copy_(tensor)
            if graph.output is None:
                fused = self._fused(graph.descriptor, splits, None)
                graphs.capture(key, graph, fused if len(inputs) == 3 else lambda *ids: fused(*self._embed(*ids)))
            assert graph.output is not None
            graph.graph.replay()
            return graph.output[:rows].clone()

    def _splits(self, step: Step, rows: int, device: torch.device) -> int:
        """Enough to fill the GPU, and more where a few long rows would keep it waiting. Each choice is a graph."""
        from ..kernels.decode import MAX_SPLITS, splits_to_fill
        from ..kernels.fp8.decode import fp8_splits_to_fill

        to_fill = fp8_splits_to_fill if self.store.is_fp8 else splits_to_fill
        splits, reach = to_fill(device, rows * self._kv_heads), self.store.reach
        if len(step.before) < 4:
            return splits
        lengths = step.before if reach < 0 else np.minimum(step.before, reach)
        return min(8 * splits, MAX_SPLITS) if lengths.max() > max(2048, 3 * lengths.sum() / len(lengths)) else splits
