"""`transformers-fa2 bench`: the package beside its peers, in one run on the user's own device."""

import typer

from .architectures import architectures
from .attention import attention
from .finetune import finetune
from .forward import forward
from .generate import generate

app = typer.Typer(help="Time the package beside its peers.", no_args_is_help=True)
app.command()(architectures)
app.command()(attention)
app.command()(finetune)
app.command()(forward)
app.command()(generate)
