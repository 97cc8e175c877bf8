"""Clocks and memory gauges."""

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

Work = Callable[[], object]
Timed = TypeVar("Timed")

# A contender's turn lasts about this long, and has at least two calls.
TURN_SECONDS = 0.015
HOST_CALLS_IN_A_TURN = 100
# In six rounds of up to four contenders, each follows each other one about equally often.
ROUNDS = 6
# The first call compiles, the second captures the CUDA graphs of its small passes, and the third replays them.
WARM_UPS = 3
# A whole call is timed at least three times. A short one is noisier, so it is repeated for up to a second.
FEWEST_REPEATS, MOST_REPEATS, REPEAT_SECONDS = 3, 15, 1.0


class Contender(NamedTuple):
    """A call to time, and a context that it needs, such as `sdpa_kernel`, which is entered before the clock starts."""

    work: Work
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def wall_seconds(work: Work, device: torch.device) -> float:
    """One run by the host's clock, the device's queue included."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def taking_turns(works: dict[str, Timed], clock: Callable[[Timed], float], rounds: int) -> dict[str, float]:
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


def warm_seconds(work: Work, device: torch.device, warm_ups: int = WARM_UPS) -> float:
    """The median time of one call by the host's clock, after the warm-ups."""
    for _ in range(warm_ups):
        work()
    times: list[float] = []
    while len(times) < FEWEST_REPEATS or (len(times) < MOST_REPEATS and sum(times) < REPEAT_SECONDS):
        times.append(wall_seconds(work, device))
    return statistics.median(times)


def _seconds_in_a_row(contender: Contender, calls: int) -> float:
    """The mean time of calls in a row, by CUDA events. It is the GPU's time or the host's, whichever is longer."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with contender.context():
        # This call keeps the GPU busy while the host prepares the first timed one, as it would be in a model.
        contender.work()
        start.record()
        for _ in range(calls):
            contender.work()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def seconds_per_call(contenders: dict[str, Contender], rounds: int = ROUNDS) -> dict[str, float]:
    """Each contender's median time for one of many calls in a row from Python, after a warm-up."""
    turns = {}
    for name, contender in contenders.items():
        estimate = _seconds_in_a_row(contender, 2)
        turns[name] = contender, max(2, round(TURN_SECONDS / estimate))
    return taking_turns(turns, lambda turn: _seconds_in_a_row(*turn), rounds)


def host_seconds_per_call(contenders: dict[str, Contender], device: torch.device) -> dict[str, float]:
    """Each contender's median time on the host. The calls must be so small that the GPU's queue never fills."""

    def clock(contender: Contender) -> float:
        with contender.context():
            contender.work()
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS_IN_A_TURN):
                contender.work()
            return (time.perf_counter() - start) / HOST_CALLS_IN_A_TURN

    # The host's times are noisier than the GPU's, so they get more rounds.
    return taking_turns(contenders, clock, 2 * ROUNDS)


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
