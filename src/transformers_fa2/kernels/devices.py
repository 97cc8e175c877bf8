"""What a device has. This imports without Triton."""

import functools

import torch


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """The CUDA compute capability, or (0, 0) for anything that is not an NVIDIA GPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.cuda else (0, 0)


def is_hopper(device: torch.device) -> bool:
    return capability(device)[0] == 9


def has_pdl(device: torch.device) -> bool:
    """Whether it has programmatic dependent launch."""
    return capability(device) >= (9, 0)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
