"""`transformers-fa2 bench architectures`: models that get only the attention function, beside stock `sdpa`."""

import functools
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ..common import DataType, fail, find_device, reported
from ..paths import check_output_files
from ..report import JsonOption, Row, report
from .geometries import use_flash
from .measuring import Work, release, taking_turns, wall_seconds

WHISPER_SMALL = {"d_model": 768} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 12), ("attention_heads", 12), ("ffn_dim", 3072))
}
NEW_TOKENS = 16
# A short pass is bound by the host, and noisy, so it is repeated for about this long.
MIN_SECONDS, MAX_REPEATS = 1.5, 60


class Case(NamedTuple):
    """`settings` change the type's default config, which is its base model's."""

    model_type: str
    rows: int
    length: int  # of the longest text, or 0 for none
    is_ragged: bool = False
    generates: bool = False  # otherwise it runs forward, and forward and backward
    checkpoints: bool = False  # also with gradient checkpointing, since `sdpa` may not fit without
    settings: dict[str, int] | None = None


CASES = {
    "modernbert-base": Case("modernbert", 64, 2048, is_ragged=True, checkpoints=True),
    "bert-base": Case("bert", 32, 128, is_ragged=True),
    "vit-base": Case("vit", 64, 0),
    "whisper-small": Case("whisper", 8, 128, settings=WHISPER_SMALL),
    "ernie-4.5-0.3b": Case("ernie4_5", 8, 2048, is_ragged=True),
    "ernie-4.5-0.3b-generate": Case("ernie4_5", 8, 256, is_ragged=True, generates=True),
}


def _inputs(model: Any, case: Case) -> dict[str, Tensor]:
    """A ragged batch has lengths drawn evenly from a sixteenth of the longest up to it."""
    seeded, shape = torch.Generator().manual_seed(0), (case.rows, case.length)
    if case.model_type == "vit":
        inputs = {"pixel_values": torch.randn(case.rows, 3, 224, 224, generator=seeded).to(model.dtype)}
    elif case.model_type == "whisper":
        features = torch.randn(case.rows, 80, 3000, generator=seeded).to(model.dtype)
        inputs = {"input_features": features, "decoder_input_ids": torch.randint(1000, shape, generator=seeded)}
    else:
        lengths = torch.randint(case.length // 16, case.length, (case.rows, 1), generator=seeded)
        lengths[0] = case.length
        mask = (torch.arange(case.length) < lengths).long()
        inputs = {
            "input_ids": torch.randint(1000, shape, generator=seeded),
            "attention_mask": mask.flip(1) if case.generates else mask,
        }
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _passes(model: Any, case: Case) -> dict[str, Work]:
    inputs = _inputs(model, case)
    if case.generates:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return {f"generate {NEW_TOKENS}": functools.partial(model.generate, **inputs, **lengths, pad_token_id=0)}

    def forward() -> Tensor:
        return model(**inputs).last_hidden_state

    def forward_and_backward() -> None:
        model.zero_grad()
        forward().sum().backward()

    def with_checkpointing() -> None:
        if not model.is_gradient_checkpointing:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
        forward_and_backward()

    passes: dict[str, Work] = {"forward": torch.no_grad()(forward), "forward and backward": forward_and_backward}
    return passes | ({"the same with checkpointing": with_checkpointing} if case.checkpoints else {})


def _measure(name: str, case: Case, device: torch.device, dtype: torch.dtype, repeats: int) -> list[Row]:
    with device:
        config = AutoConfig.for_model(case.model_type, **case.settings or {})
        config.use_cache = case.generates
        model = (AutoModelForCausalLM if case.generates else AutoModel).from_config(config, dtype=dtype).eval()
    batch = f"{case.rows} x {case.length}{' ragged' * case.is_ragged}" if case.length else f"{case.rows} images"
    rows = []
    for label, work in _passes(model, case).items():
        row = {"case": name, "batch": batch, "pass": label}
        rows.append(row | _compare(model, work, repeats))
    return rows


def _compare(model: Any, work: Work, repeats: int) -> Row:
    def clock(switch: Work) -> float:
        switch()  # which walks the model, and is not timed
        return wall_seconds(work, model.device)

    switches: dict[str, Work] = {"ours": lambda: use_flash(model, True), "sdpa": lambda: use_flash(model, False)}
    row: Row = {f"{name}, ms": "out of memory" for name in switches}
    for name in list(switches):
        try:
            clock(switches[name])  # to compile, and to see whether it fits
        except torch.OutOfMemoryError:
            del switches[name]
    release()
    fastest = min(map(clock, switches.values()), default=MIN_SECONDS)  # this also warms the allocator up again
    seconds = taking_turns(switches, clock, max(repeats, min(int(MIN_SECONDS / fastest), MAX_REPEATS)))
    row |= {f"{name}, ms": value * 1e3 for name, value in seconds.items()}
    return row | ({"speed-up": seconds["sdpa"] / seconds["ours"]} if len(seconds) == 2 else {})


def architectures(
    names: Annotated[list[str] | None, typer.Option("--case", help=f"By default all: {', '.join(CASES)}.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="At least this many. Short passes get more.")] = 4,
    dtype: DataType = DataType.auto,
    json_path: JsonOption = None,
) -> None:
    """Time architectures that are none of the families, with random weights. The batches are sized for a GPU."""
    if unknown := set(names or ()) - set(CASES):
        fail(f"unknown case {', '.join(sorted(unknown))}; there are {', '.join(CASES)}.")
    check_output_files([json_path], [])
    device, rows = find_device(), []
    if device.type == "cpu" and not names:
        fail("all the cases together need a GPU. On a CPU, choose one with --case, such as bert-base.")
    with reported("the benchmark failed"):
        for name in names or CASES:
            rows += _measure(name, CASES[name], device, dtype.on(device), repeats)
            release()
    report({f"Other architectures in {dtype.on(device)}": rows}, device, json_path)
