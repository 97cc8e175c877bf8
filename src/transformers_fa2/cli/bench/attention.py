"""`transformers-fa2 bench attention`: the kernels, beside FlashAttention-2, cuDNN and FlashAttention-3."""

import statistics
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
import typer

from ...ops.availability import capability
from ..common import fail, find_device, reported
from ..report import JsonOption, Row, report
from . import attention_shapes as shapes
from .attention_contenders import (
    FLASH_PEERS,
    SDPA_BACKENDS,
    attention_contenders,
    mixed_contenders,
    prefill_contenders,
    score_contenders,
)
from .measuring import host_seconds_per_call, seconds_per_call

Tables = dict[str, list[Row]]

# The backward pass has five matrix products to the forward's two.
BACKWARD_FLOPS = 2.5
# Each pass, and whether it includes the backward pass.
PASSES = {"forward": False, "forward plus backward": True}
TRAINING_PEERS = "FA2", "cuDNN"


def _rates(shape: shapes.Shape, device: torch.device, training: bool, peers: Sequence[str], over: Sequence[str]) -> Row:
    """TFLOP/s, and our rate over that of each peer in `over`, where "best" stands for the fastest one."""
    seconds = seconds_per_call(attention_contenders(shape, device, training, peers))
    flops = shape.flops * (1 + BACKWARD_FLOPS if training else 1)
    rates = {name: flops / time / 1e12 for name, time in seconds.items()}
    row: Row = {"shape": str(shape), **{name: rates.get(name) for name in ("ours", *peers)}}
    our_rate = rates.pop("ours")
    if rates:
        rates["best"] = max(rates.values())
    return row | {f"ours / {name}": our_rate / rates[name] if name in rates else None for name in over}


def _with_summary(rows: list[Row]) -> list[Row]:
    """Add the geometric mean and the lowest value of each ratio, over the rows that have it."""
    columns = [column for column in rows[0] if column.startswith("ours / ")]
    ratios = {column: [row[column] for row in rows if row[column] is not None] for column in columns}
    means = {column: statistics.geometric_mean(values) for column, values in ratios.items() if values}
    lowest = {column: min(values) for column, values in ratios.items() if values}
    return [*rows, {"shape": "geometric mean", **means}, {"shape": "lowest", **lowest}]


def _drawn(device: torch.device, seed: int) -> Tables:
    drawn = shapes.draw_shapes(seed)
    forward = [_rates(shape, device, False, FLASH_PEERS, over=("FA2", "best")) for shape in drawn]
    training = [_rates(shape, device, True, TRAINING_PEERS, over=TRAINING_PEERS) for shape in drawn]
    return {"Forward, TFLOP/s": _with_summary(forward), "Forward plus backward, TFLOP/s": _with_summary(training)}


def _ragged(device: torch.device, seed: int) -> Tables:
    rows = [
        {"pass": name} | _rates(shape, device, training, ("FA2", "FA3"), over=("FA2", "FA3"))
        for name, training in PASSES.items()
        for shape in shapes.RAGGED_SHAPES
    ]
    return {"Ragged rows and a window, TFLOP/s": rows}


def _host(device: torch.device, seed: int) -> Tables:
    rows = []
    for name, training in PASSES.items():
        seconds = host_seconds_per_call(attention_contenders(shapes.HOST_BOUND_SHAPE, device, training), device)
        row: Row = {"pass": name, **{contender: time * 1e6 for contender, time in seconds.items()}}
        rows.append(row | {"ours / cuDNN": seconds["ours"] / seconds["cuDNN"] if "cuDNN" in seconds else None})
    return {f"Host time of a call, {shapes.HOST_BOUND_SHAPE}, microseconds": rows}


def _options(device: torch.device, seed: int) -> Tables:
    rows = [_rates(shape, device, True, TRAINING_PEERS, over=TRAINING_PEERS) for shape in shapes.OPTION_SHAPES]
    return {"Options and head sizes, forward plus backward, TFLOP/s": rows}


def _large_head(device: torch.device, seed: int) -> Tables:
    row = _rates(shapes.LARGE_HEAD_SHAPE, device, True, tuple(SDPA_BACKENDS), over=("best",))
    return {"Large heads against SDPA's back ends, forward plus backward, TFLOP/s": [row]}


def _times(seconds: dict[str, float], baseline: str) -> Row:
    """Milliseconds, and each other time over that of `baseline`."""
    ratios = {f"{name} / {baseline}": time / seconds[baseline] for name, time in seconds.items() if name != baseline}
    return {name: time * 1e3 for name, time in seconds.items()} | ratios


def _scores(device: torch.device, seed: int) -> Tables:
    rows = [
        {"pass": name} | _times(seconds_per_call(score_contenders(shapes.PLAIN_SHAPE, device, training)), "plain")
        for name, training in PASSES.items()
    ]
    return {f"Soft cap and sinks, {shapes.PLAIN_SHAPE}, ms": rows}


def _paged(device: torch.device, seed: int) -> Tables:
    prefill = [
        {"queries": name} | _times(seconds_per_call(prefill_contenders(shape, device)), "contiguous")
        for name, shape in shapes.PREFILL_SHAPES.items()
    ]
    batch = shapes.draw_mixed_batch(seed)
    mixed: Row = {"decoding rows": len(batch.query_lengths) - 1, "chunk": batch.query_lengths[-1]}
    mixed |= _times(seconds_per_call(mixed_contenders(batch, device)), "apart")
    return {"Paged prefill, ms": prefill, "Mixed batch over pages, ms": [mixed]}


CASES: dict[str, Callable[[torch.device, int], Tables]] = {
    "drawn": _drawn,
    "ragged": _ragged,
    "host": _host,
    "options": _options,
    "large-head": _large_head,
    "scores": _scores,
    "paged": _paged,
}


def attention(
    names: Annotated[list[str] | None, typer.Option("--case", help=f"By default all: {', '.join(CASES)}.")] = None,
    seed: Annotated[int, typer.Option(help="Draws the shapes of `drawn`, and the lengths of the mixed batch.")] = 0,
    json_path: JsonOption = None,
) -> None:
    """Time flash_attn_varlen_func in bf16, called from Python. FA3 takes part if the fa3-fwd wheel is installed."""
    if unknown := set(names or ()) - set(CASES):
        fail(f"unknown case {', '.join(sorted(unknown))}; there are {', '.join(CASES)}.")
    device = find_device()
    if capability(device) < (8, 0):
        fail("this benchmark needs an NVIDIA GPU of compute capability 8.0 or newer.")
    tables: Tables = {}
    with reported("the benchmark failed"):
        try:
            for name in names or CASES:
                tables |= CASES[name](device, seed)
        except Exception:
            # The finished tables are shown, but they do not replace a file of complete results.
            report(tables, device, None)
            raise
    report(tables, device, json_path)
