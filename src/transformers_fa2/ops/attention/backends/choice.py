"""The choice of the implementation that runs inside the custom op."""

from typing import NamedTuple, Self

import torch

from ....kernels.devices import is_hopper
from ...availability import HALF_TYPES, BackendUnavailableError, gpu_obstacle, report_fallback, triton_obstacle
from ..args import AttentionArgs, Implementation
from . import aten_flash, per_document, triton

# The GPU kernels read whole vectors, so the custom op pads other head sizes with zeros.
HEAD_DIM_MULTIPLE = 16
NO_SOFTCAP = "its kernels have no soft cap"


class Traits(NamedTuple):
    """All that the choice depends on. Both passes of a call have the same traits, and so the same implementation."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    group: int
    packed: bool
    dropout: bool = False
    training: bool = False
    deterministic: bool = False
    sequences: int = 1
    suits_hopper: bool = True
    softcap: bool = False

    @classmethod
    def of(cls, args: AttentionArgs, training: bool) -> Self:
        q, k, _, queries, _, options, _ = args
        _, _, heads, head_dim = q.shape
        flags = queries is not None, options.dropout_p > 0, training, options.deterministic and training
        return cls(
            q.device,
            q.dtype,
            head_dim,
            heads // k.shape[2],
            *flags,
            args.sequences,
            triton.suits_hopper(args),
            options.softcap > 0,
        )


class Choice(NamedTuple):
    implementation: Implementation
    backend: str
    summary: str
    why_not_triton: str | None = None


def has_hopper_kernels(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return is_hopper(device) and dtype in HALF_TYPES and head_dim in triton.HOPPER_HEAD_DIMS


def _choose_ours(traits: Traits) -> Choice | str:
    """The package's best kernels for these traits, or why none can run."""
    device, dtype, head_dim, group, packed, dropout, training = traits[:7]
    if reason := (NO_SOFTCAP if traits.softcap else None) or triton_obstacle(device, dtype, head_dim):
        return reason
    variant = device, dtype, head_dim + -head_dim % HEAD_DIM_MULTIPLE, group, packed, dropout, training
    hopper_failure = None
    if traits.suits_hopper and not dropout and has_hopper_kernels(device, dtype, head_dim):
        hopper_failure = triton.launch_obstacle(True, *variant)
        if not hopper_failure:
            return Choice(triton.HOPPER, "triton", "the package's Hopper kernels")
    if reason := triton.launch_obstacle(False, *variant):
        return reason
    if hopper_failure:
        report_fallback(hopper_failure, "its portable kernels")
    return Choice(triton.PORTABLE, "triton", "the package's portable kernels")


def choose_implementation(backend: str, traits: Traits) -> Choice:
    """`auto` takes our kernels on Hopper, where they were measured to win, and where torch has no fused kernel."""
    if backend == "triton":
        if isinstance(ours := _choose_ours(traits), str):
            raise BackendUnavailableError("triton", ours)
        return ours

    reason = gpu_obstacle(traits.device, traits.dtype, traits.head_dim) or (NO_SOFTCAP if traits.softcap else None)
    has_builtin = not reason and not traits.deterministic and traits.sequences <= aten_flash.MAX_SEQUENCES
    if backend == "torch":
        reason = "the torch back end was asked for"
    elif has_builtin and not is_hopper(traits.device):
        reason = "it has been measured to win only on Hopper GPUs"
    elif isinstance(ours := reason or _choose_ours(traits), Choice):
        return ours
    else:
        reason = ours
        if traits.device.type == "cuda" and traits.dtype in HALF_TYPES:
            report_fallback(reason)

    if has_builtin:
        return Choice(aten_flash, "torch", "torch's built-in variable-length FlashAttention-2", reason)
    return Choice(per_document, "torch", "attention on each group of documents of equal length", reason)
