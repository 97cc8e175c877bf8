"""Launches that are prepared once and repeated with new tensors.

Triton works out which compiled kernel fits the arguments at every launch, which costs more than the launch does.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton


class BoundKernel:
    """A kernel with its grid and all the arguments that follow from the shapes. A call gives the others, by name.

    The first call finds the compiled kernel. Later ones must bring tensors of the same types and alignment.

    Args:
        adapters: For some arguments, what turns the call's tensor into the kernel's argument.
        fixed: The other arguments, and Triton's launch options.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        programs: int,
        device: torch.device,
        adapters: dict[str, Callable[[torch.Tensor], Any]] | None = None,
        **fixed: Any,
    ) -> None:
        self._kernel, self._grid, self._device_index = kernel, (programs, 1, 1), device.index
        self._arguments = {name: fixed.pop(name, None) for name in kernel.arg_names}
        self._adapters, self._options = adapters or {}, fixed
        self._compiled: Any = None

    def __call__(self, **given: Any) -> None:
        if self._device_index is not None and self._device_index != torch.cuda.current_device():
            with torch.cuda.device(self._device_index):
                return self(**given)
        arguments = self._arguments | given
        for name, adapt in self._adapters.items():
            arguments[name] = adapt(given[name])
        if (compiled := self._compiled) is None:  # it stays None in the interpreter
            self._compiled = self._kernel[self._grid](**arguments, **self._options)
            return
        stream = triton.runtime.driver.active.get_current_stream(self._device_index)
        no_hooks = None, None, None  # for Triton's own profiler; torch's and Nsight see the launch without them
        compiled.run(*self._grid, stream, compiled.function, compiled.packed_metadata, *no_hooks, *arguments.values())
