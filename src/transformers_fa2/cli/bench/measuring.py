"""Clocks and memory gauges."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]


def wall_seconds(work: Work, device: torch.device) -> float:
    """One run by the host's clock, the device's queue included."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def taking_turns(works: dict[str, Work], clock: Callable[[Work], float], rounds: int) -> dict[str, float]:
    """Each contender's median. They go in every order, since a GPU's clock depends on the power that it just drew."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for order in itertools.islice(itertools.cycle(itertools.permutations(works)), rounds):
        for name in order:
            times[name].append(clock(works[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def median_seconds(works: dict[str, Work], device: torch.device, repeats: int) -> dict[str, float]:
    """By the host's clock, after one warm-up."""
    for work in works.values():
        work()
    return taking_turns(works, lambda work: wall_seconds(work, device), repeats)


def kernel_seconds(work: Work) -> float:
    """The median time on the GPU, with its L2 cache flushed before each run."""
    from triton.testing import do_bench

    return do_bench(work, warmup=5, rep=15, return_mode="median") / 1e3


def graph_seconds(works: list[Work]) -> float:
    """The mean time of `works` in one replayed CUDA graph, which leaves the host out."""
    graph = torch.cuda.CUDAGraph()
    for work in works:
        work()
    with torch.cuda.graph(graph):
        for work in works:
            work()
    return kernel_seconds(graph.replay) / len(works)


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, over 2 GiB."""
    data = torch.randn(2**29, device=device)
    return data.nbytes / kernel_seconds(data.amax)


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def extra_bytes(work: Work) -> int:
    """The most GPU memory that `work` holds beyond what was held before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
