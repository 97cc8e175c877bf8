"""The order in which a prefill computes its tokens: what several rows share comes once, and all of it in chunks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache import PAGE_SIZE
from ..cache.block_table import Counts

# Rows share a chunk up to the first size, which is ample for the tensor cores. One row stays whole up to the second,
# since attention is fastest when it needs nothing from the cache.
CHUNK_TOKENS = 16_384
ROW_TOKENS = 32_768
# A shared prefix takes a pass of its own through the weights, which costs about as much as this many tokens.
MIN_SAVED_TOKENS = 512
MAX_PREFIX_STAGES = 4


class Stage(NamedTuple):
    """Each row computes its next `counts` tokens. Then row `i` takes over the cached tokens of row `sources[i]`."""

    counts: Counts
    sources: Counts

    @classmethod
    def unshared(cls, counts: Counts) -> "Stage":
        return cls(counts, np.arange(len(counts)))


def shared_stages(prompts: Sequence[NDArray[Any]]) -> list[Stage]:
    """Stages that walk down the tree of the prompts' prefixes. A prompt has one entry for each token."""
    stages: list[Stage] = []
    sources = np.zeros(len(prompts), dtype=np.int64)  # rows with the same source have had the same tokens so far
    while any(map(len, prompts)):
        stage = _next_stage(prompts, sources, PAGE_SIZE) if len(stages) < MAX_PREFIX_STAGES else None
        last = _next_stage(prompts, sources, None)
        if stage is None or _saved_tokens(prompts, stage, last) < MIN_SAVED_TOKENS:
            stage = last
        stages.append(stage)
        sources = stage.sources
        prompts = [prompt[count:] for prompt, count in zip(prompts, stage.counts[sources], strict=True)]
    return stages


def _next_stage(prompts: Sequence[NDArray[Any]], last_sources: Counts, compared: int | None) -> Stage:
    """Rows that agree in their first `compared` tokens, or in all, go together for as far as they agree."""
    groups: defaultdict[tuple[int, bytes], list[int]] = defaultdict(list)
    for row, (source, prompt) in enumerate(zip(last_sources.tolist(), prompts, strict=True)):
        groups[source, prompt[:compared].tobytes()].append(row)
    stage = Stage.unshared(np.zeros(len(prompts), dtype=np.int64))
    for leader, *followers in groups.values():
        common = prompts[leader]
        for follower in followers if compared else ():
            common = common[: _common_length(common, prompts[follower])]
        stage.counts[leader], stage.sources[followers] = len(common), leader
    return stage


def _common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differences = np.nonzero(first[:length] != second[:length])[0]
    return int(differences[0]) if len(differences) else length


def _saved_tokens(prompts: Sequence[NDArray[Any]], stage: Stage, last: Stage) -> int:
    """By running `stage` first, beyond what `last` saves anyway on rows that are identical."""
    distinct = last.sources == np.arange(len(prompts))
    return int(stage.counts[stage.sources][distinct].sum() - stage.counts.sum())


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
