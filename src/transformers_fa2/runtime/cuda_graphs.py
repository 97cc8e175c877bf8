"""A model's decode steps as CUDA graphs."""

import contextlib
import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import BlockManager, CacheStep, KernelTables
from ..integers import cdiv, next_power_of_two
from ..ops.graph_capture import Arena, CapturedGraph
from .graph_key import GRAPHS_ATTRIBUTE, GraphKey

MAX_GRAPHS = 16


def bucket(rows: int) -> int:
    """The batch size that a graph for `rows` is captured at: a power of two up to 16, then within an eighth."""
    size = next_power_of_two(rows)
    unit = size if size <= 16 else max(size // 16, 16)
    return cdiv(rows, unit) * unit


class DecodeGraph:
    """A decode step at one batch size: the buffers that it reads, and its kernels once they have been captured."""

    def __init__(self, cache: BlockManager, rows: int, inputs: tuple[Tensor, ...]) -> None:
        with torch.inference_mode(False):  # tensors from inference mode could not be written outside it
            self.tables = KernelTables(cache, rows, rows, inputs[0].device)
            self.inputs = tuple(like.new_zeros(rows, *like.shape[1:]) for like in inputs)
        self.captured: CapturedGraph | None = None
        self.facts: list[Any] = []  # of the `GraphKey` that it was captured under

    def load(self, step: CacheStep, inputs: tuple[Tensor, ...]) -> None:
        self.tables.load(step)
        rows = inputs[0].shape[0]
        buffers = self.inputs if rows == self.inputs[0].shape[0] else [buffer[:rows] for buffer in self.inputs]
        torch._foreach_copy_(buffers, inputs)


class DecodeGraphs:
    """At most `MAX_GRAPHS` graphs of one model. They share their memory, so all use is inside `turn`."""

    def __init__(self) -> None:
        self.capture_seconds = 0.0
        self._lock = threading.RLock()
        # By the identity of their facts and by shape, so that a step's lookup does not compare all the facts.
        self._graphs: OrderedDict[tuple[int, Hashable], DecodeGraph] = OrderedDict()
        self._arenas: dict[torch.device, Arena] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickle or a copy of the model starts with no graphs."""
        return type(self), ()

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[None]:
        """Sole use of the graphs, ordered on the device after the last use, whichever stream that was on."""
        with self._lock, torch.cuda.device(device.index):
            if device not in self._arenas:
                self._arenas[device] = Arena.lease(device, self)
            self._arenas[device].wait_for_last_use()
            yield

    def get(self, key: GraphKey, shape: Hashable) -> DecodeGraph | None:
        if (id(key.facts), shape) not in self._graphs:
            key.facts = next((graph.facts for graph in self._graphs.values() if graph.facts == key.facts), key.facts)
        if (graph := self._graphs.get((id(key.facts), shape))) is not None:
            self._graphs.move_to_end((id(key.facts), shape))
        return graph

    def capture(self, key: GraphKey, shape: Hashable, graph: DecodeGraph, forward: Callable[..., Tensor]) -> None:
        """Keep `graph` with the kernels of `forward` on its inputs. If the capture fails, nothing is kept."""
        start, arena = time.perf_counter(), self._arenas[graph.inputs[0].device]
        with torch.inference_mode(False), torch.no_grad():
            graph.captured = arena.capture(functools.partial(forward, *graph.inputs))
        self.get(key, shape)  # so that equal facts are one object
        graph.facts, self._graphs[id(key.facts), shape] = key.facts, graph
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        self.capture_seconds += time.perf_counter() - start


def graphs_of(decoder: nn.Module) -> DecodeGraphs:
    """They hold no reference to the model, and are freed with it."""
    graphs = decoder.__dict__.get(GRAPHS_ATTRIBUTE)
    return decoder.__dict__.setdefault(GRAPHS_ATTRIBUTE, DecodeGraphs()) if graphs is None else graphs
