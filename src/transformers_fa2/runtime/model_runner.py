"""Runs flat tokens over a `FlashCache` without gradients: on stock's layers, on the fused decoder, or as a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention.metadata import AttentionMetadata, LayerMask
from ..attention.settings import has_dynamic_rope, settings_of
from ..cache import BlockManager, CacheStep, KernelTables, StepSize
from ..layers.attention import fp8_cache_scales
from ..layers.spec import Decoder, DecoderSpec
from ..layers.user_code import Obstacle
from .cuda_graphs import StepGraph, graphs_of
from .graph_key import GraphKey
from .head import Head
from .inspection import Inspection, inspection_of
from .running_rows import RunningRows
from .step_sizes import MAX_GRAPH_TOKENS, exact_size, fits_a_graph, graph_size, splits_for
from .support import (
    ONE_HALF_TYPE,
    RUNNER_PATHS,
    FastPath,
    attention_modules,
    report_lost_graphs,
    why_layers_do_not_fit_a_cache,
)

# A failed capture is tried again at the next step, since another thread may have broken it by chance.
MAX_FAILED_CAPTURES = 3


class ModelChanged(Exception):
    """A decode step has found that the model is no longer the one that it was planned for, and must be repeated."""


def _settings_of_the_step(decoder: Decoder, spec: DecoderSpec, cache: BlockManager) -> tuple[Any, ...]:
    """What a graph bakes in from the decoder itself, its config and the cache, none of which a `GraphKey` holds."""
    multiplier = spec.embedding_multiplier and getattr(decoder, spec.embedding_multiplier)
    layer_types = tuple(decoder.config.layer_types) if spec.rope_by_layer_type else None
    return multiplier, layer_types, tuple(group.index for group in cache.group_of)


class ModelRunner:
    """Serves one `generate` call, or one lone forward pass, over one cache.

    The host bounds a small model's step, so what does not change between steps is looked up here, once.

    Attributes:
        obstacles: The decision on `RUNNER_PATHS`.
        chunk_tokens: The caller's limit on a chunk of the prefill.
        watches_model: A user's code runs between the steps, and may change the model.
        trusts_steps: Each pass after the prefill brings the next real token of every row, so its mask need not be read.
        skips_stock_forward: No user's code would see a decode step pass through stock's head and decoder.
        head: The model's head, if a decode step's graph can end in it.
        defers_stop: `generate` may check for its end one step late.
        positions_count_tokens: After the prefill, each row's next position was its number of tokens.
        has_skipped_rows: Rows have left the batch, so the cache lacks pads that the mask of `generate` calls real.
    """

    def __init__(
        self,
        decoder: Decoder,
        spec: DecoderSpec,
        cache: BlockManager,
        inspection: Inspection | None = None,
        *,
        is_generating: bool = False,
    ) -> None:
        self.decoder, self.spec, self.cache, self._is_generating = decoder, spec, cache, is_generating
        self.chunk_tokens: int | None = None
        self.head: Head | None = None
        self.rows = RunningRows(cache)
        self.watches_model = self.trusts_steps = self.skips_stock_forward = self.defers_stop = False
        self.has_prefilled = self.positions_count_tokens = self.has_skipped_rows = False
        self._checks_after_launch, self._failed_captures = False, 0
        self._look_at_model(inspection)

    def _look_at_model(self, inspection: Inspection | None = None) -> None:
        decoder, spec, cache = self.decoder, self.spec, self.cache
        if len(cache.pools) != decoder.config.num_hidden_layers:
            raise ValueError(
                f"The cache has {len(cache.pools)} layers, but the model has {decoder.config.num_hidden_layers}."
            )
        self._inspection = inspection = inspection or inspection_of(decoder, spec)
        if inspection.snapshot is None and (obstacle := why_layers_do_not_fit_a_cache(decoder, spec)):
            raise ValueError(f"This model cannot use a FlashCache, because {obstacle.reason}. {obstacle.remedy}")
        self._device = decoder.embed_tokens.weight.device
        cache.expect({module.layer_idx: fp8_cache_scales(module) for module in attention_modules(decoder)})
        self.obstacles = inspection.decide(decoder, *RUNNER_PATHS, cache_dtype=cache.stored_dtype)
        graph_obstacle = self.obstacles[FastPath.CUDA_GRAPHS] or inspection.graph_key(decoder).obstacle
        self._turn_off(FastPath.CUDA_GRAPHS, graph_obstacle)
        # Another thread or a callback may replace a weight between two steps, and no graph must read freed memory.
        snapshot = inspection.snapshot
        self._pinned = snapshot.pin() if snapshot and self._is_generating and not graph_obstacle else None
        cache.backend = "torch" if self.obstacles[FastPath.FUSED_DECODER] else settings_of(decoder).backend
        self.has_dynamic_rope, self.may_share_prompts = has_dynamic_rope(decoder.config), not inspection.has_dropout
        self._settings_of_the_step = _settings_of_the_step(decoder, spec, cache)
        self._most_kv_heads: int | None = None  # known once the layers have their pages

    def _turn_off(self, path: FastPath, obstacle: Obstacle | None) -> None:
        self.obstacles |= {path: obstacle, FastPath.CUDA_GRAPHS: obstacle}
        if self._is_generating:
            report_lost_graphs(self.decoder, obstacle)

    def watch_model(self, is_decode_step: bool) -> None:
        """Before a pass, notice any change to the model since the last one.

        For a step that may replay a graph, the check is put off until after the launch, so that the GPU works
        meanwhile. If the model has changed, that step raises `ModelChanged`.
        """
        replays = self.obstacles[FastPath.CUDA_GRAPHS] is None and len(self.cache.rows) <= MAX_GRAPH_TOKENS
        self._checks_after_launch = is_decode_step and replays and not self.has_dynamic_rope
        if not self._checks_after_launch and self._inspection.has_changed(self.decoder):
            self._look_at_model()

    def expect_inputs(self, dtype: torch.dtype) -> None:
        """The type of the embeddings that the next steps bring."""
        if self.obstacles[FastPath.FUSED_DECODER] is None and dtype != self.decoder.embed_tokens.weight.dtype:
            self._turn_off(
                FastPath.FUSED_DECODER, Obstacle("inputs_embeds has another type than the weights", ONE_HALF_TYPE)
            )

    def is_decode_step(self, inputs: Tensor, mask: Any) -> bool:
        """Whether a pass brings the next real token of every row, as far as can be told without reading it."""
        rows, past = len(self.cache.rows), self.cache.rows.columns
        fits = inputs.shape[:2] == (rows, 1) and (mask is None or getattr(mask, "shape", None) == (rows, past + 1))
        return fits and self.trusts_steps and self.has_prefilled

    def decode(self, inputs: Tensor, positions: Tensor | None, head: Head | None = None) -> Tensor:
        """A whole pass that `is_decode_step`. It does not look at the inputs, and so needs no sync.

        It returns hidden states, or with a `head` logits. Rows that have left the batch get zeros.
        """
        cache, rows, device, running = self.cache, inputs.shape[0], self._device, self.rows
        running.reorder_now()
        if positions is None:
            positions = torch.full((1, 1), cache.rows.columns, device=device)
        # A small model's step waits for the host, where even a call that changes nothing counts.
        if inputs.device != device or positions.device != device or positions.shape[0] != rows:
            inputs, positions = inputs.to(device), positions.to(device).expand(rows, 1)
        inputs, positions, indices = inputs.squeeze(1), positions.squeeze(1), running.indices
        if indices is not None:
            indices, self.has_skipped_rows = indices.to(device), True
            inputs, positions = inputs.index_select(0, indices), positions.index_select(0, indices)
        counts = np.ones(rows, dtype=np.int64) if running.flags is None else running.flags.astype(np.int64)
        with cache.appending(counts[:, None] > 0, cache.windows):
            metadata = AttentionMetadata.for_cache_step(cache.advance(counts))
            cache.unwritten.clear()
            hidden = self.step(inputs, positions, metadata, head)
        if indices is not None:
            hidden = hidden.new_zeros(rows, hidden.shape[1]).index_copy_(0, indices, hidden)
        return hidden.unsqueeze(1)

    def step(self, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata, head: Head | None = None) -> Tensor:
        """The last hidden states for `(tokens,)` ids or `(tokens, hidden_size)` embeddings, which are appended.

        A step that is sure to be a graph may be given a `head`, and then returns logits.
        """
        step = metadata.cache_step
        assert step is not None
        if self.obstacles[FastPath.FUSED_DECODER]:
            embeds = tokens if tokens.is_floating_point() else self.decoder.embed_tokens(tokens)
            spec, config, device = self.spec, self.decoder.config, tokens.device
            mask = spec.by_layer_type(
                config, lambda it: LayerMask.of(metadata, spec.sliding_window(config, it), device)
            )
            inputs = {"inputs_embeds": embeds[None], "position_ids": positions[None, : len(tokens)]}
            # Without gradients, autograd's tracking of views is of no use, and it is a tenth of a small model's step.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self.decoder.forward(**inputs, attention_mask=mask, use_cache=False)[0][0]

        if self._most_kv_heads is None or not self.cache.before.columns:
            self._allocate_pages()
        assert self._most_kv_heads is not None
        has_graphs = self.obstacles[FastPath.CUDA_GRAPHS] is None
        is_graph = has_graphs and fits_a_graph(step, self._inspection.max_ragged_tokens(self.decoder))
        size = graph_size(step) if is_graph else exact_size(step)
        splits = splits_for(step, size, self._most_kv_heads, tokens.device) if is_graph or step.is_decode else None
        if is_graph:
            return self._replay(step, size, splits, (tokens, positions), head)
        tables = KernelTables(self.cache, size, tokens.device)
        tables.load(step, self._draw_seed())
        return self._fused(step, tables, splits)(*self._embed(tokens, positions))

    def _draw_seed(self) -> int:
        """For LoRA's dropout. Without any, nothing is drawn, so that a seed samples the same tokens as in stock."""
        return int(torch.randint(2**62, (), device="cpu")) if self._inspection.has_dropout else 0

    def _embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The embeddings and the rotary tables, with a row for each token. A last position may belong to no token."""
        embeds = tokens if tokens.is_floating_point() else self.decoder.embed_tokens(tokens)
        tables: list[Tensor] = []
        for layer_type in self.spec.rope_layer_types(self.decoder.config):
            tables += self.decoder.rotary_emb(embeds, positions[None], *filter(None, [layer_type]))
        return embeds, *(table[0, : len(embeds)] for table in tables)

    def _fused(self, step: CacheStep, tables: KernelTables, splits: int | None) -> Callable[..., Tensor]:
        from .fused_decoder import FusedDecoder

        return FusedDecoder(self.decoder, self.spec, step, tables, splits)

    def _allocate_pages(self) -> None:
        """Give each layer pages for its own heads, since the kernels need their addresses beforehand."""
        weight, heads = self.decoder.embed_tokens.weight, self._inspection.kv_heads(self.decoder)
        for layer, shape in heads.items():
            self.cache.pool(layer, shape, weight.dtype, self._device)
        self._most_kv_heads = max(kv_heads for kv_heads, _ in heads.values())

    def _replay(
        self, step: CacheStep, size: StepSize, splits: int | None, inputs: tuple[Tensor, ...], head: Head | None
    ) -> Tensor:
        """Replay the graph for this step, which is captured when its shape comes for the second time.

        The first time, the same kernels run from Python on the same padded buffers, so the result is the same.
        """
        # Dynamic RoPE chooses its frequencies on the host, so it stays outside the graph.
        inputs = self._embed(*inputs) if self.has_dynamic_rope else inputs
        cache, key, graphs = self.cache, self._inspection.graph_key(self.decoder), graphs_of(self.decoder)
        dtypes = (tensor.dtype for tensor in inputs)
        shape = size, self._settings_of_the_step, cache.windows, cache.is_fp8, splits, head and head.facts, *dtypes
        with graphs.turn(inputs[0].device):
            graph = graphs.get(key, shape) or StepGraph(cache, size, inputs)
            graph.load(step, inputs, self._draw_seed())
            hidden = None if graph.captured is None else graph.captured.replay().narrow_copy(0, 0, step.num_tokens)
            if self._checks_after_launch and self._inspection.has_changed(self.decoder):
                self._look_at_model()
                raise ModelChanged
            if hidden is not None:
                return hidden

            fused, is_embedded = self._fused(step, graph.tables, splits), self.has_dynamic_rope

            def forward(*buffers: Tensor) -> Tensor:
                hidden = fused(*buffers if is_embedded else self._embed(*buffers))
                return hidden if head is None else head(hidden)

            failures = graphs.failed_captures(key, shape)
            if failures is None:
                graphs.note_seen(key, shape, 0)
            elif (self._is_generating or failures < MAX_FAILED_CAPTURES) and self._still_fits(key):
                try:
                    graphs.capture(key, shape, graph, forward)
                except Exception as error:  # torch, Triton and the driver each report a broken capture in their own way
                    graphs.note_seen(key, shape, failures + 1)
                    self._note_failed_capture(error)
            if graph.captured is None:
                return forward(*graph.inputs)[: step.num_tokens]
            return graph.captured.replay().narrow_copy(0, 0, step.num_tokens)

    def _still_fits(self, key: GraphKey) -> bool:
        """A graph is filed under the model that it saw, which another thread may have changed since the last look."""
        settings = self._settings_of_the_step
        if self._inspection.has_changed(self.decoder):
            self._look_at_model()
        if self.obstacles[FastPath.CUDA_GRAPHS] or settings != self._settings_of_the_step:
            return False
        return self._inspection.graph_key(self.decoder).facts == key.facts

    def _note_failed_capture(self, error: Exception) -> None:
        self._failed_captures += 1
        if self._failed_captures >= MAX_FAILED_CAPTURES:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            obstacle = Obstacle(
                f"{MAX_FAILED_CAPTURES} captures failed, the last with {type(error).__name__}: {cause}",
                "Leave some GPU memory free, and keep other threads from calling torch.cuda.synchronize().",
            )
            self._turn_off(FastPath.CUDA_GRAPHS, obstacle)
