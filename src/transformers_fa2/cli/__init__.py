"""The `transformers-fa2` command."""

import signal

import typer

from . import bench
from .env import env
from .generate import generate
from .quantize import quantize

app = typer.Typer(
    help="FlashAttention-2 for Llama, Mistral, Phi and Persimmon.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(quantize)
app.add_typer(bench.app, name="bench")
app.command()(env)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as after Ctrl-C
    app(prog_name="transformers-fa2")
