"""`transformers-fa2 quantize`."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from jinja2 import TemplateError
from rich.console import Console
from rich.progress import track
from torch import Tensor
from transformers import AutoConfig, GenerationConfig
from transformers.utils import cached_file

from .. import fp8
from ..fp8.conversion import Activations
from .accuracy import compare, last_states
from .common import DataType, fail, find_device, load_model, load_tokenizer, reported
from .folders import check_target, writing
from .paths import check_output_files, input_among, model_files
from .prompts import Format, Prompt, parse_prompts
from .report import JsonOption, report

BATCH_TOKENS = 4096
# Lines are tokenized this many at a time, until there are enough tokens.
BLOCK_LINES = 1024
# What a multimodal model's processor reads, beside the tokenizer's files.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "chat_template.json")


def _tokenize(tokenizer: Any, texts: list[Prompt], needed: int) -> list[int]:
    """The first `needed` tokens of the texts, one to a line."""
    tokens: list[int] = []
    for first in range(0, len(texts), BLOCK_LINES):
        block = "".join(
            f"{text if isinstance(text, str) else tokenizer.apply_chat_template(text, tokenize=False)}\n"
            for text in texts[first : first + BLOCK_LINES]
        )
        block.encode()  # names a lone surrogate, where the tokenizer would not
        tokens += tokenizer(block, add_special_tokens=False, verbose=False).input_ids
        if len(tokens) >= needed:
            break
    return tokens[:needed]


def _batches(tokenizer: Any, tokens: list[int], length: int) -> list[Tensor]:
    """Rows of `length`, and a shorter last one. Each starts as the tokenizer starts a text."""
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    step = length - len(start)
    rows = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    whole = [row for row in rows if len(row) == length]
    batches = list(torch.tensor(whole).split(max(BATCH_TOKENS // length, 1))) if whole else []
    return batches + [torch.tensor([row]) for row in rows[len(whole) :]]


def _shown(batches: list[Tensor], description: str) -> Iterable[Tensor]:
    return track(batches, description, console=Console(stderr=True)) if sys.stderr.isatty() else batches


def _copy_processor(model_name: str, folder: Path) -> None:
    """The files are copied, since loading a processor needs image libraries that may not be installed."""
    for name in PROCESSOR_FILES:
        if path := cached_file(model_name, name, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(path, folder / name)


def quantize(
    model_name: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hub, or a folder.")],
    calibration: Annotated[Path, typer.Option(help="Text like that which the model will see, or JSON Lines.")],
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint in that folder.")] = False,
    activations: Annotated[
        Activations, typer.Option(help="A scale for each token, or one that is measured.")
    ] = "token",
    kv_cache: Annotated[bool, typer.Option(help="Keep keys and values in FP8 too.")] = True,
    input_format: Annotated[Format, typer.Option(help="auto is JSON Lines for a .jsonl file.")] = Format.auto,
    calibration_tokens: Annotated[int, typer.Option(min=2, help="From the start of the file.")] = 8192,
    evaluation_tokens: Annotated[int, typer.Option(min=2, help="Those that follow.")] = 20480,
    length: Annotated[int, typer.Option(min=2, help="Tokens a row, at most the model's limit.")] = 1024,
    dtype: DataType = DataType.auto,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
    json_path: JsonOption = None,
) -> None:
    """Write an FP8 checkpoint, and report what it costs in accuracy on text that it was not calibrated on."""
    with reported("cannot read the calibration text"):
        texts = parse_prompts(calibration.read_bytes(), str(calibration), input_format, whole_texts=True)
    inputs = [calibration, *model_files(model_name)]
    with reported(f"cannot write {output}"):
        check_target(output, overwrite, inputs)
    check_output_files([json_path], inputs)
    target = find_device(device)
    model, tokenizer = load_model(model_name, target, dtype.on(target)), load_tokenizer(model_name)
    with reported(f"cannot tokenize {calibration}", TemplateError):
        tokens = _tokenize(tokenizer, texts, calibration_tokens + evaluation_tokens)
    # A short file is shared out in the same proportion.
    cut = max(len(tokens) * calibration_tokens // (calibration_tokens + evaluation_tokens), 1)
    if len(tokens) < cut + 2:
        fail(f"{calibration} has {len(tokens)} tokens, too few to calibrate on some and evaluate on others.")
    length = min(length, model.config.get_text_config().max_position_embeddings)
    seen, unseen = (_batches(tokenizer, part, length) for part in (tokens[:cut], tokens[cut:]))

    # safetensors and tokenizers report a failed write with exceptions of their own.
    with reported(f"cannot write {output}", Exception), writing(output, overwrite) as draft:
        with reported(f"cannot quantize {model_name}"):
            scales = fp8.measure(model, ({"input_ids": batch} for batch in _shown(seen, f"Measuring {cut} tokens")))
            before = last_states(model, _shown(unseen, "Evaluating before"))
            fp8.quantize(model, scales, kv_cache=kv_cache, activations=activations)
            rows = compare(model, unseen, before, last_states(model, _shown(unseen, "Evaluating after")))
        if model.dtype == torch.float32:  # as on a CPU; what stays unquantized goes back to the checkpoint's type
            model.to(AutoConfig.from_pretrained(model_name).dtype or model.dtype)
        # Some releases refuse to save the settings that many checkpoints come with, such as a temperature alone.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        model.save_pretrained(draft)
        generation.to_json_file(draft / "generation_config.json")
        tokenizer.save_pretrained(draft)
        if model.config.get_text_config() is not model.config:
            _copy_processor(model_name, draft)
        if json_path is not None and input_among([json_path], [output, *(output / it.name for it in draft.iterdir())]):
            fail(f"cannot write {json_path}: the checkpoint needs that path.")
    report({"Accuracy on text that was not calibrated on": rows}, target, json_path)
