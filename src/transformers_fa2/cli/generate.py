"""`transformers-fa2 generate`."""

import json
import math
import re
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.generation import BaseStreamer, StopStringCriteria

from ..attention.settings import has_dynamic_rope
from ..layers.decoder import decoder_of
from ..ops.attention.dispatch import MAX_TOKENS
from ..runtime.cuda_graphs import graphs_of
from .common import DataType, fail, find_device, load_config, load_model, load_tokenizer, reported
from .meters import CompileClock, memory_bytes
from .prompts import Format, Prompt, parse_prompts

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Below this, the logits divided by the temperature could overflow fp32.
MIN_TEMPERATURE = 1e-30
# A checkpoint's generation config may ask for other outputs than one sequence a prompt, or for a way of decoding that
# takes no batch or no streamer.
ONE_SEQUENCE_A_PROMPT = {
    "num_return_sequences": 1,
    "num_beams": 1,
    "return_dict_in_generate": False,
    "token_healing": False,
    **dict.fromkeys(("num_beam_groups", "constraints", "force_words_ids", "penalty_alpha", "dola_layers")),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit")),
}


def write(text: str) -> None:
    """A terminal is shown control characters as escapes, since it would obey them."""
    if sys.stdout.isatty():
        text = CONTROL_CHARACTERS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    print(text, end="", flush=True)


def _completion(tokenizer: Any, prompt: list[int], new_tokens: list[int]) -> str:
    """Decoded with the prompt before it, since SentencePiece drops the space at the start of a text."""
    before, whole = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt[-8:], prompt[-8:] + new_tokens))
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new_tokens, skip_special_tokens=True)


class Progress(BaseStreamer):
    """Notes when the first token arrives, and with `show` prints a single row's text as it comes."""

    def __init__(self, tokenizer: Any, show: bool) -> None:
        self.tokenizer, self.show = tokenizer, show
        self.first_token_time = 0.0
        self._shown: list[int] | None = None
        self._waiting: list[int] = []

    def put(self, value: Tensor) -> None:
        if self._shown is None:  # the prompt comes first
            self._shown = value[0].tolist()
            return
        self.first_token_time = self.first_token_time or time.perf_counter()
        if self.show:
            self._waiting += value.tolist()
            self._flush(force=False)

    def end(self) -> None:
        self._flush(force=True)

    def _flush(self, force: bool) -> None:
        if self._shown is not None and self._waiting:
            text = _completion(self.tokenizer, self._shown, self._waiting)
            if force or not text.endswith("\ufffd"):  # else a character's last bytes are still to come
                write(text)
                self._shown += self._waiting
                self._waiting = []


def _read_prompts(arguments: list[str] | None, file: Path | None, form: Format) -> list[Prompt]:
    if arguments and file is not None:
        fail("give prompts as arguments or with --file, not both.")
    if arguments:
        return list(arguments)
    if file is None and sys.stdin.isatty():
        fail("give prompts as arguments, with --file, or on standard input.")
    with reported("cannot read the prompts"):
        if file is None or str(file) == "-":
            return parse_prompts(sys.stdin.buffer.read(), "standard input", form)
        return parse_prompts(file.read_bytes(), str(file), form)


def _tokenize(tokenizer: Any, config: Any, prompts: list[Prompt], chat: bool) -> list[list[int]]:
    rows, limit = [], MAX_TOKENS if has_dynamic_rope(config) else config.max_position_embeddings
    for number, prompt in enumerate(prompts, start=1):
        is_text = isinstance(prompt, str) and not chat
        if not is_text and tokenizer.chat_template is None:
            fail("this model's tokenizer has no chat template.")
        with reported(f"cannot tokenize prompt {number}", TemplateError):
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text: Any = (
                prompt if is_text else tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            )
            text.encode()  # names a lone surrogate, where the tokenizer would not
            # The start of a very long text is enough to refuse it.
            for part in dict.fromkeys((text[: 32 * limit], text)):
                row = tokenizer(part, add_special_tokens=is_text, verbose=False).input_ids
                if len(row) > limit:
                    count = len(row) if part == text else f"over {len(row)}"
                    fail(f"prompt {number} has {count} tokens, and the model's limit is {limit}.")
        if not row:
            fail(f"prompt {number} is empty.")
        rows.append(row)
    return rows


