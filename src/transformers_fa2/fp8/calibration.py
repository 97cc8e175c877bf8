"""Record the largest magnitudes that a model's linears and caches see."""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ..compat import CACHE
from .targets import attention_modules, unquantized_linears

# What a batch for a head may hold, and the decoder does not need.
_HEAD_KEYWORDS = ("labels", "shift_labels", "logits_to_keep", "num_items_in_batch")
# A weight may have been rounded to another type since it was measured.
_WEIGHT_TOLERANCE = 2**-7


class _Recorder:
    def __init__(self) -> None:
        self.largest: dict[str, Tensor] = {}
        self.real: Tensor | None = None  # the batch's (rows, columns) mask

    def record(self, name: str, states: Tensor) -> None:
        """`states` is `(rows, columns, ...)`, or holds the real tokens alone."""
        by_token = states.flatten(2).abs().amax(2).float()
        if self.real is not None and by_token.shape == self.real.shape:
            by_token = by_token.where(self.real.to(by_token.device), 0)
        self.largest[name] = by_token.max().maximum(self.largest.get(name, by_token.new_zeros(())))

    def record_input(self, name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.record(name, args[0])


def largest_weight(linear: nn.Linear) -> float:
    return torch.linalg.vector_norm(linear.weight.detach(), math.inf).item()


@torch.no_grad()
def measure(model: nn.Module, batches: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Run `model` in eval mode, and return the largest magnitudes at real tokens, as scales for `quantize`.

    Args:
        model: An unquantized model of one of the families, with any head.
        batches: The keywords of one forward pass each, such as a tokenizer's or a processor's output, on any device.

    Returns:
        A number for each linear's `.input` and each attention's `.keys` and `.values`. Each linear's `.weight` is
        there too, to tell the model by. `json` can store it.
    """
    linears, recorder, base_model = unquantized_linears(model), _Recorder(), model.get_submodule("base_model")
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name, linear in linears.items():
            hook = functools.partial(recorder.record_input, f"{name}.input")
            undo.callback(linear.register_forward_pre_hook(hook).remove)
        for batch in batches:
            _run(base_model, batch, recorder)
    if not recorder.largest:
        raise ValueError("There is nothing to measure: the batches hold no real token.")
    scales = {name: largest.item() for name, largest in recorder.largest.items()}
    _check_finite(scales)
    return scales | {f"{name}.weight": largest_weight(linear) for name, linear in linears.items()}


def _run(base_model: Any, batch: Mapping[str, Any], recorder: _Recorder) -> None:
    """`base_model` is the decoder, or holds it together with a vision tower."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"Each batch must be a dict of the model's keywords, not a {type(batch).__name__}.")
    if not isinstance(batch.get("input_ids", batch.get("inputs_embeds")), Tensor):
        raise TypeError('Each batch needs input_ids or inputs_embeds as a tensor. Tokenize with return_tensors="pt".')
    keywords = {
        name: value.to(base_model.device) if isinstance(value, Tensor) else value
        for name, value in batch.items()
        if name not in _HEAD_KEYWORDS
    }
    mask, cache = keywords.get("attention_mask"), DynamicCache()
    recorder.real = mask != 0 if mask is not None and mask.ndim == 2 else None
    if recorder.real is None or recorder.real.any():
        base_model(**keywords | {CACHE: cache, "use_cache": True})
        for name, layer in zip(attention_modules(base_model), cache.layers, strict=True):
            recorder.record(f"{name}.keys", layer.keys.transpose(1, 2))
            recorder.record(f"{name}.values", layer.values.transpose(1, 2))


def _check_finite(scales: Mapping[str, float]) -> None:
    for name, value in scales.items():
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise ValueError(f"The largest magnitude of {name} is {value!r}, and must be a finite number, at least 0.")


def check_scales(model: nn.Module, weights: Mapping[str, float], scales: Mapping[str, float]) -> None:
    """Raise unless `scales` were measured on this model, whose linears have these largest `weights`."""
    needed = {f"{name}.{part}" for name in weights for part in ("input", "weight")}
    needed |= {f"{name}.{part}" for name in attention_modules(model) for part in ("keys", "values")}
    if odd := sorted(needed ^ set(scales)):
        cause = f"they lack {odd[0]}" if odd[0] in needed else f"this one has no {odd[0]}"
        raise ValueError(f"The scales come from another model: {cause}.")
    _check_finite(scales)
    for name, largest in weights.items():
        if not math.isclose(largest, measured := scales[f"{name}.weight"], rel_tol=_WEIGHT_TOLERANCE):
            raise ValueError(
                f"The scales come from another model: the largest weight of {name} was {measured:.4g} there, and is "
                f"{largest:.4g} here."
            )
