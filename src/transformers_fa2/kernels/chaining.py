"""Programmatic dependent launch: on Hopper and newer a kernel starts while the one before it drains.

Until `join_chain` returns, a kernel may only read what no kernel of the chain writes, such as weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .devices import can_chain


@triton.jit
def join_chain(CHAINED: tl.constexpr):
    """Let the next kernel start, and wait for all earlier ones. Every program must call this before it returns."""
    if CHAINED:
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
    with torch.cuda.device_of(first):
        kernel[grid](first, *args, **kwargs, enable_fp_fusion=True)


def chain(
    kernel: triton.JITFunction, grid: tuple[int, ...], first: torch.Tensor, *args: Any, on: bool = True, **kwargs: Any
) -> None:
    """`launch` for a kernel with a `CHAINED` flag. It must not be `on` where the kernel before may write a weight."""
    chained = on and can_chain(first.device)
    launch(kernel, grid, first, *args, **kwargs, CHAINED=chained, launch_pdl=chained)


def power_of_two(number: int) -> int:
    """The least that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()
