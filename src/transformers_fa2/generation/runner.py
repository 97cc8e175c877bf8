"""Our own loop over a plain model's layers, for a forward pass over a `FlashCache` without gradients."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..cache import Store
from ..cache.pages import Counts
from ..models import Backbone
from ..models.paged import PagedAttention
from ..models.plan import PLAN, Plan
from ..models.settings import has_moving_frequencies
from ..ops.transfer import upload
from ..padding import Batch
from .descriptor import Descriptor
from .graphs import Graph, bucket, graphs_of
from .route import Route, fingerprint

# Rows share a chunk up to the first size, which is ample for the matrix units. One row stays whole up to the second,
# since attention is fastest when it needs nothing from the cache.
CHUNK_TOKENS = 16_384
ROW_TOKENS = 32_768
# Beyond this the host is no longer what a step waits for.
MAX_GRAPH_ROWS = 1024


@dataclass
class Session:
    """What one `generate` call knows, and a lone forward pass would have to find out each time."""

    route: Route
    chunk_tokens: int | None = None
    defers_stop: bool = False
    has_checked_inputs: bool = False  # later inputs come from `generate`: a real token a row, at the next position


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


def run_batch(backbone: Backbone, session: Session, store: Store, plan: Plan, inputs: Tensor, keep: int) -> Tensor:
    """The last hidden states of the last `keep` columns, or of all for 0. `inputs` are ids or embeddings."""
    batch, device = plan.batch, backbone.embed_tokens.weight.device
    keep = min(keep or batch.columns, batch.columns)
    real = store.new_columns
    rows, columns = np.nonzero(real)
    positions = batch.column_positions().numpy()
    # Dynamic and long RoPE take their frequencies from the highest position, so each chunk is shown the batch's.
    highest = np.array([positions.max()] * has_moving_frequencies(backbone.config), dtype=np.int64)
    dtype = inputs.dtype if inputs.is_floating_point() else backbone.embed_tokens.weight.dtype
    output = torch.zeros(batch.rows * keep, backbone.config.hidden_size, dtype=dtype, device=device)

    start = 0
    for counts in chunks(real.sum(1), session.chunk_tokens):
        part = slice(start, start := start + counts.sum())
        row, column = rows[part], columns[part]
        kept = np.flatnonzero(column >= batch.columns - keep)
        targets = row[kept] * keep + column[kept] - (batch.columns - keep)
        parts = row, column, np.append(positions[row, column], highest), kept, targets
        joined = upload(torch.from_numpy(np.concatenate(parts)), device)
        row_index, column_index, position_ids, kept_index, target_index = joined.split([len(part) for part in parts])
        paged = PagedAttention(store, store.advance(counts))
        hidden = _run_layers(backbone, session.route, paged, inputs[row_index, column_index], position_ids)
        output.index_copy_(0, target_index, hidden.index_select(0, kept_index).to(dtype))
    store.unwritten.clear()  # the fused kernels write the pages themselves
    return output.unflatten(0, (batch.rows, keep))


def run_decode_step(backbone: Backbone, session: Session, store: Store, inputs: Tensor, positions: Tensor) -> Tensor:
    """`run_batch` for one real token a row, without a look at the inputs and so without a sync."""
    paged = PagedAttention(store, store.advance(np.ones(len(inputs), dtype=np.int64)))
    hidden = _run_layers(backbone, session.route, paged, inputs.squeeze(1), positions.expand(len(inputs), 1).squeeze(1))
    store.unwritten.clear()
    return hidden.unsqueeze(1)


def _embed(backbone: Backbone, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The embeddings, cos and sin, each with a row for each token. A last position may belong to no token."""
    embeds = tokens if tokens.is_floating_point() else backbone.embed_tokens(tokens)
    cos, sin = (table[0, : len(embeds)] for table in backbone.rotary_emb(embeds, positions[None]))
    return embeds, cos, sin


def _run_layers(backbone: Backbone, route: Route, paged: PagedAttention, tokens: Tensor, positions: Tensor) -> Tensor:
    """`tokens` are `(tokens,)` ids or `(tokens, hidden_size)` embeddings."""
    weight = backbone.embed_tokens.weight
    if route.why_not_fused is None and not (tokens.is_floating_point() and tokens.dtype != weight.dtype):
        return _run_fused(backbone, route, paged, tokens, positions)
    hidden, cos, sin = (tensor[None] for tensor in _embed(backbone, tokens, positions))
    plan = Plan(Batch(1, len(tokens)), None, paged.store.reach, flat=True, paged=paged)
    for layer in backbone.layers[: backbone.config.num_hidden_layers]:
        hidden = layer(hidden, attention_mask=None, position_embeddings=(cos, sin), **{PLAN: plan})
    return getattr(backbone, backbone.layers[0].self_attn.layer_parts.final_norm)(hidden[0])


def _run_fused(backbone: Backbone, route: Route, paged: PagedAttention, tokens: Tensor, positions: Tensor) -> Tensor:
    from .fused import FusedLayers

    store, step, weight = paged.store, paged.step, backbone.embed_tokens.weight
    config, rows, layers = backbone.config, len(step.counts), len(store.pools)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads), backbone.layers[0].self_attn.head_dim
    for layer, pool in enumerate(store.pools):
        if pool is None or layer == 0:  # the first one stands for all in the check of shape and device
            store.pool(layer, heads, weight.dtype, weight.device)

    if route.why_no_graphs or not paged.is_decode or paged.queries > 1 or rows > MAX_GRAPH_ROWS:
        descriptor = Descriptor(layers, rows, len(tokens), weight.device)
        descriptor.load(store, step)
        fused = FusedLayers(backbone, descriptor, store.reach, _splits(paged, rows, heads[0], weight.device), paged)
        return fused(*_embed(backbone, tokens, positions))

    # Frequencies that move are decided on the host, so that kind of RoPE stays outside the graph.
    inputs = _embed(backbone, tokens, positions) if has_moving_frequencies(config) else (tokens, positions)
    size = bucket(rows)
    splits = _splits(paged, size, heads[0], weight.device)
    shape = size, layers, store.reach, splits, *(tensor.dtype for tensor in inputs)
    graphs = graphs_of(backbone)
    with graphs.turn(weight.device):
        key = route.fingerprint, shape
        if graphs.get(key) is None:
            key = fingerprint(backbone)[0], shape  # a graph is filed under the model that it saw
        graph = graphs.get(key) or Graph(size, layers, inputs)
        graph.descriptor.load(store, step)
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            buffer[:rows].copy_(tensor)
        if graph.output is None:
            fused = FusedLayers(backbone, graph.descriptor, store.reach, splits, None)
            graphs.capture(key, graph, fused if len(inputs) == 3 else lambda *ids: fused(*_embed(backbone, *ids)))
        assert graph.output is not None
        graph.graph.replay()
        return graph.output[:rows].clone()


def _splits(paged: PagedAttention, rows: int, kv_heads: int, device: torch.device) -> int:
    """Enough to fill the GPU, and more where a few long rows would keep it waiting. A graph knows only these two."""
    from ..kernels.decode import MAX_SPLITS, splits_to_fill

    lengths = paged.step.before if paged.store.reach < 0 else np.minimum(paged.step.before, paged.store.reach)
    is_skewed = lengths.max() > max(2048, 3 * lengths.mean())
    return min(splits_to_fill(device, rows * kv_heads) * (8 if is_skewed else 1), MAX_SPLITS)
