"""A model's captured decode steps."""

import contextlib
import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import BlockManager, CacheStep
from ..integers import cdiv
from .capture import Arena, CapturedGraph
from .descriptor import Descriptor

GRAPHS_ATTRIBUTE = "_fa2_graphs"
MAX_GRAPHS = 16


def bucket(rows: int) -> int:
    """The batch size that a graph for `rows` is captured at: a power of two up to 16, then within an eighth."""
    size = 1 << (rows - 1).bit_length()
    unit = size if size <= 16 else max(size // 16, 16)
    return cdiv(rows, unit) * unit


@dataclass(frozen=True, eq=False)
class ModelKey:
    """Stands for a fingerprint's facts. It is compared by identity, so that a step's lookup does not read them all."""

    facts: list[Any]


class DecodeStep:
    """One step at one batch size: the buffers that it reads, and its graph once that has been captured."""

    def __init__(self, rows: int, layers: int, inputs: tuple[Tensor, ...]) -> None:
        with torch.inference_mode(False):  # tensors from inference mode could not be written outside it
            self.descriptor = Descriptor(layers, rows, rows, inputs[0].device)
            self.inputs = tuple(like.new_zeros(rows, *like.shape[1:]) for like in inputs)
        self.graph: CapturedGraph | None = None

    def load(self, block_manager: BlockManager, step: CacheStep, inputs: tuple[Tensor, ...]) -> None:
        self.descriptor.load(block_manager, step)
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            (buffer if tensor.shape == buffer.shape else buffer[: len(tensor)]).copy_(tensor)


class DecodeGraphs:
    """At most `MAX_GRAPHS` decode steps of one model. They share their memory, so all use is inside `turn`."""

    def __init__(self) -> None:
        self.capture_seconds = 0.0
        self._lock = threading.RLock()
        self._steps: OrderedDict[tuple[ModelKey, Hashable], DecodeStep] = OrderedDict()
        self._arenas: dict[torch.device, Arena] = {}

    def __len__(self) -> int:
        return len(self._steps)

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

    def key_for(self, facts: list[Any]) -> ModelKey:
        return next((key for key, _ in self._steps if key.facts == facts), None) or ModelKey(facts)

    def get(self, key: tuple[ModelKey, Hashable]) -> DecodeStep | None:
        if key in self._steps:
            self._steps.move_to_end(key)
        return self._steps.get(key)

    def capture(self, key: tuple[ModelKey, Hashable], step: DecodeStep, forward: Callable[..., Tensor]) -> None:
        """Keep `step` with a graph of `forward` on its inputs. If the capture fails, nothing is kept."""
        start, arena = time.perf_counter(), self._arenas[step.inputs[0].device]
        with torch.inference_mode(False), torch.no_grad():
            step.graph = arena.capture(functools.partial(forward, *step.inputs))
        self._steps[key] = step
        if len(self._steps) > MAX_GRAPHS:
            self._steps.popitem(last=False)
        self.capture_seconds += time.perf_counter() - start


def graphs_of(backbone: nn.Module) -> DecodeGraphs:
    """They hold no reference to the model, and are freed with it."""
    graphs = backbone.__dict__.get(GRAPHS_ATTRIBUTE)
    return backbone.__dict__.setdefault(GRAPHS_ATTRIBUTE, DecodeGraphs()) if graphs is None else graphs
