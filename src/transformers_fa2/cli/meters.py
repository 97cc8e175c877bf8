"""What `generate` reports beside its text: memory, and the time that goes into compiling."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ..ops.availability import triton_obstacle


def memory_bytes(device: torch.device) -> dict[str, int]:
    """Of the GPU, or else of this process."""
    if device.type == "cuda":
        allocated, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        available = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated
        return {"allocated": allocated, "peak": peak, "available": available}
    usage = psutil.Process().memory_info()
    if sys.platform == "win32":
        peak = usage.peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"allocated": usage.rss, "peak": max(peak, usage.rss), "available": psutil.virtual_memory().available}


@dataclass
class CompileClock:
    """Runs from Triton's finding that it lacks a kernel to that kernel's launch, so a load from disk counts too."""

    seconds: float = 0.0
    _since: float | None = None

    def _start(self, **details: Any) -> None:
        self._since = time.perf_counter()

    def _stop(self, metadata: Any) -> None:
        if self._since is not None:
            self.seconds, self._since = self.seconds + time.perf_counter() - self._since, None

    @contextlib.contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda" or triton_obstacle(device, torch.float16, 64):
            yield
            return
        from triton import knobs

        previous, knobs.runtime.jit_cache_hook = knobs.runtime.jit_cache_hook, self._start
        knobs.runtime.launch_enter_hook.add(self._stop)
        try:
            yield
        finally:
            knobs.runtime.jit_cache_hook = previous
            knobs.runtime.launch_enter_hook.remove(self._stop)
