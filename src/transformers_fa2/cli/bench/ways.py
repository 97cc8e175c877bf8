"""The cases of `bench generate` for every way to generate, each beside its base or its peer on the same model."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ..report import Row
from . import rollouts
from .geometries import build_model
from .guessed_tokens import failing_lookup_step_seconds, right_draft_step_seconds
from .measuring import release
from .optional import Unavailable
from .timed_calls import (
    LONG_CALL_TOKENS,
    PROMPT_TOKENS,
    SHORT_CALL_TOKENS,
    first_token_seconds,
    lora_step_seconds,
    nf4_step_seconds,
    own_loop_step_seconds,
    scoring_seconds,
    step_seconds,
)
from .timed_generation import Case, step_bytes

ALL_WAYS = "ways"
# The note of a case that raised an error starts with this.
FAILED = "failed"


class Bench:
    """A model that its cases share. Each method measures one row's figures, and leaves the model as it was."""

    def __init__(self, model: Any, bandwidth: float | None, peers: bool) -> None:
        self.model, self.bandwidth, self.peers = model, bandwidth, peers
        self._plain_steps: dict[int, float] = {}

    def _plain_step_seconds(self, rows: int) -> float:
        if rows not in self._plain_steps:
            self._plain_steps[rows] = step_seconds(self.model, rows)
        return self._plain_steps[rows]

    def first_token(self, rows: int) -> Row:
        return {"ours, ms": first_token_seconds(self.model, rows) * 1e3}

    def scoring(self, rows: int) -> Row:
        ours = scoring_seconds(self.model, rows, flash=True)
        if not self.peers:
            return {"ours, ms": ours * 1e3}
        stock = scoring_seconds(self.model, rows, flash=False)
        return {"ours, ms": ours * 1e3, "sdpa, ms": stock * 1e3, "ours / sdpa": ours / stock}

    def plain_step(self, rows: int) -> Row:
        step = self._plain_step_seconds(rows)
        if self.bandwidth is None:
            return {"step, ms": step * 1e3}
        # The timed steps have the same mean length as all the steps of this case.
        case = Case(rows, PROMPT_TOKENS, SHORT_CALL_TOKENS + LONG_CALL_TOKENS)
        floor = step_bytes(self.model, case, flash=True) / self.bandwidth
        return {"step, ms": step * 1e3, "floor, ms": floor * 1e3, "step / floor": step / floor}

    def beside_plain_step(self, rows: int, seconds: Callable[..., float], options: dict[str, Any]) -> Row:
        plain, other = self._plain_step_seconds(rows), seconds(self.model, rows, **options)
        return {
            "ms a token": other * 1e3,
            "plain step, ms": plain * 1e3,
            "time / plain": other / plain,
            "speed / plain": plain / other,
        }

    def rollout(self) -> Row:
        return rollouts.shape() | rollouts.rollouts(self.model)

    def grpo(self) -> Row:
        ours, tokens = rollouts.grpo_step(self.model, flash=True)
        row = rollouts.shape() | {"ours, s": ours, "ours, new tokens": tokens}
        if self.peers:
            release()
            stock, tokens = rollouts.grpo_step(self.model, flash=False)
            row |= {"sdpa, s": stock, "sdpa, new tokens": tokens, "speed-up": stock / ours}
        return row


class Way(NamedTuple):
    """One row of the results."""

    case: str
    model: str
    title: str
    measure: Callable[..., Row]  # a method of `Bench`
    rows: int | None = 1  # None if the measurement has a shape of its own


ONE_PASS = f"One pass over {PROMPT_TOKENS} tokens"
PLAIN_STEP = f"The plain greedy step, after {PROMPT_TOKENS} tokens"
OTHER_WAYS = f"Other ways to decode, after {PROMPT_TOKENS} tokens"
LARGE, MEDIUM, SMALL = "mistral-7b", "llama-3.2-1b", "smollm2-135m"


def _decoding(case: str, model: str, seconds: Callable[..., float], rows: int = 1, **options: Any) -> Way:
    return Way(case, model, OTHER_WAYS, partial(Bench.beside_plain_step, seconds=seconds, options=options), rows)


WAYS = (
    Way("first-token", LARGE, ONE_PASS, Bench.first_token),
    Way("first-token", MEDIUM, ONE_PASS, Bench.first_token),
    Way("scoring", LARGE, ONE_PASS, Bench.scoring),
    *(Way("step", LARGE, PLAIN_STEP, Bench.plain_step, rows) for rows in (1, 8, 32)),
    Way("step", MEDIUM, PLAIN_STEP, Bench.plain_step),
    Way("step", SMALL, PLAIN_STEP, Bench.plain_step),
    # This comes first, since another way could leave cuDNN with plans for its lengths.
    _decoding("loop-default-cache", LARGE, own_loop_step_seconds, on_flash_cache=False),
    _decoding("loop-flash-cache", LARGE, own_loop_step_seconds, on_flash_cache=True),
    _decoding("static-cache", LARGE, step_seconds, cache_implementation="static"),
    _decoding("beams", LARGE, step_seconds, num_beams=4),
    _decoding("failing-lookup", LARGE, failing_lookup_step_seconds),
    _decoding("right-draft", LARGE, right_draft_step_seconds),
    *(_decoding("lora", LARGE, lora_step_seconds, rows) for rows in (1, 64)),
    _decoding("top-p", MEDIUM, step_seconds, 64, do_sample=True, top_p=0.9, top_k=0, repetition_penalty=1.1),
    _decoding("nf4", LARGE, nf4_step_seconds),
    Way("rollouts", MEDIUM, "Rollouts, with LoRA on all linears", Bench.rollout, rows=None),
    Way("grpo", MEDIUM, "A step of GRPOTrainer, with LoRA on all linears", Bench.grpo, rows=None),
)
WAY_CASES = list(dict.fromkeys(way.case for way in WAYS))


def with_all_ways(names: list[str]) -> list[str]:
    """The names, and the cases that `ALL_WAYS` stands for if it is among them."""
    return [*names, *(case for case in WAY_CASES if ALL_WAYS in names and case != "grpo")]


def _row(way: Way, bench: Bench) -> Row:
    """An error costs only its own row, since the others have taken minutes of a GPU's time."""
    batch = {} if way.rows is None else {"rows": way.rows}
    try:
        figures = way.measure(bench, **batch)
    except Unavailable as reason:
        figures = {"note": str(reason)}
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        figures = {"note": f"{FAILED} with {type(error).__name__}: {first_line}"}
    return {"case": way.case, "model": way.model, **batch, **figures}


def measure_ways(
    names: list[str],
    model_name: str | None,
    device: torch.device,
    dtype: torch.dtype,
    bandwidth: float | None,
    peers: bool,
) -> Iterator[tuple[str, Row]]:
    """Yields each row of the named cases with its table's title. Each model is built once."""
    # With one model in place of each case's own, some rows become the same, and are measured once.
    chosen = dict.fromkeys(way._replace(model=model_name or way.model) for way in WAYS if way.case in names)
    for name in dict.fromkeys(way.model for way in chosen):
        torch.manual_seed(0)
        bench = Bench(build_model(name, device, dtype), bandwidth, peers)
        for way in chosen:
            if way.model == name:
                release()
                yield way.title, _row(way, bench)
        del bench
