"""The checks that the public functions share."""

import operator
from typing import Any

from torch import SymInt, Tensor

from .args import Options


def as_integer(name: str, value: Any) -> int:
    """A Python integer for a NumPy one or a one-element tensor, which Triton would reject or take for a pointer."""
    if isinstance(value, int | SymInt):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise ValueError(f"{name} takes integers, not {value!r}.") from None


def refuse_unbuilt(**given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"{name} is not supported by this function. Use the flash-attn package for it.")


def check_tensors(q: Tensor, k: Tensor, v: Tensor, layout: tuple[str, ...]) -> None:
    if not q.ndim == k.ndim == len(layout) or k.shape != v.shape or q.shape[-1] != k.shape[-1]:
        shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        raise ValueError(f"q, k and v must be ({', '.join(layout)}), with one head size and k like v, not {shapes}.")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q has {q.shape[-2]} heads, which is no multiple of the {k.shape[-2]} of k and v.")
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise ValueError(f"q, k and v must have one floating-point type, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}.")


def check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is not None and (sinks.shape != (q.shape[-2],) or sinks.device != q.device):
        found = f"{tuple(sinks.shape)} on {sinks.device}"
        raise ValueError(f"sinks must hold one score for each of q's {q.shape[-2]} heads on {q.device}, not {found}.")


def make_options(
    q: Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    dropout_p: float = 0.0,
    deterministic: bool = False,
    softcap: float = 0.0,
) -> Options:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p}.")
    if softmax_scale is not None and not softmax_scale > 0:
        raise ValueError(f"softmax_scale must be positive, not {softmax_scale}.")
    if not softcap >= 0:
        raise ValueError(f"softcap must be positive, or 0 for none, not {softcap}.")
    window = [side if type(side) is int else as_integer("window_size", side) for side in window_size]
    if len(window) != 2 or min(window) < -1:
        raise ValueError(f"window_size must be two counts of keys, or -1 for an unbounded side, not {window_size}.")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)
    return Options(scale, window[0], 0 if causal else window[1], float(dropout_p), bool(deterministic), float(softcap))


def check_offsets(name: str, offsets: Tensor, tokens: int, shape: tuple[int, ...]) -> None:
    """Check offsets on the CPU against the `tokens` of a tensor or batch of this `shape`."""
    falls = (offsets.diff() < 0).nonzero()
    if offsets[0] != 0:
        fault = f"starts at {int(offsets[0])}"
    elif len(falls):
        at = int(falls[0])
        fault = f"falls from {int(offsets[at])} to {int(offsets[at + 1])}"
    elif offsets[-1] > tokens:
        fault = f"ends at {int(offsets[-1])}"
    else:
        return
    raise ValueError(
        f"{name}, of shape {tuple(offsets.shape)}, {fault}. It must rise from 0 to at most the {tokens} tokens "
        f"of the input, of shape {shape}."
    )
