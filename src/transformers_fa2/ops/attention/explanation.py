"""What a kind of call would run on, found by putting a call of that kind to the dispatcher's own decision."""

from typing import NamedTuple

import torch

from ..availability import BackendUnavailableError
from .args import AttentionArgs, Offsets, Options
from .backends import flash_attn, per_document
from .backends.choice import Choice, Traits, choose_implementation
from .dispatch import Route, choose_route

# The lengths that stand for a small and for a large batch.
SHORT, LONG = 1, 2**15
_SUMMARIES = {
    "sdpa": "torch (scaled_dot_product_attention)",
    "buckets": "torch (scaled_dot_product_attention on documents of similar length)",
    "flash_attn": "flash_attn (the flash-attn package)",
}


class CallKind(NamedTuple):
    """Causal self-attention with no window."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    group: int = 1
    packed: bool = True
    softcap: bool = False
    dropout: bool = False
    training: bool = False

    def route(self, backend: str, tokens: int = LONG) -> tuple[Route, Choice]:
        with torch.inference_mode(False), torch.enable_grad():
            element = torch.empty((), dtype=self.dtype, device=self.device, requires_grad=self.training)
            q, k = (element.expand(1, tokens, heads, self.head_dim) for heads in (8 * self.group, 8))
            offsets = Offsets.evenly_spaced(1, tokens, self.device) if self.packed else None
            options = Options(1.0, right=0, dropout_p=0.5 * self.dropout, softcap=float(self.softcap))
            args = AttentionArgs(q, k, k, offsets, offsets, options)
            route, choice = choose_route(args, backend)
        if route == "flash_attn" and (reason := flash_attn.obstacle(args)):
            raise BackendUnavailableError("flash_attn", reason)
        named = "torch" if backend == "flash_attn" else backend
        return route, choice or choose_implementation(named, Traits.of(args, self.training))


def explain(backend: str, kind: CallKind) -> tuple[str, str | None]:
    """What runs, and why that is not the package's kernels."""
    route, choice = kind.route(backend)
    if backend == "flash_attn":
        return _SUMMARIES[route], "the flash_attn back end was asked for"
    if route != "custom_op":
        return _SUMMARIES[route], choice.why_not_triton or "SDPA is faster where there is no padding"
    summary = f"{choice.backend} ({choice.summary})"
    if not kind.packed and backend == "auto" and kind.route(backend, SHORT)[0] == "sdpa":
        summary += f", and for small or short batches {_SUMMARIES['sdpa']}"
    return summary, choice.why_not_triton


def can_be_captured(backend: str, kind: CallKind) -> bool:
    """Whether such a call leaves its offsets on the device, as a CUDA graph needs."""
    if backend == "flash_attn" or kind.device.type != "cuda":
        return False
    route, choice = kind.route(backend)
    return route == "custom_op" and choice.implementation is not per_document
