"""`transformers-fa2 bench finetune`: a LoRA step, by attention, base weights and `torch.compile`."""

import itertools
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from ..common import DataType, find_device, reported
from ..paths import check_output_files, model_files
from ..report import JsonOption, Row, cell, report, save
from .geometries import FINETUNING_BATCHES, LengthsOption, ModelOption
from .lora_step import Attention, Base, lora_model, measure_step
from .measuring import release
from .optional import Unavailable, require


class Compile(StrEnum):
    off = "off"
    on = "on"


def _note(error: Exception) -> str:
    if isinstance(error, typer.Exit):  # the model does not load, and no cell can run
        raise error
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, Unavailable) else f"failed: {type(error).__name__}: {first_line[:120]}"


def _cells(
    loading: tuple[str, Base, torch.device, torch.dtype], settings: list[tuple[Compile, Attention]], *timing: Any
) -> Iterator[Row]:
    """Of one base. A peer may fail in any way, and the other cells go on."""
    try:
        model, failure = lora_model(*loading), None
    except Exception as error:
        model, failure = None, {"note": _note(error)}
    for compiled, attention in settings:
        release()
        try:
            result = failure or measure_step(model, attention, compiled is Compile.on, *timing)
        except Exception as error:
            result = {"note": _note(error)}
        yield {"base": loading[1].value, "compile": compiled.value, "attention": attention.value} | result


def finetune(
    model_name: ModelOption = None,
    length: LengthsOption = None,
    attention: Annotated[list[Attention] | None, typer.Option(help="By default all.")] = None,
    base: Annotated[list[Base] | None, typer.Option(help="The frozen weights. By default all.")] = None,
    compiled: Annotated[list[Compile] | None, typer.Option("--compile", help="By default both.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="The most steps to time in a cell.")] = 5,
    budget: Annotated[float, typer.Option(min=0, help="A cell starts no more steps after so many seconds.")] = 3.0,
    dtype: DataType = DataType.auto,
    json_path: JsonOption = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the results here, as PNG or SVG.")] = None,
) -> None:
    """Time a LoRA step with gradient checkpointing. Liger gets the batch packed, and the others get it padded."""
    device = find_device()
    default_model, default_lengths = FINETUNING_BATCHES[device.type]
    name, lengths, model_type = model_name or default_model, length or list(default_lengths), dtype.on(device)
    title = f"LoRA step of {name} in {model_type}, {len(lengths)} x {max(lengths)} with {sum(lengths):,} real tokens"
    check_output_files([json_path, plot], model_files(name))
    with reported("cannot run", Unavailable):
        require("peft", "peft")
        if plot is not None:
            require("matplotlib", "matplotlib")
            from .finetune_plot import check_target, draw

            check_target(plot)

    rows: list[Row] = []
    bases = list(dict.fromkeys(base or Base))
    settings = list(itertools.product(dict.fromkeys(compiled or Compile), dict.fromkeys(attention or Attention)))
    with Progress(console=Console(stderr=True, markup=False, emoji=False), disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Measuring", total=len(bases) * len(settings))
        for weights in bases:
            release()
            for row in _cells((name, weights, device, model_type), settings, lengths, steps, budget):
                rows.append(row)
                save({title: rows}, device, json_path)  # so that an interrupted run keeps its cells
                result = row.get("note") or f"{cell(row['s a step'])} s"
                progress.console.print(f"{row['base']}, compile {row['compile']}, {row['attention']}: {result}")
                progress.advance(task)
    report({title: rows}, device, json_path)
    if plot is not None:
        with reported(f"cannot write {plot}"):
            draw(title, rows, plot)
