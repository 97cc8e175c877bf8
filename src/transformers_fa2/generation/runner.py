"""Our own loop over a plain model's layers, for a forward pass over a `FlashCache` without gradients."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..cache import BlockManager, CacheStep
from ..cache.block_table import Counts
from ..models import Backbone, FlashAttention2
from ..models.attention import fp8_cache_scales
from ..models.paged import PagedAttention
from ..models.plain import Obstacle
from ..models.plan import Plan
from ..models.settings import has_moving_frequencies
from ..ops.host_copy import upload
from ..padding import Batch
from .descriptor import Descriptor
from .fingerprint import Fingerprint
from .graphs import DecodeGraphs, DecodeStep, ModelKey, bucket, graphs_of
from .route import ONE_HALF_TYPE, Route, attention_by_layer, choose_route, report_lost_graphs, why_no_flash_cache
from .unfused import run_unfused

# Rows share a chunk up to the first size, which is ample for the matrix units. One row stays whole up to the second,
# since attention is fastest when it needs nothing from the cache.
CHUNK_TOKENS = 16_384
ROW_TOKENS = 32_768
# Beyond this the host is no longer what a step waits for.
MAX_GRAPH_ROWS = 1024
# A failed capture is tried again at the next step, since another thread may have broken it by chance.
MAX_FAILED_CAPTURES = 3


class ModelChanged(Exception):
    """A decode step has found that the model is no longer the one that it was planned for, and must be repeated."""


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
    """Runs a model's layers over a `FlashCache`, for one `generate` call or one lone forward pass.

    The host bounds a small model's step, so what does not change between steps is looked up here, once.
    """

    def __init__(self, backbone: Backbone, attention: type[FlashAttention2], block_manager: BlockManager) -> None:
        self.backbone, self.attention, self.block_manager = backbone, attention, block_manager
        self.chunk_tokens: int | None = None
        self.is_generating = False
        self.watches_model = False  # whether a user's code runs between the steps, and may change the model
        self.defers_stop = False
        self.trusts_steps = False  # whether each pass after the prefill brings the next real token of every row
        self.has_prefilled = False
        self._failed_captures = 0
        self._checks_after_launch = False
        self._look_at_model()

    def _look_at_model(self) -> None:
        backbone, block_manager, layers = self.backbone, self.block_manager, self.backbone.config.num_hidden_layers
        if len(block_manager.pools) != layers:
            raise ValueError(f"The cache has {len(block_manager.pools)} layers, but the model has {layers}.")
        if obstacle := why_no_flash_cache(backbone):
            raise ValueError(f"This model cannot use a FlashCache, because {obstacle.reason}. {obstacle.remedy}")
        self._attentions = dict(attention_by_layer(backbone))
        block_manager.expect({layer: fp8_cache_scales(module) for layer, module in self._attentions.items()})
        self.route = choose_route(backbone, self.attention, block_manager.stored_dtype)
        self._has_moving_frequencies = has_moving_frequencies(backbone.config)
        self._most_kv_heads: int | None = None  # known once the fused layers have their pages
        self._fingerprint: Fingerprint | None = None
        self._model_key: ModelKey | None = None

    def watch_model(self, is_decode_step: bool) -> None:
        """Before a pass, notice any change to the model since the last one.

        For a step that will replay a graph, the check is put off until after the launch, so that the GPU works
        meanwhile. If the model has changed, that step raises `ModelChanged`.
        """
        replays = self._model_key is not None and self.route.why_no_graphs is None
        self._checks_after_launch = is_decode_step and replays and not self._has_moving_frequencies
        if self._checks_after_launch:
            return
        if self._fingerprint is not None and not self._fingerprint.is_current():
            self._look_at_model()
            self._take_route(self.route)
        if self.route.why_not_chunked is None:  # otherwise the stock forward runs, and sees every change
            self._fingerprint = self._fingerprint or self._take_fingerprint()

    def _take_fingerprint(self) -> Fingerprint:
        return Fingerprint(self.backbone, watch=self.watches_model)

    def _take_route(self, route: Route) -> None:
        self.route = route
        if self.is_generating:
            report_lost_graphs(self.backbone, route.why_no_graphs)

    def run_batch(self, batch: Batch, inputs: Tensor, keep: int) -> Tensor:
        """The last hidden states of the last `keep` columns, or of all for 0. `inputs` are ids or embeddings."""
        block_manager, weight = self.block_manager, self.backbone.embed_tokens.weight
        keep = min(keep or batch.columns, batch.columns)
        rows, columns = np.nonzero(block_manager.new_columns)
        inputs, positions = inputs.to(weight.device), batch.column_positions().numpy()
        like = inputs if inputs.is_floating_point() else weight
        output = like.new_zeros(batch.rows * keep, self.backbone.config.hidden_size)
        if self.route.why_not_fused is None and like.dtype != weight.dtype:
            obstacle = Obstacle("inputs_embeds differs from the weights in type", ONE_HALF_TYPE)
            self._take_route(Route(None, obstacle, obstacle))

        start = 0
        for counts in chunks(block_manager.new_columns.sum(1), self.chunk_tokens):
            end = start + counts.sum()
            row, column = rows[start:end], columns[start:end]
            start = end
            kept = np.flatnonzero(column >= batch.columns - keep)
            targets = row[kept] * keep + column[kept] - (batch.columns - keep)
            parts = row, column, kept, targets
            joined = upload(torch.from_numpy(np.concatenate(parts)), weight.device)
            row_index, column_index, kept_index, target_index = joined.split(list(map(len, parts)))
            chunk_positions = positions[row, column]
            if self._has_moving_frequencies:  # they follow the highest position, so each chunk is shown the batch's
                chunk_positions = np.append(chunk_positions, positions.max())
            position_ids = upload(torch.from_numpy(chunk_positions), weight.device)
            hidden = self._run_layers(counts, inputs[row_index, column_index], position_ids)
            output.index_copy_(0, target_index, hidden.index_select(0, kept_index).to(output.dtype))
        self.has_prefilled = True
        block_manager.unwritten.clear()  # the fused kernels write the pages themselves
        return output.unflatten(0, (batch.rows, keep))

    def run_decode_step(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """`run_batch` for one real token a row, without a look at the inputs and so without a sync."""
        rows, device = inputs.shape[0], self.backbone.embed_tokens.weight.device
        tokens, positions = inputs.to(device).squeeze(1), positions.to(device).squeeze(1).expand(rows)
        hidden = self._run_layers(np.ones(rows, dtype=np.int64), tokens, positions)
        self.block_manager.unwritten.clear()
        return hidden.unsqueeze(1)

    def _embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings, cos and sin, each with a row for each token. A last position may belong to no token."""
        embeds = tokens if tokens.is_floating_point() else self.backbone.embed_tokens(tokens)
        cos, sin = (table[0, : len(embeds)] for table in self.backbone.rotary_emb(embeds, positions[None]))
        return embeds, cos, sin

    def _run_layers(self, counts: Counts, tokens: Tensor, positions: Tensor) -> Tensor:
        """`tokens` are `(tokens,)` ids or `(tokens, hidden_size)` embeddings: `counts` of each row."""
        backbone, block_manager, route = self.backbone, self.block_manager, self.route
        step, layers = block_manager.advance(counts), len(block_manager.pools)
        if route.why_not_fused:
            hidden, cos, sin = (tensor[None] for tensor in self._embed(tokens, positions))
            plan = Plan(
                Batch(1, len(tokens)),
                None,
                block_manager.window_left,
                flat=True,
                paged=PagedAttention(block_manager, step),
            )
            return run_unfused(backbone, hidden, (cos, sin), plan)[0]

        if self._most_kv_heads is None or not block_manager.before.columns:
            self._most_kv_heads = self._allocate_pages()
        is_decode_step = block_manager.before.columns and (counts == 1).all()
        if is_decode_step and len(counts) <= MAX_GRAPH_ROWS and self._can_use_graphs():
            return self._replay(step, tokens, positions)
        descriptor = Descriptor(layers, len(counts), len(tokens), tokens.device)
        descriptor.load(block_manager, step)
        splits = self._splits(step, len(counts), tokens.device)
        return self._fused(descriptor, splits, PagedAttention(block_manager, step))(*self._embed(tokens, positions))

    def _fused(self, descriptor: Descriptor, splits: int, paged: PagedAttention | None) -> Callable[..., Tensor]:
        from .fused import FusedLayers

        return FusedLayers(
            self.backbone, descriptor, self.block_manager.window_left, splits, paged, self.block_manager.is_fp8
        )

    def _allocate_pages(self) -> int:
        """Give each layer pages for its own heads, whose addresses the kernels need. Returns the most KV heads."""
        weight = self.backbone.embed_tokens.weight
        for layer, attention in self._attentions.items():
            self.block_manager.pool(layer, (attention.kv_heads, attention.head_dim), weight.dtype, weight.device)
        return max(attention.kv_heads for attention in self._attentions.values())

    def _can_use_graphs(self) -> bool:
        if self.route.why_no_graphs is None and self._model_key is None:
            self._fingerprint = self._fingerprint or self._take_fingerprint()
            self._take_route(replace(self.route, why_no_graphs=self._fingerprint.obstacle))
        return self.route.why_no_graphs is None

    def _replay(self, step: CacheStep, tokens: Tensor, positions: Tensor) -> Tensor:
        """Replay the graph for this step. Without one, run the step from Python, and capture it for the next time."""
        assert self._fingerprint is not None
        # Frequencies that move are decided on the host, so that kind of RoPE stays outside the graph.
        inputs = self._embed(tokens, positions) if self._has_moving_frequencies else (tokens, positions)
        rows, layers, device = len(step.counts), len(self.block_manager.pools), tokens.device
        size = bucket(rows)
        splits = self._splits(step, size, device)
        shape = (
            size,
            layers,
            self.block_manager.window_left,
            self.block_manager.is_fp8,
            splits,
            *(tensor.dtype for tensor in inputs),
        )
        graphs = graphs_of(self.backbone)
        with graphs.turn(device):
            self._model_key = self._model_key or graphs.key_for(self._fingerprint.facts)
            decode_step = graphs.get((self._model_key, shape)) or DecodeStep(size, layers, inputs)
            decode_step.load(self.block_manager, step, inputs)
            hidden = None if decode_step.graph is None else decode_step.graph.replay()[:rows].clone()
            if self._checks_after_launch and not self._fingerprint.is_current():
                self._model_key = None  # so that the repeated pass checks first
                raise ModelChanged
            if hidden is not None:
                return hidden

            fused = self._fused(decode_step.descriptor, splits, None)
            forward = fused if self._has_moving_frequencies else lambda *ids: fused(*self._embed(*ids))
            hidden = forward(*decode_step.inputs)
            self._capture(graphs, shape, decode_step, forward)
            return hidden[:rows]

    def _capture(self, graphs: DecodeGraphs, shape: Hashable, step: DecodeStep, forward: Callable[..., Tensor]) -> None:
        # Another thread may have changed the model since the first step. A graph is filed under the model that it saw.
        self._fingerprint = self._take_fingerprint()
        self._model_key = graphs.key_for(self._fingerprint.facts)
        try:
            graphs.capture((self._model_key, shape), step, forward)
        except Exception as error:  # torch, Triton and the driver each report a broken capture in their own way
            self._failed_captures += 1
            if self._failed_captures >= MAX_FAILED_CAPTURES:
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                obstacle = Obstacle(
                    f"{MAX_FAILED_CAPTURES} captures failed, the last with {type(error).__name__}: {cause}",
                    "Leave some GPU memory free, and keep other threads from calling torch.cuda.synchronize().",
                )
                self._take_route(replace(self.route, why_no_graphs=obstacle))

    def _splits(self, step: CacheStep, rows: int, device: torch.device) -> int:
        """Enough to fill the GPU, and more where a few long rows would keep it waiting. Each choice is a graph."""
        from ..kernels.attention.paged import MAX_SPLITS, splits_to_fill
        from ..kernels.fp8.decode import fp8_splits_to_fill

        assert self._most_kv_heads is not None
        to_fill = fp8_splits_to_fill if self.block_manager.is_fp8 else splits_to_fill
        splits, window_left = to_fill(device, rows * self._most_kv_heads), self.block_manager.window_left
        if len(step.before) < 4:
            return splits
        lengths = step.before if window_left < 0 else np.minimum(step.before, window_left)
        return min(8 * splits, MAX_SPLITS) if lengths.max() > max(2048, 3 * lengths.sum() / len(lengths)) else splits
