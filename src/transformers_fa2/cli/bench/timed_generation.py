"""Time `model.generate`, host loop and all, and set its step against the floor."""

import contextlib
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import MaxLengthCriteria

from ...layers.attention import fp8_cache_scales
from ...layers.decoder import decoder_of
from ...models import spec_of
from ...runtime.step_sizes import MAX_GRAPH_TOKENS
from ..report import Row
from .geometries import use_flash
from .measuring import WARM_UPS, release, wall_seconds

# Enough to compile and to capture a step whose shapes do not depend on the length.
WARM_UP_TOKENS = 8


class Case(NamedTuple):
    rows: int
    prompt: int
    new_tokens: int
    model: str = "mistral-7b"
    ragged: bool = False  # prompts from the whole length down to a tenth of it
    sampled: bool = False
    compiled_peer: bool = False  # by default only where stock's compile, a minute for each shape, helps it most
    repeats: int = 1

    def up_to(self, new_tokens: int | None) -> "Case":
        return self._replace(new_tokens=min(self.new_tokens, new_tokens or self.new_tokens))

    def lengths(self) -> list[int]:
        return (self.prompt - torch.linspace(0, 0.9 * self.prompt * self.ragged, self.rows).ceil().long()).tolist()


class Contender(NamedTuple):
    name: str
    flash: bool = False
    compiled: bool = False
    most_tokens: int | None = None  # ask for so many only, to save time


def vocabulary_size(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def random_prompts(model: Any, rows: int, length: int) -> Tensor:
    return torch.randint(vocabulary_size(model), (rows, length), device=model.device)


def ending_after(model: Any, new_tokens: int) -> dict[str, Any]:
    """The options for exactly so many tokens. The check for an end of text stays, with a token that never comes."""
    return {"max_new_tokens": new_tokens, "eos_token_id": vocabulary_size(model), "pad_token_id": 0}


def _run(model: Any, case: Case, contender: Contender, stop_early: bool = False) -> tuple[float, float, float]:
    """Seconds to the first token's logits, seconds in all, and the GPU's peak bytes."""
    use_flash(model, contender.flash)
    device, on_gpu = model.device, model.device.type == "cuda"
    input_ids = random_prompts(model, case.rows, case.prompt)
    mask = (torch.arange(case.prompt, 0, -1) <= torch.tensor(case.lengths())[:, None]).long().to(device)
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9} if case.sampled else {"do_sample": False}
    marks: list[float] = []
    # With a criterion that is not stock's, `generate` would capture other graphs than the timed call replays.
    is_warm = MaxLengthCriteria(case.prompt + min(WARM_UP_TOKENS, case.new_tokens))

    def timed_prefill(*args: Any, **kwargs: Any) -> Any:
        outputs = type(model)._prefill(model, *args, **kwargs)
        torch.get_device_module(device).synchronize()
        marks.append(time.perf_counter())
        return outputs

    cache = {"cache_implementation": "static"} if contender.compiled else {}
    call = functools.partial(
        model.generate,
        input_ids,
        attention_mask=mask,
        **sampling,
        **ending_after(model, case.new_tokens),
        **cache,
        stopping_criteria=[is_warm] * stop_early,
    )
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with mock.patch.object(model, "_prefill", timed_prefill):  # a hook would put `generate` on a slower path
        seconds = wall_seconds(call, device)
        after_first = time.perf_counter() - marks[0]
    return seconds - after_first, seconds, torch.cuda.max_memory_allocated() if on_gpu else 0


def cache_bytes(model: Any, lengths: Sequence[float], flash: bool = True) -> float:
    """The keys and values that rows of these lengths attend to, given each layer's window."""
    decoder = decoder_of(model)
    spec, total = spec_of(decoder), 0.0
    assert spec is not None
    config, attention = decoder.config, decoder.layers[0].self_attn
    for layer in range(config.num_hidden_layers):
        total += sum(min(length, spec.sliding_window(config, layer) or length) for length in lengths)
    width = getattr(config, "num_key_value_heads", config.num_attention_heads) * attention.head_dim
    return total * 2 * width * (1 if flash and fp8_cache_scales(attention) else model.dtype.itemsize)


def step_bytes(model: Any, case: Case, flash: bool) -> float:
    """What a decode step must read, on average: the head, the layers, the chosen experts, and the keys and values."""
    decoder, weights = decoder_of(model), 0.0
    for name, weight in (*decoder.named_parameters(), *model.lm_head.named_parameters()):
        if ".experts." in name:  # the share of the experts that at least one row chooses, if all choose at random
            weights += weight.nbytes * (1 - (1 - decoder.config.num_experts_per_tok / len(weight)) ** case.rows)
        elif "embed_tokens" not in name:
            weights += weight.nbytes
    return weights + cache_bytes(model, [length + case.new_tokens / 2 for length in case.lengths()], flash)


def measure(model: Any, name: str, case: Case, contenders: list[Contender], bandwidth: float | None) -> list[Row]:
    """Each contender's first calls warm it up, and are not counted. With several repeats they take turns."""
    runs: dict[Contender, list[tuple[float, float, float]]] = {contender: [] for contender in contenders}
    for repeat in range(case.repeats):
        for contender in contenders:
            timed = case.up_to(contender.most_tokens)
            with contextlib.suppress(torch.OutOfMemoryError):
                if not repeat:
                    release()
                    has_small_prefill = contender.flash and case.rows * case.prompt <= MAX_GRAPH_TOKENS
                    for _ in range(WARM_UPS if has_small_prefill else 1):
                        # Plain `sdpa` needs the whole call, since cuDNN plans anew for each length.
                        _run(model, timed, contender, stop_early=contender.flash or contender.compiled)
                runs[contender].append(_run(model, timed, contender))
    kind = " ragged" * case.ragged + ", sampled" * case.sampled
    label = {
        "case": name,
        "model": case.model,
        "rows x in / out": f"{case.rows} x {case.prompt} / {case.new_tokens}{kind}",
    }
    return [label | {"contender": who.name} | _figures(model, case, who, runs[who], bandwidth) for who in contenders]


def _figures(
    model: Any, case: Case, contender: Contender, runs: list[tuple[float, float, float]], bandwidth: float | None
) -> Row:
    if not runs:
        return {"note": "out of memory"}
    first, total, peak = map(statistics.median, zip(*runs, strict=True))
    timed = case.up_to(contender.most_tokens)
    step = (total - first) / (timed.new_tokens - 1)
    rate = case.rows * case.new_tokens / (first + step * (case.new_tokens - 1))
    row: Row = {"first token, ms": first * 1e3, "step, ms": step * 1e3, "tokens/s": rate}
    if timed != case:
        row["note"] = f"timed for {timed.new_tokens} tokens; tokens/s extrapolated"
    if bandwidth is not None:
        floor = step_bytes(model, timed, contender.flash) / bandwidth
        row |= {"floor, ms": floor * 1e3, "step / floor": step / floor, "peak, GB": peak / 1e9}
    return row
