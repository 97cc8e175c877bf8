"""The choice of the engine that runs inside the custom op."""

from typing import NamedTuple, Self

import torch

from ..backends import BackendUnavailableError, capability, gpu_obstacle, report_fallback, triton_obstacle
from . import per_document, with_builtin_flash, with_triton
from .problem import Engine, Problem

# The GPU kernels read whole vectors, so the custom op pads other head sizes with zeros.
HEAD_DIM_MULTIPLE = 16


class Traits(NamedTuple):
    """All that the choice depends on. Both passes of a call have the same traits, and so the same engine."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    group: int
    packed: bool
    dropout: bool = False
    training: bool = False
    deterministic: bool = False
    sequences: int = 1

    @classmethod
    def of(cls, problem: Problem, training: bool) -> Self:
        q, k, _, queries, _, options = problem
        _, _, heads, head_dim = q.shape
        flags = queries is not None, options.dropout_p > 0, training, options.deterministic and training
        return cls(q.device, q.dtype, head_dim, heads // k.shape[2], *flags, problem.sequences)


class Choice(NamedTuple):
    engine: Engine
    backend: str
    summary: str
    why_not_triton: str | None = None


def _triton_obstacle(traits: Traits) -> str | None:
    device, dtype, head_dim, group, packed, dropout, training = traits[:7]
    padded = head_dim + -head_dim % HEAD_DIM_MULTIPLE
    return triton_obstacle(device, dtype, head_dim) or with_triton.launch_obstacle(
        device, dtype, padded, group, packed, dropout, training
    )


def choose_engine(backend: str, traits: Traits) -> Choice:
    """`auto` takes our kernels on Hopper, where they were measured to win, and where torch has no fused kernel."""
    ours = Choice(with_triton, "triton", "the package's Triton kernels")
    if backend == "triton":
        if reason := _triton_obstacle(traits):
            raise BackendUnavailableError("triton", reason)
        return ours

    reason = gpu_obstacle(traits.device, traits.dtype, traits.head_dim)
    has_builtin = not reason and not traits.deterministic and traits.sequences <= with_builtin_flash.MAX_SEQUENCES
    if backend == "torch":
        reason = "the torch back end was asked for"
    elif has_builtin and capability(traits.device)[0] != 9:
        reason = "it has been measured to win only on Hopper GPUs"
    elif not (reason := reason or _triton_obstacle(traits)):
        return ours
    elif traits.device.type == "cuda" and traits.dtype.itemsize == 2:
        report_fallback(reason)

    if has_builtin:
        return Choice(with_builtin_flash, "torch", "torch's built-in variable-length FlashAttention-2", reason)
    return Choice(per_document, "torch", "attention on each group of documents of equal length", reason)
