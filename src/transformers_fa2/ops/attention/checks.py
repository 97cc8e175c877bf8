"""The checks that the public functions share."""

import operator
from typing import Any

import torch
from torch import SymInt, Tensor

from .args import Options
from .dispatch import MAX_TOKENS


def as_integer(name: str, value: Any) -> int:
    """A Python integer for a NumPy one or a one-element tensor, which Triton would reject or take for a pointer."""
    if isinstance(value, int | SymInt):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise ValueError(f"{name} takes integers, not {value!r}.") from None


def check_tensors(q: Tensor, k: Tensor, v: Tensor, q_layout: tuple[str, ...], k_layout: tuple[str, ...]) -> None:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    has_ranks = len(q_shape) == len(q_layout) and len(k_shape) == len(v_shape) == len(k_layout)
    if not has_ranks or k_shape[:-1] != v_shape[:-1] or q_shape[-1] != k_shape[-1] or not q_shape[-1] * v_shape[-1]:
        raise ValueError(
            f"q must be ({', '.join(q_layout)}), k ({', '.join(k_layout)}), and v like k but for its head size, "
            f"not {tuple(q_shape)}, {tuple(k_shape)} and {tuple(v_shape)}."
        )
    if k_shape[-2] == 0 or q_shape[-2] % k_shape[-2]:
        raise ValueError(f"q has {q_shape[-2]} heads, which is no multiple of the {k_shape[-2]} of k and v.")
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise ValueError(f"q, k and v must have one floating-point type, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}.")


def checked_slopes(alibi_slopes: Tensor | None, q: Tensor, sequences: int) -> Tensor | None:
    """The slopes as `AttentionArgs` holds them."""
    if alibi_slopes is None:
        return None
    shape = sequences, q.shape[-2]
    if tuple(alibi_slopes.shape) not in (shape, shape[1:]) or not alibi_slopes.is_floating_point():
        found = f"{alibi_slopes.dtype} of shape {tuple(alibi_slopes.shape)}"
        raise ValueError(f"alibi_slopes must be float32 of shape {shape[1:]} or {shape}, not {found}.")
    return alibi_slopes.detach().to(q.device, torch.float32).expand(shape).contiguous()


def checked_integers(name: str, tensor: Tensor, rows: int, dimensions: int, device: torch.device) -> Tensor:
    """A tensor with a row for each sequence, as contiguous int32 on the device."""
    if tensor.ndim != dimensions or tensor.shape[0] != rows or tensor.dtype not in (torch.int32, torch.int64):
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        raise ValueError(f"{name} must be {dimensions}-D int32, with a row for each of {rows} sequences, not {found}.")
    return tensor.to(device, torch.int32).contiguous()


def checked_table(name: str, table: Tensor, rows: int, dimensions: int, pages: Tensor) -> Tensor:
    """Indices into `pages`. Their values are checked if they are on the CPU."""
    on_device = checked_integers(name, table, rows, dimensions, pages.device)
    if table.is_cpu and not torch.compiler.is_compiling() and (table >= len(pages)).any():
        raise ValueError(f"{name} holds {int(table.max())}, but the cache has shape {tuple(pages.shape)}.")
    return on_device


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
    # A wider window hides no more keys, and would overflow the 32-bit arithmetic of some back ends.
    left, right = (side if side < MAX_TOKENS else MAX_TOKENS for side in window)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)
    return Options(scale, left, 0 if causal else right, float(dropout_p), bool(deterministic), float(softcap))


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
