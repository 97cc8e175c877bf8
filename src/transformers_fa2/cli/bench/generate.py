"""`transformers-fa2 bench generate`: `model.generate`, host loop and all, beside stock and against the floor."""

import contextlib
import functools
import gc
import statistics
import time
from typing import Annotated, Any, NamedTuple
from unittest import mock

import torch
import typer

from ..common import DataType, fail, find_device, reported
from .decode_kernel import decode_kernel
from .first_call import first_call
from .geometries import MODEL_HELP, SMOLLM2, build_model, use_flash
from .measuring import read_bandwidth, wall_seconds
from .report import JsonOption, Row, report


class Case(NamedTuple):
    rows: int
    prompt: int
    new_tokens: int
    model: str = "mistral-7b"
    ragged: bool = False  # prompts from the whole length down to a tenth of it
    sampled: bool = False
    compiled_peer: bool = False  # by default only where stock's compile, a minute for each shape, helps it most
    repeats: int = 1

    def lengths(self) -> list[int]:
        return (self.prompt - torch.linspace(0, 0.9 * self.prompt * self.ragged, self.rows).ceil().long()).tolist()


CASES = {
    "cuda": {
        "short": Case(1, 128, 128, compiled_peer=True),
        "sampled": Case(1, 128, 128, sampled=True, compiled_peer=True),
        "ragged": Case(32, 1024, 64, ragged=True),
        "long": Case(1, 32000, 64),
        "long-batch": Case(7, 32000, 512),
        "llama": Case(1, 128, 64, "llama-2-7b"),
        "persimmon": Case(1, 128, 64, "persimmon-8b"),
        "phi": Case(1, 128, 64, "phi-2"),
    },
    "cpu": {"short": Case(1, 64, 32, SMOLLM2, repeats=5), "ragged": Case(16, 64, 32, SMOLLM2, ragged=True, repeats=5)},
}
GPU_EXTRAS = ("kernel", "first-call")
CONTENDERS = {
    "ours": {},
    "sdpa": {},
    "sdpa, compiled": {"cache_implementation": "static"},
}


def _run(model: Any, case: Case, contender: str) -> tuple[float, float, float]:
    """Seconds to the first token's logits, seconds in all, and the GPU's peak bytes."""
    use_flash(model, contender == "ours")
    device, on_gpu = model.device, model.device.type == "cuda"
    input_ids = torch.randint(model.config.vocab_size, (case.rows, case.prompt), device=device)
    mask = (torch.arange(case.prompt, 0, -1) <= torch.tensor(case.lengths())[:, None]).long().to(device)
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9} if case.sampled else {"do_sample": False}
    # The check for an end of text stays in the loop, with a token that never comes.
    ending = {"max_new_tokens": case.new_tokens, "eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    marks: list[float] = []

    def timed_prefill(*args: Any, **kwargs: Any) -> Any:
        outputs = type(model)._prefill(model, *args, **kwargs)
        torch.get_device_module(device).synchronize()
        marks.append(time.perf_counter())
        return outputs

    call = functools.partial(
        model.generate, input_ids, attention_mask=mask, **sampling, **ending, **CONTENDERS[contender]
    )
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with mock.patch.object(model, "_prefill", timed_prefill):  # a hook would put `generate` on a slower path
        seconds = wall_seconds(call, device)
        after_first = time.perf_counter() - marks[0]
    return seconds - after_first, seconds, torch.cuda.max_memory_allocated() if on_gpu else 0


def _step_bytes(model: Any, case: Case) -> float:
    """What a decode step must read, on average: every weight but the embedding, and the real keys and values."""
    config = model.config
    weights = sum(
        weight.nbytes for name, weight in model.named_parameters(remove_duplicate=False) if "embed_tokens" not in name
    )
    window = getattr(config, "sliding_window", None) or float("inf")
    tokens = sum(min(length + case.new_tokens / 2, window) for length in case.lengths())
    width = (
        getattr(config, "num_key_value_heads", config.num_attention_heads) * model.model.layers[0].self_attn.head_dim
    )
    return weights + tokens * config.num_hidden_layers * 2 * width * model.dtype.itemsize


def _measure(model: Any, name: str, case: Case, contenders: list[str], bandwidth: float | None) -> list[Row]:
    """Each contender's first whole call warms it up, and is not counted. With several repeats they take turns."""
    runs: dict[str, list[tuple[float, float, float]]] = {contender: [] for contender in contenders}
    for repeat in range(case.repeats):
        for contender in contenders:
            with contextlib.suppress(torch.OutOfMemoryError):
                if not repeat:
                    _release()
                    _run(model, case, contender)
                runs[contender].append(_run(model, case, contender))
    kind = " ragged" * case.ragged + ", sampled" * case.sampled
    label = {
        "case": name,
        "model": case.model,
        "rows x in / out": f"{case.rows} x {case.prompt} / {case.new_tokens}{kind}",
    }
    return [label | {"contender": who} | _figures(model, case, runs[who], bandwidth) for who in contenders]


def _figures(model: Any, case: Case, runs: list[tuple[float, float, float]], bandwidth: float | None) -> Row:
    if not runs:
        return {"note": "out of memory"}
    first, total, peak = map(statistics.median, zip(*runs, strict=True))
    step = (total - first) / (case.new_tokens - 1)
    row = {"first token, ms": first * 1e3, "step, ms": step * 1e3, "tokens/s": case.rows * case.new_tokens / total}
    if bandwidth is not None:
        floor = _step_bytes(model, case) / bandwidth
        row |= {"floor, ms": floor * 1e3, "step / floor": step / floor, "peak, GB": peak / 1e9}
    return row


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def generate(
    names: Annotated[
        list[str] | None,
        typer.Option("--case", help=f"By default all. On a GPU: {', '.join([*CASES['cuda'], *GPU_EXTRAS])}."),
    ] = None,
    model_name: Annotated[
        str | None, typer.Option("--model", help=f"In place of each case's own. {MODEL_HELP}")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Time stock transformers too.")] = True,
    compile_all: Annotated[
        bool, typer.Option("--compile-all", help="Time stock's compiled step in every case.")
    ] = False,
    dtype: DataType = DataType.auto,
    json_path: JsonOption = None,
) -> None:
    """Time `generate`. A step's floor is the bytes that it must read, over the measured read bandwidth."""
    device = find_device()
    cases, on_gpu = CASES[device.type], device.type == "cuda"
    known = [*cases, *GPU_EXTRAS * on_gpu]
    if unknown := set(names or ()) - set(known):
        fail(f"unknown case {', '.join(sorted(unknown))}; on this device there are {', '.join(known)}.")
    names = names or known
    bandwidth = read_bandwidth(device) if on_gpu else None
    rows: list[Row] = []
    model, loaded = None, None
    with reported("the benchmark failed"):
        for name in (name for name in cases if name in names):
            case = cases[name]._replace(model=model_name or cases[name].model)
            if case.model != loaded:
                model = None
                _release()
                model, loaded = build_model(case.model, device, dtype.on(device)), case.model
            count = 1 if not peers else 3 if on_gpu and (case.compiled_peer or compile_all) else 2
            rows += _measure(model, name, case, list(CONTENDERS)[:count], bandwidth)
        model = None
        _release()
        title = "generate" if bandwidth is None else f"generate, at {bandwidth / 1e12:.2f} TB/s of read bandwidth"
        tables = {title: rows} if rows else {}
        if "kernel" in names:
            tables["Decode kernel, TB/s"] = decode_kernel(device)
        if "first-call" in names:
            tables["First call"] = first_call(model_name or "mistral-7b", device, dtype.on(device))
    report(tables, device, json_path)
