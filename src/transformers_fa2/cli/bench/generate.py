"""`transformers-fa2 bench generate`: `model.generate` beside stock, and against the floor."""

from typing import Annotated, Any

import torch
import typer

from ...ops.fp8 import has_fp8_tensor_cores
from ..common import DataType, fail, find_device, reported
from ..paths import check_output_files, model_files
from ..report import JsonOption, Row, cell, report, save
from .after_training import after_training
from .cache_size import cache_size
from .decode_kernel import decode_kernel, fp8_decode_kernel
from .first_call import first_call
from .generate_fp8 import FP8_CASES, fp8_rows
from .geometries import MODEL_HELP, SMOLLM2, build_model
from .measuring import read_bandwidth, release
from .timed_generation import Case, Contender, measure
from .ways import ALL_WAYS, FAILED, WAY_CASES, measure_ways, with_all_ways

FAMILY_MODELS = (
    *("qwen3-8b", "qwen2.5-7b", "olmo-2-7b", "phi-3-mini", "gemma-2-9b", "smollm3-3b"),
    *("gemma-3-4b", "qwen3-30b-a3b", "qwen3-0.6b"),
)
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
        **{name: Case(1, 128, 128, name, repeats=3) for name in FAMILY_MODELS},
    },
    "cpu": {"short": Case(1, 64, 32, SMOLLM2, repeats=25), "ragged": Case(16, 64, 32, SMOLLM2, ragged=True, repeats=5)},
}
GPU_EXTRAS = ("kernel", "cache-size", "first-call", "after-training")
CASE_HELP = (
    f"By default all. On a GPU: {', '.join([*CASES['cuda'], *GPU_EXTRAS, *WAY_CASES])}. "
    f"{ALL_WAYS} stands for those from {WAY_CASES[0]} on, except grpo, which is slow. A CPU runs them "
    "only by name, and with --model. "
    f"With --fp8: {', '.join(FP8_CASES['cuda'])}, kernel."
)


def _rows(
    cases: dict[str, Case],
    device: torch.device,
    dtype: torch.dtype,
    bandwidth: float | None,
    peers: bool,
    peer_tokens: int | None,
) -> list[Row]:
    rows: list[Row] = []
    model: Any = None
    loaded = None
    for name, case in cases.items():
        if case.model != loaded:
            model = None
            release()
            model, loaded = build_model(case.model, device, dtype), case.model
        stock = model.get_correct_attn_implementation(None)
        contenders = [Contender("ours", flash=True)] + [Contender(stock, most_tokens=peer_tokens)] * peers
        if peers and case.compiled_peer:
            contenders.append(Contender("sdpa, compiled", compiled=True, most_tokens=peer_tokens))
        rows += measure(model, name, case, contenders, bandwidth)
    return rows


def generate(
    names: Annotated[list[str] | None, typer.Option("--case", help=CASE_HELP)] = None,
    model_name: Annotated[
        str | None, typer.Option("--model", help=f"In place of each case's own. {MODEL_HELP}")
    ] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Time FP8 beside 16 bits, on its own cases.")] = False,
    peers: Annotated[bool, typer.Option(help="Time stock transformers too.")] = True,
    peer_tokens: Annotated[
        int | None, typer.Option(min=2, help="Stop the peers after so many new tokens, and extrapolate.")
    ] = None,
    compile_all: Annotated[
        bool, typer.Option("--compile-all", help="Time stock's compiled step in every 16-bit case.")
    ] = False,
    dtype: DataType = DataType.auto,
    json_path: JsonOption = None,
) -> None:
    """Time `generate`. A step's floor is the bytes that it must read, over the measured read bandwidth."""
    device = find_device()
    on_gpu = device.type == "cuda"
    cases = (FP8_CASES if fp8 else CASES)[device.type]
    known = [*cases, *(["kernel"] * has_fp8_tensor_cores(device) if fp8 else GPU_EXTRAS * on_gpu)]
    way_cases = [] if fp8 else WAY_CASES
    default = [*known, *way_cases] if on_gpu else known
    known = [*known, *way_cases, *[ALL_WAYS] * (not fp8)]
    if unknown := set(names or ()) - set(known):
        fail(f"unknown case {', '.join(sorted(unknown))}; on this device there are {', '.join(known)}.")
    names = with_all_ways(names or default)
    if not on_gpu and model_name is None and (too_large := [name for name in way_cases if name in names]):
        fail(f"{too_large[0]} is sized for a GPU; on a CPU give it a small model with --model.")
    cases = {
        name: case._replace(
            model=model_name or case.model, compiled_peer=case.compiled_peer or (compile_all and on_gpu)
        )
        for name, case in cases.items()
        if name in names
    }
    models = {model_name, *(case.model for case in cases.values())}
    check_output_files([json_path], [file for name in models for file in model_files(name)])
    bandwidth = read_bandwidth(device) if on_gpu else None
    tables: dict[str, list[Row]] = {}
    with reported("the benchmark failed"):
        if cases:
            title = "generate" if bandwidth is None else f"generate, at {bandwidth / 1e12:.2f} TB/s of read bandwidth"
            tables[title] = (fp8_rows if fp8 else _rows)(cases, device, dtype.on(device), bandwidth, peers, peer_tokens)
            release()
        if "kernel" in names and fp8:
            tables["Decode kernel, microseconds"] = fp8_decode_kernel(device)
        elif "kernel" in names:
            tables["Decode kernel, TB/s"] = decode_kernel(device)
        if "cache-size" in names:
            tables["Cache size"] = cache_size(model_name or "gemma-3-4b", device, dtype.on(device))
            release()
        if "first-call" in names:
            tables["First call"] = first_call(model_name or "mistral-7b", device, dtype.on(device))
        if "after-training" in names:
            tables["After training"] = after_training(model_name or "llama-3.2-1b", device, dtype.on(device))
        failed = []
        for title, row in measure_ways(names, model_name, device, dtype.on(device), bandwidth, peers):
            tables.setdefault(title, []).append(row)
            save(tables, device, json_path)  # so that an interrupted run keeps its rows
            typer.echo(", ".join(f"{column}: {cell(value)}" for column, value in row.items()), err=True)
            if row.get("note", "").startswith(FAILED):
                failed.append(row["case"])
    report(tables, device, json_path)
    if failed:
        fail(f"these cases failed: {', '.join(failed)}.")
