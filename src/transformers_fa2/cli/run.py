"""`transformers-fa2 run`."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

# The `sitecustomize.py` in this folder activates the package in every Python that has the folder on its path.
BOOTSTRAP_FOLDER = Path(__file__).parent / "bootstrap"
# That file also provides `flash_attn` if this environment variable is 1.
PROVIDE_VARIABLE = "TRANSFORMERS_FA2_PROVIDE_FLASH_ATTN"
# Everything after the program's name belongs to the program, even `--help` and `--`.
RUN_SETTINGS = {"allow_interspersed_args": False}
# These are the exit statuses that a shell gives.
NOT_EXECUTABLE, NOT_FOUND = 126, 127


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="The program and its arguments.")],
    provide_flash_attn: Annotated[
        bool, typer.Option("--provide-flash-attn", help="Make `import flash_attn` give this package's functions.")
    ] = False,
) -> None:
    """Run a program with the package active in it and in its child processes."""
    environment = {**os.environ, "PYTHONPATH": _with_bootstrap_folder(os.environ.get("PYTHONPATH", ""))}
    if provide_flash_attn:
        environment[PROVIDE_VARIABLE] = "1"
    try:
        _replace_process(command, environment)
    except (FileNotFoundError, NotADirectoryError, ValueError):  # An empty name raises `ValueError`.
        reason, status = "command not found", NOT_FOUND
    except OSError as error:
        reason, status = str(error.strerror), NOT_EXECUTABLE
    typer.echo(f"Error: cannot run {command[0]!r}: {reason}", err=True)
    raise typer.Exit(status)


def _with_bootstrap_folder(python_path: str) -> str:
    """Drops the folder that an outer `run` added, even from another installation, so that there is only one hook."""
    entries = python_path.split(os.pathsep) if python_path else []
    others = [entry for entry in entries if Path(entry).parts[-3:] != BOOTSTRAP_FOLDER.parts[-3:]]
    return os.pathsep.join([str(BOOTSTRAP_FOLDER), *others])


def _replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """The program takes over this process, so its signals and its exit status need no forwarding."""
    if sys.platform == "win32":
        # Windows cannot replace a process, so this one waits. The console sends Ctrl-C to the program as well.
        signal.signal(signal.SIGINT, lambda *_: None)
        raise typer.Exit(subprocess.call(command, env=environment))
    # Python ignores these signals, and the program would inherit that. Handlers are reset by the exec itself.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
