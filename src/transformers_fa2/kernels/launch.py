"""Kernel launches, and programmatic dependent launch (PDL): on Hopper and newer a kernel starts while the one before it
drains.

Until `pdl_wait` returns, a kernel may only read what no earlier kernel may still write, such as weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .devices import has_pdl


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """Let the next kernel start, and wait for all earlier ones. Every program must call this before it returns."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def resolve(pointer, element_type: tl.constexpr):
    """A pointer to int64 holds the tensor's address, so that one CUDA graph serves whichever tensor is there."""
    if pointer.dtype.element_ty == tl.int64:
        pointer = tl.multiple_of(tl.load(pointer).to(tl.pointer_type(element_type)), 16)
    return pointer


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """Launch on the device of the first argument."""
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(first):
            return launch(kernel, grid, first, *args, **kwargs)
    kernel[grid](first, *args, **kwargs, enable_fp_fusion=True)


def launch_with_pdl(
    kernel: triton.JITFunction, grid: tuple[int, ...], first: torch.Tensor, *args: Any, on: bool = True, **kwargs: Any
) -> None:
    """`launch` for a kernel with a `PDL` flag. It must not be `on` where the kernel before may write a weight."""
    pdl = on and has_pdl(first.device)
    launch(kernel, grid, first, *args, **kwargs, PDL=pdl, launch_pdl=pdl)
