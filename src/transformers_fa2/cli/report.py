"""Show tables of results, and save them with what they were measured on."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from .common import reported
from .env import environment

Row = dict[str, Any]
JsonOption = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the results here.")]


def cell(value: Any) -> str:
    if isinstance(value, float):
        size = abs(value)
        return f"{value:,.{0 if size >= 100 else 1 if size >= 10 else 4 if 0 < size < 0.1 else 2}f}"
    return "" if value is None else str(value)


def report(tables: dict[str, list[Row]], device: torch.device, path: Path | None) -> None:
    facts = environment(device)
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 220)
    console.print(", ".join(f"{name} {value}" for name, value in facts.items()))
    for title, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        table = Table(*columns, title=title)
        for row in rows:
            table.add_row(*(cell(row.get(column)) for column in columns))
        console.print(table)
    save(tables, device, path)


def save(tables: dict[str, list[Row]], device: torch.device, path: Path | None) -> None:
    if path is not None:
        command = shlex.join(["transformers-fa2", *sys.argv[1:]])
        results = {"command": command, "environment": environment(device), "tables": tables}
        with reported(f"cannot write {path}"):
            path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
