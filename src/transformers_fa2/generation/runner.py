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
    highest = positions.max()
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
        embeds = _embed(backbone, inputs[row_index, column_index])
        cos, sin = (table[0, :-1] for table in backbone.rotary_emb(embeds, position_ids[None]))
        hidden = _run_layers(
            backbone, session, PagedAttention(store, store.advance(counts)), plan.left, embeds, cos, sin
        )
        output.index_copy_(0, target_index, hidden.index_select(0, kept_index).to(dtype))
    store.unwritten.clear()  # the fused kernels write the pages themselves
    return output.unflatten(0, (batch.rows, keep))


def run_decode_step(backbone: Backbone, session: Session, store: Store, inputs: Tensor, positions: Tensor) -> Tensor:
    """`run_batch` for one real token a row, without a look at the inputs and so without a sync."""
    embeds = _embed(backbone, inputs[:, 0])
    cos, sin = (table[:, 0].expand(len(embeds), -1) for table in backbone.rotary_emb(embeds, positions))
    paged = PagedAttention(store, store.advance(np.ones(len(embeds), dtype=np.int64)))
    hidden = _run_layers(backbone, session, paged, store.reach, embeds, cos, sin)
    store.unwritten.clear()
    return hidden.unsqueeze(1)


def _embed(backbone: Backbone, inputs: Tensor) -> Tensor:
    return inputs if inputs.is_floating_point() else backbone.embed_tokens(inputs)


def _run_layers(backbone: Backbone, session: Session, paged: PagedAttention, left: int, *inputs: Tensor) -> Tensor:
    """`inputs` are the embeddings, cos and sin, each with a row for each token."""
    embeds, cos, sin = inputs
    if session.route.why_not_fused is None and embeds.dtype == backbone.embed_tokens.weight.dtype:
        return _run_fused(backbone, session.route, paged, left, inputs)
    plan = Plan(Batch(1, len(embeds)), None, left, flat=True, paged=paged)
    hidden = embeds[None]
    for layer in backbone.layers[: backbone.config.num_hidden_layers]:
        hidden = layer(hidden, attention_mask=None, position_embeddings=(cos[None], sin[None]), **{PLAN: plan})
    return getattr(backbone, backbone.layers[0].self_attn.layer_parts.final_norm)(hidden[0])


def _run_fused(
    backbone: Backbone, route: Route, paged: PagedAttention, left: int, inputs: tuple[Tensor, ...]
) -> Tensor:
    from .fused import FusedLayers

    store, step, embeds = paged.store, paged.step, inputs[0]
    config, rows, layers = backbone.config, len(step.counts), len(store.pools)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads), backbone.layers[0].self_attn.head_dim
    for layer in range(layers):
        store.pool(layer, heads, embeds.dtype, embeds.device)

    if route.why_no_graphs or not paged.is_decode or paged.queries > 1 or rows > MAX_GRAPH_ROWS:
        descriptor = Descriptor(layers, rows, len(embeds), embeds.device)
        descriptor.load(store, step)
        return FusedLayers(backbone, descriptor, left, _splits(paged, rows, heads[0], embeds.device), paged)(*inputs)

    size = bucket(rows)
    shape = size, layers, left, _splits(paged, size, heads[0], embeds.device), inputs[1].dtype
    graphs = graphs_of(backbone)
    with graphs.turn(embeds.device):
        key = route.fingerprint, shape
        if graphs.get(key) is None:
            key = fingerprint(backbone)[0], shape  # a graph is filed under the model that it saw
        graph = graphs.get(key) or Graph(size, layers, inputs)
        graph.descriptor.load(store, step)
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            buffer[:rows] = tensor
        if graph.output is None:
            graphs.capture(key, graph, FusedLayers(backbone, graph.descriptor, left, shape[3], None))
        assert graph.output is not None
        graph.graph.replay()
        return graph.output[:rows].clone()


def _splits(paged: PagedAttention, rows: int, kv_heads: int, device: torch.device) -> int:
    """Enough to fill the GPU, and more where a few long rows would keep it waiting. A graph knows only these two."""
    from ..kernels.decode import MAX_SPLITS, splits_to_fill

    lengths = paged.step.before if paged.store.reach < 0 else np.minimum(paged.step.before, paged.store.reach)
    is_skewed = lengths.max() > max(2048, 3 * lengths.mean())
    return min(splits_to_fill(device, rows * kv_heads) * (8 if is_skewed else 1), MAX_SPLITS)
