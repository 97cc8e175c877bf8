"""Copies between the host and the device that stall it as little as possible."""

import numpy as np
import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copy a CPU tensor to the device, or into `out` there, without waiting for the device."""
    is_queued = device.type == "cuda" and tensor.is_cpu and not torch.compiler.is_compiling()
    if is_queued:
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=is_queued) if out is None else out.copy_(tensor, non_blocking=is_queued)


def download(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to the CPU in one transfer, and so with one sync. Floats arrive in fp32, and all else in int64."""
    remote = {name: tensor for name, tensor in tensors.items() if not tensor.is_cpu}
    local = {name: tensor.detach().to(_host_type(tensor)) for name, tensor in tensors.items() if tensor.is_cpu}
    if remote:
        device = next(iter(remote.values())).device
        joined = torch.cat([_bits(tensor).to(device, torch.int64).flatten() for tensor in remote.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in remote.values()])
        for (name, tensor), part in zip(remote.items(), parts, strict=True):
            local[name] = (part.int().view(torch.float32) if tensor.is_floating_point() else part).view(tensor.shape)
    return local


def _host_type(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else torch.int64


def _bits(tensor: Tensor) -> Tensor:
    """Floats travel among the integers as their bit patterns."""
    return tensor.detach().float().view(torch.int32) if tensor.is_floating_point() else tensor


class QueuedDownload:
    """A copy to the host that the device makes when it gets there."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> np.ndarray:
        """This waits for the copy, and not for any work that was queued after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.numpy()
