"""Runs flat tokens over a `FlashCache` without gradients: on stock's layers, on the fused decoder, or as a graph."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention.metadata import AttentionMetadata, LayerMask
from ..attention.settings import has_dynamic_rope
from ..cache import BlockManager, CacheStep, KernelTables
from ..cache.block_table import Counts
from ..layers.attention import fp8_cache_scales
from ..layers.spec import Decoder, DecoderSpec
from ..layers.user_code import Obstacle
from ..ops.host_copy import upload
from .cuda_graphs import DecodeGraph, bucket, graphs_of
from .graph_key import GraphKey
from .support import (
    ONE_HALF_TYPE,
    RUNNER_PATHS,
    FastPath,
    attention_modules,
    decide,
    report_lost_graphs,
    why_layers_do_not_fit_a_cache,
)

# Rows share a chunk up to the first size, which is ample for the tensor cores. One row stays whole up to the second,
# since attention is fastest when it needs nothing from the cache.
CHUNK_TOKENS = 16_384
ROW_TOKENS = 32_768
# Beyond this many rows, a step no longer waits for the host.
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
        defers_stop: `generate` may check for its end one step late.
    """

    def __init__(
        self, decoder: Decoder, spec: DecoderSpec, cache: BlockManager, *, is_generating: bool = False
    ) -> None:
        self.decoder, self.spec, self.cache, self._is_generating = decoder, spec, cache, is_generating
        self.chunk_tokens: int | None = None
        self.watches_model = self.trusts_steps = self.skips_stock_forward = self.defers_stop = False
        self.has_prefilled = False
        self._checks_after_launch, self._failed_captures = False, 0
        self._look_at_model()

    def _look_at_model(self) -> None:
        decoder, cache = self.decoder, self.cache
        if len(cache.pools) != decoder.config.num_hidden_layers:
            raise ValueError(
                f"The cache has {len(cache.pools)} layers, but the model has {decoder.config.num_hidden_layers}."
            )
        if obstacle := why_layers_do_not_fit_a_cache(decoder, self.spec):
            raise ValueError(f"This model cannot use a FlashCache, because {obstacle.reason}. {obstacle.remedy}")
        self._attentions, self._device = attention_modules(decoder), decoder.embed_tokens.weight.device
        cache.expect({module.layer_idx: fp8_cache_scales(module) for module in self._attentions})
        self.obstacles = decide(decoder, self.spec, *RUNNER_PATHS, cache_dtype=cache.stored_dtype)
        self._turn_off(FastPath.CUDA_GRAPHS, self.obstacles[FastPath.CUDA_GRAPHS])
        self._has_dynamic_rope = has_dynamic_rope(decoder.config)
        self._settings_of_the_step = _settings_of_the_step(decoder, self.spec, cache)
        self._most_kv_heads: int | None = None  # known once the layers have their pages
        self._graph_key: GraphKey | None = None

    def _turn_off(self, path: FastPath, obstacle: Obstacle | None) -> None:
        self.obstacles |= {path: obstacle, FastPath.CUDA_GRAPHS: obstacle}
        if self._is_generating:
            report_lost_graphs(self.decoder, obstacle)

    def _current_key(self) -> GraphKey:
        if self._graph_key is None:
            self._graph_key = GraphKey(self.decoder, watch=self.watches_model)
            self._turn_off(FastPath.CUDA_GRAPHS, self.obstacles[FastPath.CUDA_GRAPHS] or self._graph_key.obstacle)
        return self._graph_key

    def watch_model(self, is_decode_step: bool) -> None:
        """Before a pass, notice any change to the model since the last one.

        For a step that will replay a graph, the check is put off until after the launch, so that the GPU works
        meanwhile. If the model has changed, that step raises `ModelChanged`.
        """
        replays = self._graph_key is not None and self._will_replay(len(self.cache.rows))
        self._checks_after_launch = is_decode_step and replays and not self._has_dynamic_rope
        if not self._checks_after_launch and self._graph_key is not None and not self._graph_key.is_current():
            self._look_at_model()
        if self.obstacles[FastPath.CHUNKED_PREFILL] is None:  # otherwise the stock forward runs, and sees every change
            self._current_key()

    def _will_replay(self, rows: int) -> bool:
        return rows <= MAX_GRAPH_ROWS and self.obstacles[FastPath.CUDA_GRAPHS] is None

    def prefill(self, batch: AttentionMetadata, inputs: Tensor, keep: int) -> Tensor:
        """The last hidden states of the last `keep` positions, or of all for 0. `inputs` are ids or embeddings."""
        weight, real = self.decoder.embed_tokens.weight, self.cache.new_columns
        keep = min(keep or batch.query_length, batch.query_length)
        first_kept, (rows, columns) = batch.query_length - keep, np.nonzero(real)
        inputs, positions = inputs.to(weight.device), batch.positions().numpy()
        like = inputs if inputs.is_floating_point() else weight
        output = like.new_zeros(batch.batch_size * keep, self.decoder.config.hidden_size)
        if self.obstacles[FastPath.FUSED_DECODER] is None and like.dtype != weight.dtype:
            self._turn_off(
                FastPath.FUSED_DECODER, Obstacle("inputs_embeds has another type than the weights", ONE_HALF_TYPE)
            )

        start = 0
        for counts in chunks(real.sum(1), self.chunk_tokens):
            end = start + counts.sum()
            row, column = rows[start:end], columns[start:end]
            start = end
            kept = np.flatnonzero(column >= first_kept)
            parts = row, column, kept, row[kept] * keep + column[kept] - first_kept
            joined = upload(torch.from_numpy(np.concatenate(parts)), weight.device)
            row_index, column_index, kept_index, target_index = joined.split(list(map(len, parts)))
            chunk_positions = positions[row, column]
            if self._has_dynamic_rope:
                # Its frequencies follow the highest position, so each chunk is shown the batch's.
                chunk_positions = np.append(chunk_positions, positions.max())
            position_ids = upload(torch.from_numpy(chunk_positions), weight.device)
            metadata = AttentionMetadata.for_cache_step(self.cache.advance(counts))
            hidden = self.step(inputs[row_index, column_index], position_ids, metadata)
            output.index_copy_(0, target_index, hidden.index_select(0, kept_index).to(output.dtype))
        self.has_prefilled = True
        self.cache.unwritten.clear()  # the fused kernels write the pages themselves
        return output.unflatten(0, (batch.batch_size, keep))

    def is_decode_step(self, inputs: Tensor, mask: Any) -> bool:
        """Whether a pass brings the next real token of every row, as far as can be told without reading it."""
        rows, past = len(self.cache.rows), self.cache.rows.columns
        fits = inputs.shape[:2] == (rows, 1) and (mask is None or getattr(mask, "shape", None) == (rows, past + 1))
        return fits and self.trusts_steps and self.has_prefilled

    def decode(self, inputs: Tensor, positions: Tensor | None) -> Tensor:
        """A whole pass that `is_decode_step`. It does not look at the inputs, and so needs no sync."""
        cache, rows, device = self.cache, inputs.shape[0], self._device
        if positions is None:
            positions = torch.full((1, 1), cache.rows.columns, device=device)
        # A small model's step waits for the host, where even a call that changes nothing counts.
        if inputs.device != device or positions.device != device or positions.shape[0] != rows:
            inputs, positions = inputs.to(device), positions.to(device).expand(rows, 1)
        counts = np.ones(rows, dtype=np.int64)
        with cache.appending(counts[:, None] > 0, cache.windows):
            metadata = AttentionMetadata.for_cache_step(cache.advance(counts))
            cache.unwritten.clear()
            return self.step(inputs.squeeze(1), positions.squeeze(1), metadata).unsqueeze(1)

    def step(self, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """The last hidden states for `(tokens,)` ids or `(tokens, hidden_size)` embeddings, which are appended."""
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
        rows = len(step.counts)
        is_decode_step = self.cache.before.columns and step.num_tokens == rows == np.count_nonzero(step.counts)
        if is_decode_step and self._will_replay(rows) and self._current_key().obstacle is None:
            return self._replay(step, tokens, positions)
        tables = KernelTables(self.cache, rows, len(tokens), tokens.device)
        tables.load(step)
        return self._fused(step, tables, self._splits(step, rows, tokens.device))(*self._embed(tokens, positions))

    def _embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The embeddings and the rotary tables, with a row for each token. A last position may belong to no token."""
        embeds = tokens if tokens.is_floating_point() else self.decoder.embed_tokens(tokens)
        tables: list[Tensor] = []
        for layer_type in self.spec.rope_layer_types(self.decoder.config):
            tables += self.decoder.rotary_emb(embeds, positions[None], *filter(None, [layer_type]))
        return embeds, *(table[0, : len(embeds)] for table in tables)

    def _fused(self, step: CacheStep, tables: KernelTables, splits: int) -> Callable[..., Tensor]:
        from .fused_decoder import FusedDecoder

        return FusedDecoder(self.decoder, self.spec, step, tables, splits)

    def _allocate_pages(self) -> None:
        """Give each layer pages for its own heads, since the kernels need their addresses beforehand."""
        weight = self.decoder.embed_tokens.weight
        for attention in self._attentions:
            self.cache.pool(attention.layer_idx, (attention.kv_heads, attention.head_dim), weight.dtype, weight.device)
        self._most_kv_heads = max(attention.kv_heads for attention in self._attentions)

    def _splits(self, step: CacheStep, rows: int, device: torch.device) -> int:
        from ..ops.kvcache.fused import count_splits

        assert self._most_kv_heads is not None
        windows = self.cache.windows
        lengths = step.past_lengths if -1 in windows else np.minimum(step.past_lengths, max(windows))
        return count_splits(device, rows * self._most_kv_heads, lengths, self.cache.is_fp8)

    def _replay(self, step: CacheStep, tokens: Tensor, positions: Tensor) -> Tensor:
        """Replay the graph for this step. Without one, run the step from Python, and capture it for the next time."""
        # Dynamic RoPE chooses its frequencies on the host, so it stays outside the graph.
        inputs = self._embed(tokens, positions) if self._has_dynamic_rope else (tokens, positions)
        rows, cache, device, key = len(step.counts), self.cache, tokens.device, self._current_key()
        size = bucket(rows)
        splits = self._splits(step, size, device)
        dtypes = (tensor.dtype for tensor in inputs)
        shape = size, self._settings_of_the_step, cache.windows, cache.is_fp8, splits, *dtypes
        graphs = graphs_of(self.decoder)
        with graphs.turn(device):
            graph = graphs.get(key, shape) or DecodeGraph(cache, size, inputs)
            graph.load(step, inputs)
            hidden = None if graph.captured is None else graph.captured.replay().narrow_copy(0, 0, rows)
            if self._checks_after_launch and not key.is_current():
                self._look_at_model()
                raise ModelChanged
            if hidden is not None:
                return hidden

            fused = self._fused(step, graph.tables, splits)
            forward = fused if self._has_dynamic_rope else lambda *ids: fused(*self._embed(*ids))
            hidden = forward(*graph.inputs)
            # Another thread may have changed the model by now, and a graph is filed under the model that it saw.
            self._graph_key = None
            try:
                graphs.capture(self._current_key(), shape, graph, forward)
            except Exception as error:  # torch, Triton and the driver each report a broken capture in their own way
                self._note_failed_capture(error)
            return hidden[:rows]

    def _note_failed_capture(self, error: Exception) -> None:
        self._failed_captures += 1
        if self._failed_captures >= MAX_FAILED_CAPTURES:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            obstacle = Obstacle(
                f"{MAX_FAILED_CAPTURES} captures failed, the last with {type(error).__name__}: {cause}",
                "Leave some GPU memory free, and keep other threads from calling torch.cuda.synchronize().",
            )
            self._turn_off(FastPath.CUDA_GRAPHS, obstacle)
