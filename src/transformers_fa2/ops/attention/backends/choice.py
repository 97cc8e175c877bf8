"""The choice of the implementation that runs inside the custom op."""

from typing import Any, NamedTuple, Self

from ....kernels.devices import is_hopper
from ...availability import HALF_TYPES, BackendUnavailableError, gpu_obstacle, report_fallback, triton_obstacle
from ..args import AttentionArgs, Implementation
from . import aten_flash, per_document, triton


class Traits(NamedTuple):
    """All that the choice depends on. Both passes of a call have the same traits, and so the same implementation."""

    variant: triton.Variant
    sequences: int = 1
    suits_hopper: bool = True

    @classmethod
    def of(cls, args: AttentionArgs, training: bool) -> Self:
        return cls(triton.Variant.of(args, training), args.sequences, triton.suits_hopper(args))


class Choice(NamedTuple):
    implementation: Implementation
    backend: str
    summary: str
    why_not_triton: str | None = None


# The choices of our kernels, with their prepared launches. Packed batches bring a new shape with every step.
_remembered: dict[Any, Choice] = {}
MAX_REMEMBERED = 256


def choice_for(args: AttentionArgs, backend: str, training: bool) -> Choice:
    """`choose_implementation` for a call. Every layer asks again, and the answer costs more than a launch."""
    key = args.signature(), backend, training
    if (choice := _remembered.get(key)) is None:
        choice = choose_implementation(backend, Traits.of(args, training))
        if choice.backend == "triton":
            if len(_remembered) >= MAX_REMEMBERED:
                _remembered.clear()
            _remembered[key] = choice
    return choice


def _choose_ours(traits: Traits) -> Choice | str:
    """The package's best kernels for these traits, or why none can run."""
    variant = traits.variant
    head_dim = max(variant.head_dim, variant.value_dim)
    if reason := triton_obstacle(variant.device, variant.dtype, head_dim):
        return reason
    hopper_failure = None
    is_on_hopper = is_hopper(variant.device) and variant.dtype in HALF_TYPES
    if is_on_hopper and traits.suits_hopper and not triton.HOPPER_SUPPORT.obstacle(variant.features, head_dim):
        hopper_failure = triton.launch_obstacle(True, variant)
        if not hopper_failure:
            return Choice(triton.TritonImplementation(hopper=True), "triton", "the package's Hopper kernels")
    if reason := triton.launch_obstacle(False, variant):
        return reason
    if hopper_failure:
        report_fallback(hopper_failure, "its portable kernels")
    return Choice(triton.TritonImplementation(hopper=False), "triton", "the package's portable kernels")


def _torch_has_kernel(traits: Traits) -> bool:
    variant = traits.variant
    head_dim = max(variant.head_dim, variant.value_dim)
    reason = gpu_obstacle(variant.device, variant.dtype) or aten_flash.SUPPORT.obstacle(variant.features, head_dim)
    return not reason and traits.sequences <= aten_flash.MAX_SEQUENCES


def choose_implementation(backend: str, traits: Traits) -> Choice:
    """`auto` takes our kernels on Hopper, where they were measured to win, and where torch has no fused kernel."""
    if backend == "triton":
        if isinstance(ours := _choose_ours(traits), str):
            raise BackendUnavailableError("triton", ours)
        return ours

    device, dtype = traits.variant.device, traits.variant.dtype
    if backend == "torch":
        reason = "the torch back end was asked for"
    elif not is_hopper(device) and _torch_has_kernel(traits):
        reason = "it has been measured to win only on Hopper GPUs"
    elif isinstance(ours := gpu_obstacle(device, dtype) or _choose_ours(traits), Choice):
        return ours
    else:
        reason = ours
        if device.type == "cuda" and dtype in HALF_TYPES:
            report_fallback(reason)

    if _torch_has_kernel(traits):
        return Choice(aten_flash, "torch", "torch's built-in variable-length FlashAttention-2", reason)
    return Choice(per_document, "torch", "attention on each group of documents of equal length", reason)
