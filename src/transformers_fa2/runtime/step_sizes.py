"""Which steps run as graphs, and the sizes that the fused decoder's kernels are launched for."""

import numpy as np
import torch

from ..cache import CacheStep, StepSize
from ..integers import cdiv, next_power_of_two

# Beyond this many tokens, a step no longer waits for the host.
MAX_GRAPH_TOKENS = 1024
# Beyond this many pairs of a query and a key, a prefill gains more from the attention kernels for long rows.
MAX_GRAPH_SCORES = 2**22
# Up to this many rows a step takes as long as reading the weights, so a smaller graph would only cost its capture.
MIN_SHRUNK_ROWS = 16
# A ragged step has enough programs unless a row has more cached keys than this.
MAX_UNSPLIT_KEYS = 512
# About how many of a ragged step's tokens a program of the attention kernel takes.
TOKENS_PER_PROGRAM = 32


def bucket(count: int) -> int:
    """The size that a graph for so many tokens is captured at: a power of two up to 16, then within an eighth."""
    size = next_power_of_two(count)
    unit = size if size <= 16 else max(size // 16, 16)
    return cdiv(count, unit) * unit


def fits_a_graph(step: CacheStep, max_ragged_tokens: int) -> bool:
    """A graph attends to the pages alone, so no window may have kept one of the step's own tokens out of them."""
    if step.num_tokens == len(step.rows):  # a row's newest token is always stored
        return step.num_tokens <= MAX_GRAPH_TOKENS
    if step.num_tokens > max_ragged_tokens:
        return False
    is_short = step.is_decode or int(step.counts @ step.seq_lens) <= MAX_GRAPH_SCORES
    return is_short and all(map(step.stores_every_token, step.block_manager.groups))


def exact_size(step: CacheStep) -> StepSize:
    return StepSize(len(step.rows), step.num_tokens, step.num_tokens > len(step.rows))


def graph_size(step: CacheStep) -> StepSize:
    rows, tokens, is_ragged = exact_size(step)
    if is_ragged:
        return StepSize(next_power_of_two(rows), bucket(tokens), True)
    rows = bucket(max(rows, min(len(step.block_manager.rows), MIN_SHRUNK_ROWS)))
    return StepSize(rows, rows, False)


def splits_for(step: CacheStep, size: StepSize, kv_heads: int, device: torch.device) -> int:
    """Into how many parts the decode kernel splits each row's keys."""
    from ..ops.kvcache.fused import count_splits

    cache = step.block_manager
    lengths = step.past_lengths if -1 in cache.windows else np.minimum(step.past_lengths, max(cache.windows))
    if size.is_ragged and lengths.max() <= MAX_UNSPLIT_KEYS:
        return 1
    return count_splits(device, max(size.rows, size.tokens // TOKENS_PER_PROGRAM) * kv_heads, lengths, cache.is_fp8)
