"""CUDA graphs, acted out on a CPU, so that the code around them is tested without a GPU.

A capture records each torch operation and each Triton launch with the very tensors and numbers that it was given, and a
replay repeats them. So whatever a real graph would bake in is baked in here too. Streams and the driver are left out.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

from transformers_fa2.ops import fusing, graph_capture

# These read a value on the host, or bring one from there.
FORBIDDEN = ("_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "equal")


def frozen(arguments):
    """A graph keeps reading the same memory when a parameter is given other data."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)


class SimulatedGraph(TorchDispatchMode):
    def __init__(self, arena):
        super().__init__()
        self.arena, self.calls, self.output = arena, [], None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded in operation.tags or operation.__name__.partition(".")[0] in FORBIDDEN:
            raise RuntimeError(f"{operation} cannot be captured")
        results = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.calls.append(functools.partial(self.repeat, operation, *frozen((args, kwargs or {}, results))))
        return results

    @staticmethod
    def repeat(operation, args, kwargs, results):
        for kept, new in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
            if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                kept.copy_(new)

    def record_launch(self, launch, executor, *args, **kwargs):
        with _disable_current_modes():
            args, kwargs = frozen((args, kwargs))
        self.calls.append(functools.partial(launch, executor, *args, **kwargs))

    @torch.no_grad()
    def replay(self):
        if self.arena.last_output is not None:
            self.arena.last_output.fill_(torch.nan)  # the graphs of an arena share their memory
        for call in self.calls:
            call()
        self.arena.last_output = self.output
        return self.output


def capture(arena, step):
    graph, launch = SimulatedGraph(arena), GridExecutor.__call__
    with (
        mock.patch.object(GridExecutor, "__call__", lambda *args, **kw: graph.record_launch(launch, *args, **kw)),
        mock.patch.object(fusing, "is_in_torch_dispatch_mode", lambda: False),
        graph,
    ):
        graph.output = step()
    return graph


@contextlib.contextmanager
def simulated_graphs():
    replacements = {
        "__init__": lambda arena, device: vars(arena).update(device=device, last_output=None),
        "serves": staticmethod(lambda device: device.type == "cpu"),
        "take_turn": lambda arena: contextlib.nullcontext(),
        "capture": capture,
    }
    with (
        mock.patch.multiple(graph_capture.Arena, **replacements),
        mock.patch("torch.cuda.get_allocator_backend", return_value="native", create=True),
    ):
        yield
