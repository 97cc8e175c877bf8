"""Feed a padded batch to the `ModelRunner` as flat tokens, chunk by chunk, and collect the hidden states."""

import numpy as np
import torch
from torch import Tensor

from ..attention.metadata import AttentionMetadata
from ..cache.block_table import token_ranges
from ..ops.host_copy import upload
from .model_runner import ModelRunner
from .prefill_plan import Stage, chunks, shared_stages


def prefill(runner: ModelRunner, batch: AttentionMetadata, inputs: Tensor, keep: int) -> Tensor:
    """The last hidden states of the last `keep` positions, or of all for 0. `inputs` are ids or embeddings."""
    cache, weight = runner.cache, runner.decoder.embed_tokens.weight
    keep = min(keep or batch.query_length, batch.query_length)
    inputs, positions = inputs.to(weight.device), batch.positions().numpy()
    like = inputs if inputs.is_floating_point() else weight
    runner.expect_inputs(like.dtype)
    output = like.new_zeros(batch.batch_size * keep, runner.decoder.config.hidden_size)

    # The real tokens are numbered row after row.
    (rows, columns), lengths = np.nonzero(cache.new_columns), cache.new_columns.sum(1)
    kept = np.flatnonzero(columns >= batch.query_length - keep)
    kept_rows = rows[kept]
    targets = kept_rows * keep + columns[kept] - (batch.query_length - keep)
    next_token = lengths.cumsum() - lengths
    stages = [Stage.unshared(lengths)]
    if runner.may_share_prompts and len(lengths) > 1 and not (batch.past_length or inputs.is_floating_point()):
        tokens = np.stack((inputs.cpu().numpy()[rows, columns], positions[rows, columns]), axis=1)
        stages = shared_stages(np.split(tokens, next_token[1:]))
        cache.expect_forks(lengths - sum(stage.counts for stage in stages))

    for counts, sources in stages:
        _, computed = token_ranges(next_token, next_token + counts)
        # Where each kept token, or the one that stands for it, comes among those that this stage computes.
        offsets = kept - next_token[kept_rows]
        places = (counts.cumsum() - counts)[sources][kept_rows] + offsets
        places[(offsets < 0) | (offsets >= counts[sources][kept_rows])] = -1
        start = 0
        for chunk_counts in chunks(counts, runner.chunk_tokens):
            end = start + chunk_counts.sum()
            row, column = rows[computed[start:end]], columns[computed[start:end]]
            is_here = (places >= start) & (places < end)
            parts = row, column, places[is_here] - start, targets[is_here]
            start = end
            joined = upload(torch.from_numpy(np.concatenate(parts)), weight.device)
            row_index, column_index, kept_index, target_index = joined.split(list(map(len, parts)))
            chunk_positions = positions[row, column]
            if runner.has_dynamic_rope:
                # Its frequencies follow the highest position, so each chunk is shown the batch's.
                chunk_positions = np.append(chunk_positions, positions.max())
            position_ids = upload(torch.from_numpy(chunk_positions), weight.device)
            metadata = AttentionMetadata.for_cache_step(cache.advance(chunk_counts))
            hidden = runner.step(inputs[row_index, column_index], position_ids, metadata)
            output.index_copy_(0, target_index, hidden.index_select(0, kept_index).to(output.dtype))
        cache.fork(sources)
        next_token = next_token + counts[sources]
    runner.has_prefilled = True
    runner.positions_count_tokens = np.array_equal(positions[:, -1] + 1, cache.rows.lengths)
    cache.unwritten.clear()  # the fused kernels write the pages themselves
    return output.unflatten(0, (batch.batch_size, keep))
