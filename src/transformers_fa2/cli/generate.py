"""`transformers-fa2 generate`."""

from typing import Annotated

import typer
from transformers import AutoTokenizer

from .common import DataType, find_device, load_model, reported


def generate(
    model_name: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hub, or a folder.")],
    prompts: Annotated[list[str], typer.Argument(help="The texts to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    dtype: DataType = DataType.auto,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
) -> None:
    """Continue prompts greedily, as one batch."""
    target = find_device(device)
    model = load_model(model_name, target, dtype.on(target))
    with reported("cannot generate"):
        tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(target)
        tokens = model.generate(**batch, max_new_tokens=max_new_tokens, do_sample=False)
    for prompt, row in zip(prompts, tokens[:, batch.input_ids.shape[1] :], strict=True):
        typer.echo(prompt + tokenizer.decode(row, skip_special_tokens=True) + "\n")
