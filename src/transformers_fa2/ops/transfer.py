"""Copies between the host and the device that stall it as little as possible."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor without waiting for the device. The source may change as soon as this returns."""
    if device.type != "cuda":
        return tensor.to(device)
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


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
