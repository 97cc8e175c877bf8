"""A model's small steps as CUDA graphs."""

import contextlib
import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import BlockManager, CacheStep, KernelTables, StepSize
from ..ops.graph_capture import Arena, CapturedGraph
from .graph_key import GRAPHS_ATTRIBUTE, GraphKey

MAX_GRAPHS = 64
# How many shapes are remembered as seen once, and for how many states of a model, such as with and without an adapter.
MAX_SEEN_SHAPES, MAX_MODEL_STATES = 256, 8


class StepGraph:
    """A step of one size: the buffers that it reads, and its kernels once they have been captured."""

    def __init__(self, cache: BlockManager, size: StepSize, inputs: tuple[Tensor, ...]) -> None:
        with torch.inference_mode(False):  # tensors from inference mode could not be written outside it
            self.tables = KernelTables(cache, size, inputs[0].device)
            self.inputs = tuple(like.new_zeros(size.tokens, *like.shape[1:]) for like in inputs)
        self.captured: CapturedGraph | None = None

    def load(self, step: CacheStep, inputs: tuple[Tensor, ...], seed: int) -> None:
        self.tables.load(step, seed)
        tokens = inputs[0].shape[0]
        buffers = self.inputs if tokens == self.inputs[0].shape[0] else [buffer[:tokens] for buffer in self.inputs]
        torch._foreach_copy_(buffers, inputs)


class StepGraphs:
    """At most `MAX_GRAPHS` graphs of one model. They share their memory, so all use is inside `turn`.

    Attributes:
        inspections: The model's last `Inspection`s, the newest first.
    """

    def __init__(self) -> None:
        self.capture_seconds = 0.0
        self.inspections: list[Any] = []
        self._lock = threading.RLock()
        # A graph is filed under the number of its key's facts, so that a step's lookup does not compare them all.
        self._states: OrderedDict[int, list[Any]] = OrderedDict()
        self._graphs: OrderedDict[tuple[int, Hashable], StepGraph] = OrderedDict()
        self._seen: OrderedDict[tuple[int, Hashable], int] = OrderedDict()
        self._arenas: dict[torch.device, Arena] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickle or a copy of the model starts with no graphs."""
        return type(self), ()

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[None]:
        """Sole use of the graphs, ordered on the device after the last use, whichever stream that was on."""
        with self._lock:
            if device not in self._arenas:
                self._arenas[device] = Arena.lease(device, self)
            with self._arenas[device].take_turn():
                yield

    def get(self, key: GraphKey, shape: Hashable) -> StepGraph | None:
        name = self._number(key), shape
        if (graph := self._graphs.get(name)) is not None:
            self._graphs.move_to_end(name)
        return graph

    def failed_captures(self, key: GraphKey, shape: Hashable) -> int | None:
        """None unless such a step has run from Python. Its kernels are then compiled, and it may well come again."""
        return self._seen.get((self._number(key), shape))

    def note_seen(self, key: GraphKey, shape: Hashable, failed_captures: int) -> None:
        _insert(self._seen, (self._number(key), shape), failed_captures, MAX_SEEN_SHAPES)

    def capture(self, key: GraphKey, shape: Hashable, graph: StepGraph, forward: Callable[..., Tensor]) -> None:
        """Keep `graph` with the kernels of `forward` on its inputs. If the capture fails, nothing is kept."""
        start, arena = time.perf_counter(), self._arenas[graph.inputs[0].device]
        with torch.inference_mode(False), torch.no_grad():
            graph.captured = arena.capture(functools.partial(forward, *graph.inputs))
        name = self._number(key), shape
        self._seen.pop(name, None)  # once it has been evicted, it must be seen twice again
        _insert(self._graphs, name, graph, MAX_GRAPHS)
        self.capture_seconds += time.perf_counter() - start

    def _number(self, key: GraphKey) -> int:
        """Equal facts get the same number, and other facts never do."""
        if key.number not in self._states:
            equal = (number for number, facts in self._states.items() if facts == key.facts)
            key.number = next(equal, key.number)
            _insert(self._states, key.number, key.facts, MAX_MODEL_STATES)
        return key.number


def _insert(entries: OrderedDict[Any, Any], name: Any, value: Any, limit: int) -> None:
    """Make it the newest entry, and drop the oldest beyond the limit."""
    entries[name] = value
    entries.move_to_end(name)
    if len(entries) > limit:
        entries.popitem(last=False)


def graphs_of(decoder: nn.Module) -> StepGraphs:
    """They keep no part of the model alive, and are freed with it."""
    graphs = decoder.__dict__.get(GRAPHS_ATTRIBUTE)
    return decoder.__dict__.setdefault(GRAPHS_ATTRIBUTE, StepGraphs()) if graphs is None else graphs
