"""Copies between the host and the device that stall it as little as possible."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copy a CPU tensor to the device, or into `out` there, without waiting for the device."""
    is_queued = device.type == "cuda"
    if is_queued:
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=is_queued) if out is None else out.copy_(tensor, non_blocking=is_queued)


def download(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy integer and boolean tensors to the CPU as int64, in one transfer and so with one sync."""
    remote = {name: tensor for name, tensor in tensors.items() if tensor.device.type != "cpu"}
    local = {name: tensor.long() for name, tensor in tensors.items() if name not in remote}
    if remote:
        device = next(iter(remote.values())).device
        joined = torch.cat([tensor.to(device, torch.int64).flatten() for tensor in remote.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in remote.values()])
        local |= {name: part.view(tensor.shape) for (name, tensor), part in zip(remote.items(), parts, strict=True)}
    return local
