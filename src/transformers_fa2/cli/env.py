"""`transformers-fa2 env`."""

import importlib.metadata
import os
import platform

import torch
import typer

from .. import __version__
from ..ops.attention import CallKind, explain
from ..ops.availability import BACKENDS, BackendUnavailableError, capability
from .common import DataType, find_device


def environment(device: torch.device) -> dict[str, str]:
    """The versions and the device, which every benchmark records too."""
    facts = {"transformers-fa2": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("transformers", "triton", "flash-attn"):
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "not installed"
    if device.type != "cuda":
        return facts | {"device": f"{platform.machine()} CPU, {os.cpu_count()} cores"}
    major, minor = capability(device)
    name = torch.cuda.get_device_name(device)
    return facts | {"cudnn": str(torch.backends.cudnn.version()), "device": f"{name}, sm{major}{minor}"}


def env() -> None:
    """Print the versions, the device, and which back ends can run."""
    device = find_device()
    for name, value in environment(device).items():
        typer.echo(f"{name}: {value}")
    dtype = DataType.auto.on(device)
    typer.echo(f"back ends, for a padded batch in {dtype}:")
    for backend in BACKENDS:
        try:
            typer.echo(f"  {backend}: runs {explain(backend, CallKind(device, dtype, 128, 4))[0]}")
        except BackendUnavailableError as error:
            typer.echo(f"  {backend}: cannot run: {error.args[1]}")
