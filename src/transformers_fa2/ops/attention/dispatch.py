"""The one entry to attention, for the public functions and for the models."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import HALF_TYPES, BackendUnavailableError, flash_attn_obstacle
from . import custom_op, with_builtin_flash, with_flash_attn
from .engines import Traits, choose_engine
from .problem import Options, Problem, vector_aligned

# The kernels add a token's index, a length and a window in 32 bits.
MAX_TOKENS = 2**29


def attend(problem: Problem, backend: str, need_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """The output, shaped like q, and if needed the log-sum-exp, `(batch, heads, tokens)`."""
    if max(problem.q.shape[1], problem.k.shape[1]) > MAX_TOKENS:
        raise ValueError(
            f"q and k have {problem.q.shape[1]} and {problem.k.shape[1]} tokens; the limit is {MAX_TOKENS}."
        )
    problem = problem._replace(options=problem.options._replace(deterministic=_deterministic(problem.options)))
    if problem.is_empty:
        return custom_op.run(problem, "torch")
    if backend == "flash_attn":
        return with_flash_attn.attend(problem, need_lse)
    if backend != "triton" and not need_lse and _fits_sdpa(problem):
        return _sdpa(problem), None
    return custom_op.run(problem, backend)


def explain(backend: str, traits: Traits) -> tuple[str, str | None]:
    """What `attend` runs for causal self-attention with no window, and why that is not the package's kernels."""
    if backend == "flash_attn":
        if reason := flash_attn_obstacle(traits.device, traits.dtype, traits.head_dim):
            raise BackendUnavailableError(backend, reason)
        return "flash_attn (the flash-attn package)", "the flash_attn back end was asked for"
    choice = choose_engine(backend, traits)
    if backend != "triton" and not traits.packed:
        reason = choice.why_not_triton or "SDPA is faster where there is no padding"
        return "torch (scaled_dot_product_attention)", reason
    return f"{choice.backend} ({choice.summary})", choice.why_not_triton


def _deterministic(options: Options) -> bool:
    """Whether the backward must repeat exactly while torch's own kernels have not been told to."""
    if torch.are_deterministic_algorithms_enabled():
        return _torch_only_warns()
    return options.deterministic or os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"


@torch.compiler.assume_constant_result
def _torch_only_warns() -> bool:
    return torch.is_deterministic_algorithms_warn_only_enabled()


def _fits_sdpa(problem: Problem) -> bool:
    """Whether SDPA needs no mask here. It then picks the kernel that stock transformers would run, cuDNN included."""
    options = problem.options
    queries, keys = problem.longest
    if problem.queries is not None or 0 <= options.left < keys - 1:
        return False
    if problem.q.is_cuda and (options.deterministic or problem.sequences > with_builtin_flash.MAX_SEQUENCES):
        return False
    # SDPA aligns its causal mask with the first key, and flash attention with the last.
    return options.right < 0 or queries == 1 or (options.right == 0 and queries == keys)


def _sdpa(problem: Problem) -> Tensor:
    q, k, v = ((vector_aligned(tensor) if tensor.is_cuda else tensor).transpose(1, 2) for tensor in problem[:3])
    options = problem.options
    if q.is_cuda and q.dtype not in HALF_TYPES and q.shape[1] != k.shape[1]:
        # For these types the only kernel that takes grouped heads holds all the scores.
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        return F.scaled_dot_product_attention(
            q,
            k,
            v,
            dropout_p=options.dropout_p,
            is_causal=True if options.right == 0 and q.shape[2] > 1 else False,  # noqa: SIM210 (no symbolic bool)
            scale=options.softmax_scale,
            enable_gqa=True if q.shape[1] != k.shape[1] else False,  # noqa: SIM210
        ).transpose(1, 2)
