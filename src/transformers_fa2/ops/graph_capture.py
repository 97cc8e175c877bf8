"""Capture CUDA graphs that own all the memory that they touch, and that leave other threads alone.

This goes to the CUDA driver, because `torch.cuda.CUDAGraph` cannot do either. In torch 2.11 its capture claims the
default random generator, so that a draw in another thread raises, and a capture that fails leaves the allocator
recording. No random number may be drawn inside these graphs.
"""

import contextlib
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# A capture pauses the garbage collector, which the whole process shares.
_ONE_CAPTURE_AT_A_TIME = threading.RLock()
# The executables of dropped graphs. The collector may drop one in the middle of another library's capture, which
# destroying it there could break, so they wait for our next capture.
_RETIRED: list[Any] = []


def _call(name: str, *arguments: Any) -> Any:
    """Call a function of the driver, and return its result if it has one."""
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None


class CapturedGraph:
    """The kernels of one call, ready to launch again. `output` is the tensor that they write."""

    def __init__(self, recorded: Any, output: Tensor) -> None:
        self._executable, self.output = _call("cuGraphInstantiate", recorded, 0), output
        weakref.finalize(self, _RETIRED.append, self._executable).atexit = False

    def replay(self) -> Tensor:
        """The next launch of any graph of the same arena may overwrite the result."""
        _call("cuGraphLaunch", self._executable, torch.cuda.current_stream().cuda_stream)
        return self.output


class Arena:
    """A stream to capture on, and the memory pool of all that is ever allocated on it. One model uses it at a time.

    torch gives each stream a cuBLAS workspace at its first product, keeps it for good, and frees all workspaces
    whenever any code asks, as `torch.compile` does. Nothing but captures runs on this stream, so its workspace is in
    this pool. The pool is never released, so that memory stays the graphs' own even after torch has freed it. When a
    model is gone, the next one takes over its arena.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream: torch.cuda.Stream | None = None
        self._last_stream: torch.Stream | None = None

    @classmethod
    def lease(cls, device: torch.device, owner: object) -> "Arena":
        """An arena that is `owner`'s until that is freed."""
        idle = _IDLE_ARENAS[device]
        try:
            arena = idle.pop()
        except IndexError:
            arena = cls(device)
        weakref.finalize(owner, idle.append, arena)
        return arena

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    def take_turn(self) -> contextlib.AbstractContextManager[Any]:
        """Order the current stream after the last one that used this arena. The result makes its device current."""
        stream = torch.accelerator.current_stream(self.device.index)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        return torch.cuda.device(self.device.index)

    def capture(self, step: Callable[[], Tensor]) -> CapturedGraph:
        """Record the kernels that `step` launches, without running them. It must have run before, to compile them."""
        from cuda.bindings import driver

        if self._stream is None:  # torch's own streams come from a small pool, and other code may get the same one
            created = _call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._stream = torch.cuda.ExternalStream(int(created), self.device)
        handle = self._stream.cuda_stream
        torch.cuda.current_blas_handle()  # each thread has its own, which cannot be created during a capture
        with without_garbage_collection(), torch.cuda.stream(self._stream), self._allocating():
            while _RETIRED:
                _call("cuGraphExecDestroy", _RETIRED.pop())
            _call("cuStreamBeginCapture", handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                output = step()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the step's own error names the cause
                    _call("cuGraphDestroy", _call("cuStreamEndCapture", handle))
                raise
            recorded = _call("cuStreamEndCapture", handle)
        try:
            return CapturedGraph(recorded, output)
        finally:
            _call("cuGraphDestroy", recorded)

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        """Not through `torch.cuda.MemPool`, whose destructor releases the pool."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._pool)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self.device.index, self._pool)


_IDLE_ARENAS: defaultdict[torch.device, list[Arena]] = defaultdict(list)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For a capture. The destructors of torch's graphs and memory pools make calls that CUDA forbids during one."""
    with _ONE_CAPTURE_AT_A_TIME:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