def _sampling_settings(temperature: float, top_p: float, seed: int) -> dict[str, Any]:
    if not (temperature == 0 or MIN_TEMPERATURE <= temperature < math.inf):
        fail(f"--temperature must be 0, or a finite number from {MIN_TEMPERATURE} on, not {temperature}.")
    if not 0 <= top_p <= 1:
        fail(f"--top-p must be from 0 to 1, not {top_p}.")
    if not -(2**63) <= seed < 2**64:
        fail(f"--seed must fit in 64 bits, and {seed} does not.")
    if temperature == 0:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}


def _continue(model: Any, rows: list[list[int]], **settings: Any) -> list[list[int]]:
    """Each row's new tokens, up to its end. The padding is done here, since a tokenizer may have no pad token."""
    padded = pad_sequence([torch.tensor(row) for row in rows], True, -1, "left").to(model.device)
    sequences = model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long(), pad_token_id=0, **settings)
    config, width = model.generation_config, padded.shape[1]
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    is_end = torch.isin(sequences[:, width:], sequences.new_tensor([end for end in ends if end is not None]))
    if config.stop_strings:
        has_stopped = StopStringCriteria(settings["tokenizer"], config.stop_strings)
        lengths = range(width + 1, sequences.shape[1] + 1)
        is_end |= torch.stack([has_stopped(sequences[:, :length], None) for length in lengths], dim=1)
    counts = (is_end.cumsum(1) == 0).sum(1) + 1
    return [row[:count] for row, count in zip(sequences[:, width:].tolist(), counts.tolist(), strict=True)]


def generate(
    model_name: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hub, or a folder.")],
    prompts: Annotated[list[str] | None, typer.Argument(help="By default from standard input.")] = None,
    file: Annotated[Path | None, typer.Option(help="Read the prompts from here.")] = None,
    input_format: Annotated[
        Format, typer.Option(help="auto is JSON Lines for a .jsonl file, else a prompt a line.")
    ] = Format.auto,
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt into the chat template.")] = False,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Write JSON Lines.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    batch_size: Annotated[int, typer.Option(min=1, help="How many prompts run at once.")] = 64,
    dtype: DataType = DataType.auto,
    fp8: Annotated[bool, typer.Option("--fp8", help="Quantize the weights and the cache on loading.")] = False,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
) -> None:
    """Continue prompts. The text goes to standard output, and a report of speed and memory to standard error."""
    sampling = _sampling_settings(temperature, top_p, seed)
    texts = _read_prompts(prompts, file, input_format)
    target = find_device(device)
    config, tokenizer = load_config(model_name), load_tokenizer(model_name)
    start = time.perf_counter()
    rows = _tokenize(tokenizer, config.get_text_config(), texts, chat)  # before the weights, which take long to load
    tokenizing = time.perf_counter() - start
    model = load_model(model_name, target, dtype.on(target), fp8)
    for name, value in ONE_SEQUENCE_A_PROMPT.items():
        setattr(model.generation_config, name, value)
    settings = {"max_new_tokens": max_new_tokens, "tokenizer": tokenizer, **sampling}
    torch.manual_seed(seed)

    progress, clock, new_tokens = Progress(tokenizer, show=len(texts) == 1 and not jsonl), CompileClock(), 0
    start = time.perf_counter() - tokenizing
    with reported("cannot generate"), clock.running(target):
        if progress.show and not chat and isinstance(texts[0], str):
            write(texts[0])
        for first in range(0, len(rows), batch_size):
            batch = slice(first, first + batch_size)
            results = _continue(model, rows[batch], streamer=progress, **settings)
            for prompt, row, result in zip(texts[batch], rows[batch], results, strict=True):
                new_tokens += len(result)
                completion = _completion(tokenizer, row, result)
                if jsonl:
                    record = {
                        "prompt": prompt,
                        "completion": completion,
                        "prompt_tokens": len(row),
                        "new_tokens": len(result),
                    }
                    print(json.dumps(record), flush=True)
                elif progress.show:
                    write("\n")
                else:
                    write(f"{prompt if isinstance(prompt, str) and not chat else ''}{completion}\n\n")
    seconds = time.perf_counter() - start

    graphs = graphs_of(decoder_of(model))
    memory = ", ".join(f"{size / 1e9:.2f} GB {name}" for name, size in memory_bytes(target).items())
    report = (
        f"throughput: {new_tokens / seconds:.1f} tokens/s ({new_tokens} in {seconds:.2f} s, with tokenization)",
        f"first token: {(progress.first_token_time - start) * 1e3:.0f} ms",
        f"memory on {target}: {memory}",
        f"graphs: {len(graphs)}; compiling: {clock.seconds:.2f} s; capturing: {graphs.capture_seconds:.2f} s",
    )
    typer.echo("\n".join(report), err=True)
