"""The `transformers-fa2` command."""

import os
import signal
import sys

import typer

from . import bench
from .env import env
from .generate import generate
from .quantize import quantize
from .run import RUN_SETTINGS, run

app = typer.Typer(
    help="FlashAttention-2 for transformers, with nothing to build.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(quantize)
app.command(context_settings=RUN_SETTINGS)(run)
app.add_typer(bench.app, name="bench")
app.command()(env)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as after Ctrl-C
    try:
        app(prog_name="transformers-fa2")
    except OSError as error:  # the commands report on the files that they open, which leaves standard output
        sys.exit(f"Error: {error}" if error.filename else f"Error: cannot write to standard output: {error}")
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Otherwise Python would try it again at exit, and report the same failure a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
