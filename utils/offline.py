"""Run the package's launchers on a machine with no GPU, compiling their kernels instead of launching them."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget


@contextlib.contextmanager
def compiling_for(capability):
    """Yields a list that receives each kernel launched inside the block, compiled for `sm<capability>`."""
    compiled = []
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(run(kernel, *args, warmup=True, **kwargs))

    # Triton keeps its compiled kernels by device number, so each target poses as its own device.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
        )
    )
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("transformers_fa2.kernels.devices.capability", return_value=divmod(capability, 10)),
    ):
        yield compiled


def registers_and_stack(kernel):
    """Registers a thread, and bytes of stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))
