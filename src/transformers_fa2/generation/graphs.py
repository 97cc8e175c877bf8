"""A model's captured decode steps."""

import contextlib
import gc
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .descriptor import Descriptor
from .sampling_gate import SAMPLING_GATE

GRAPHS_ATTRIBUTE = "_fa2_graphs"
MAX_GRAPHS = 16
# A capture sets aside the generator and the garbage collector, and takes a stream from a pool. All models share these.
_ONE_CAPTURE_AT_A_TIME = threading.Lock()


def bucket(rows: int) -> int:
    """The batch size that a graph for `rows` is captured at: a power of two up to 16, then within an eighth."""
    size = 1 << (rows - 1).bit_length()
    unit = size if size <= 16 else max(size // 16, 16)
    return -(-rows // unit) * unit


class Graph:
    """One step at one batch size, with the buffers that it reads and writes."""

    def __init__(self, rows: int, layers: int, inputs: tuple[Tensor, ...]) -> None:
        with torch.inference_mode(False):  # tensors from inference mode could not be written outside it
            self.descriptor = Descriptor(layers, rows, rows, inputs[0].device)
            self.inputs = tuple(like.new_zeros(rows, *like.shape[1:]) for like in inputs)
        self.graph = torch.cuda.CUDAGraph()
        self.output: Tensor | None = None


class DecodeGraphs:
    """At most `MAX_GRAPHS` graphs in one memory pool. They share buffers, so all use is behind `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.capture_seconds = 0.0
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._last_stream: torch.Stream | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickle or a copy of the model starts with no graphs."""
        return type(self), ()

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[None]:
        """Sole use of the graphs, ordered on the device after the last use, whichever stream that was on."""
        with self.lock, torch.cuda.device(device.index):
            stream, last = torch.accelerator.current_stream(device.index), self._last_stream
            if last is not None and last.device_index != device.index:
                self._graphs.clear()
            elif last is not None and last != stream:
                stream.wait_stream(last)
            self._last_stream = stream
            yield

    def get(self, key: Hashable) -> Graph | None:
        if key in self._graphs:
            self._graphs.move_to_end(key)
        return self._graphs.get(key)

    def capture(self, key: Hashable, graph: Graph, step: Callable[..., Tensor]) -> None:
        """`step` runs twice on the graph's inputs, so it must not mind being repeated."""
        if not self._graphs:  # a pool ends with its last graph
            self._pool, self._capture_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream = torch.cuda.current_stream()
        self._capture_stream.wait_stream(stream)
        try:
            with (
                _ONE_CAPTURE_AT_A_TIME,
                torch.cuda.stream(self._capture_stream),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                step(*graph.inputs)  # compiles the kernels, and lets cuBLAS set itself up
                start = time.perf_counter()
                with _capturing(graph.graph, self._pool):
                    graph.output = step(*graph.inputs)
        finally:
            stream.wait_stream(self._capture_stream)
        self._graphs[key] = graph
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        self.capture_seconds += time.perf_counter() - start


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph` without its device sync and its flush of the allocator, and safe beside other threads."""
    # A capture claims the default generator, and another thread's sampling would then raise. It gets a stand-in.
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    state = generator.graphsafe_get_state()
    collects = gc.isenabled()
    gc.disable()  # to destroy an old graph during a capture is an error
    try:
        with SAMPLING_GATE.closed():
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        if collects:
            gc.enable()


def graphs_of(backbone: nn.Module) -> DecodeGraphs:
    """They hold no reference to the model, and are freed with it."""
    graphs = backbone.__dict__.get(GRAPHS_ATTRIBUTE)
    return backbone.__dict__.setdefault(GRAPHS_ATTRIBUTE, DecodeGraphs()) if graphs is None else graphs
