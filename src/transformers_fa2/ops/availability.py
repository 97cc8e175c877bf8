"""Which back ends can run here, and why not."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable
from typing import Literal, get_args

import torch

from ..kernels.devices import capability
from ..kernels.devices import is_hopper as is_hopper

logger = logging.getLogger(__name__)

Backend = Literal["auto", "triton", "torch", "flash_attn"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
HALF_TYPES = (torch.float16, torch.bfloat16)
# Of the package's own kernels.
MAX_HEAD_DIM = 512


class BackendUnavailableError(RuntimeError):
    """A back end that was asked for by name cannot run."""

    def __init__(self, backend: str, reason: str) -> None:
        super().__init__(backend, reason)

    def __str__(self) -> str:
        return "The {} back end cannot run: {}.".format(*self.args)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")


def gpu_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no flash attention kernel for NVIDIA GPUs, ours or another's, can take such tensors."""
    if capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return f"it needs an NVIDIA GPU of compute capability 8.0 or newer, and the device is {name}"
    return _type_obstacle(dtype)


def _type_obstacle(dtype: torch.dtype) -> str | None:
    return None if dtype in HALF_TYPES else f"it needs float16 or bfloat16, and the type is {dtype}"


def _head_obstacle(head_dim: int) -> str | None:
    return f"the head size is {head_dim}, and its limit is {MAX_HEAD_DIM}" if head_dim > MAX_HEAD_DIM else None


def failure_of(attempt: Callable[[], object]) -> str | None:
    """What goes wrong in an import, a compile or a launch. These fail with many types of exception."""
    try:
        attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        last_line = (str(error).strip().splitlines() or [""])[-1]
        return f"{type(error).__name__}: {last_line.rstrip('.')}"
    return None


@functools.cache
def triton_obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why the package's kernels cannot take such tensors."""
    if failure := failure_of(lambda: importlib.import_module("triton")):
        return f"Triton does not import ({failure})"
    if not importlib.import_module("triton").knobs.runtime.interpret:
        return gpu_obstacle(device, dtype) or _head_obstacle(head_dim)
    if dtype not in (torch.float16, torch.float32):
        return f"Triton's interpreter multiplies only float16 and float32 rightly, and the type is {dtype}"
    return _head_obstacle(head_dim)


@functools.cache
def flash_attn_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the flash-attn package cannot take such tensors."""
    if failure := failure_of(lambda: importlib.import_module("flash_attn.flash_attn_interface")):
        return f"flash-attn does not import ({failure})"
    if hasattr(importlib.import_module("flash_attn"), "__transformers_fa2__"):
        return "flash_attn is this package's own stand-in, and not the real flash-attn"
    if device.type == "cuda" and torch.version.hip:
        return _type_obstacle(dtype)
    return None if flash_attn_is_triton_build() else gpu_obstacle(device, dtype)


def flash_attn_is_triton_build() -> bool:
    """Whether flash-attn runs on its Triton code for AMD GPUs, which checks device and type for itself."""
    return getattr(importlib.import_module("flash_attn.flash_attn_interface"), "USE_TRITON_ROCM", False)


@functools.cache
def report_fallback(reason: str, replacement: str = "the torch back end") -> None:
    """Say, once for each reason, that faster kernels were passed over."""
    logger.warning("The triton back end cannot run in full: %s. Falling back to %s.", reason, replacement)


@functools.cache
def inference_obstacle(backend: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why decoding does not run on the package's kernels. `auto` takes them on every GPU that can run them."""
    if backend not in ("auto", "triton"):
        return f"the {backend} back end was asked for"
    reason = gpu_obstacle(device, dtype) if backend == "auto" else None
    if reason := reason or triton_obstacle(device, dtype, head_dim) or _launch_obstacle(device):
        if backend == "triton":
            raise BackendUnavailableError(backend, reason)
        if device.type == "cuda" and dtype in HALF_TYPES:
            report_fallback(reason)
    return reason


def _launch_obstacle(device: torch.device) -> str | None:
    """Triton needs a C compiler and Python's headers to start any kernel, so the smallest one will tell."""
    from ..kernels.activation import activation

    x = torch.zeros(1, 16, dtype=torch.float16, device=device)
    failure = failure_of(lambda: activation("relu", x, overwrite=True, pdl=True))
    return failure and f"its kernel does not compile or start ({failure})"


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Entering `torch.autocast` costs as much as a small kernel, so it is entered only to switch one off."""
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else contextlib.nullcontext()
    )
