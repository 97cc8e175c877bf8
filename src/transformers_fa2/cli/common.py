"""What the commands share: errors, the device, and loading a model."""

import contextlib
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NoReturn

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from .. import fp8
from ..attention.settings import FLASH_ATTENTION_2
from ..models import FAMILIES, spec_of
from ..ops.availability import BackendUnavailableError, capability


class DataType(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"

    def on(self, device: torch.device) -> torch.dtype:
        """`auto` is fp32 on a CPU, and on a GPU the half type that it has units for."""
        if self is not DataType.auto:
            return getattr(torch, self.value)
        if device.type == "cpu":
            return torch.float32
        return torch.bfloat16 if capability(device) >= (8, 0) else torch.float16


def fail(message: str) -> NoReturn:
    typer.echo(f"Error: {' '.join(message.split())}", err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def reported(context: str, *also: type[Exception]) -> Iterator[None]:
    """Turn the errors that a user's input can cause into one line and a nonzero exit."""
    errors: tuple[type[Exception], ...] = OSError, ValueError, BackendUnavailableError, torch.OutOfMemoryError, *also
    try:
        yield
    except typer.Exit:
        raise
    except errors as error:
        fail(f"{context}: {error}")


def find_device(name: str | None = None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        fail(f"cannot use the device {name}: {str(error).splitlines()[0]}")


def load_config(name: str) -> Any:
    with reported(f"cannot load {name}", Exception):  # a damaged checkpoint can fail in any way
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if spec_of(config) is None:
        fail(f"{name} is a {config.model_type} model; the supported ones are {', '.join(FAMILIES)}.")
    return config


def load_model(name: str, device: torch.device, dtype: torch.dtype, in_fp8: bool = False) -> Any:
    """`in_fp8` quantizes it unless it is so already, before it goes to the device, where it may not fit otherwise."""
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    load_config(name)
    with reported(f"cannot load {name}", Exception):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=FLASH_ATTENTION_2)
        if in_fp8 and not fp8.is_quantized(model):
            fp8.quantize(model)
        return model.to(device)


def load_tokenizer(name: str) -> Any:
    with reported(f"cannot load the tokenizer of {name}", Exception):
        return AutoTokenizer.from_pretrained(name)
