"""The one entry to attention, for the public functions and for the models."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from ..availability import (
    HALF_TYPES,
    BackendUnavailableError,
    flash_attn_obstacle,
    inference_obstacle,
    without_autocast,
)
from . import custom_op
from .args import AttentionArgs, Options, vector_aligned
from .backends import aten_flash, flash_attn
from .backends.choice import Traits, choose_implementation, has_hopper_kernels
from .backends.triton import HOPPER, HOPPER_HEAD_DIMS

# The kernels add a token's index, a length and a window in 32 bits.
MAX_TOKENS = 2**29
# The elements of q times the number of keys: about 0.15 ms of an H100 or H200.
HOPPER_MIN_WORK = 2**35
# On shorter rows cuDNN's backward pass is the faster one.
HOPPER_MIN_TRAINING_KEYS = 1024


def attend(args: AttentionArgs, backend: str, need_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """The output, shaped like q, and if needed the log-sum-exp, `(batch, heads, tokens)`."""
    if max(args.q.shape[1], args.k.shape[1]) > MAX_TOKENS:
        raise ValueError(f"q and k have {args.q.shape[1]} and {args.k.shape[1]} tokens; the limit is {MAX_TOKENS}.")
    if (deterministic := _deterministic(args.options)) != args.options.deterministic:
        args = args._replace(options=args.options._replace(deterministic=deterministic))
    if args.is_empty:
        return custom_op.run(args, "torch")
    if backend == "flash_attn":
        return flash_attn.attend(args, need_lse)
    if backend != "triton" and not need_lse and _fits_sdpa(args) and not (backend == "auto" and _beats_sdpa(args)):
        return _sdpa(args), None
    return custom_op.run(args, backend)


def explain(backend: str, traits: Traits) -> tuple[str, str | None]:
    """What `attend` runs for causal self-attention with no window, and why that is not the package's kernels."""
    if backend == "flash_attn":
        if reason := flash_attn_obstacle(traits.device, traits.dtype, traits.head_dim):
            raise BackendUnavailableError(backend, reason)
        return "flash_attn (the flash-attn package)", "the flash_attn back end was asked for"
    choice = choose_implementation(backend, traits)
    if backend == "auto" and not traits.packed and choice.implementation is HOPPER:
        return (
            f"{choice.backend} ({choice.summary}), and for small or short batches torch (scaled_dot_product_attention)",
            None,
        )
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


def _fits_sdpa(args: AttentionArgs) -> bool:
    """Whether SDPA needs no mask here. It then picks the kernel that stock transformers would run, cuDNN included."""
    options = args.options
    queries, keys = args.longest
    if args.queries is not None or 0 <= options.left < keys - 1:
        return False
    if args.q.is_cuda and (options.deterministic or args.sequences > aten_flash.MAX_SEQUENCES):
        return False
    # SDPA aligns its causal mask with the first key, and flash attention with the last.
    return options.right < 0 or queries == 1 or (options.right == 0 and queries == keys)


def _beats_sdpa(args: AttentionArgs) -> bool:
    """The Hopper kernels beat cuDNN on the GPU but cost the host more to launch, so a batch must keep the GPU busy."""
    q, options = args.q, args.options
    if not q.is_cuda or options.dropout_p or q.shape[1] < 128 or q.numel() * args.k.shape[1] < HOPPER_MIN_WORK:
        return False
    is_training = torch.is_grad_enabled() and (q.requires_grad or args.k.requires_grad or args.v.requires_grad)
    if is_training and args.k.shape[1] < HOPPER_MIN_TRAINING_KEYS:
        return False
    return any(q.shape[3] == size and _runs_on_hopper(q.device, q.dtype, size) for size in HOPPER_HEAD_DIMS)


@torch.compiler.assume_constant_result
def _runs_on_hopper(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return has_hopper_kernels(device, dtype, head_dim) and not inference_obstacle("auto", device, dtype, head_dim)


def _sdpa(args: AttentionArgs) -> Tensor:
    q, k, v = ((vector_aligned(tensor) if tensor.is_cuda else tensor).transpose(1, 2) for tensor in args[:3])
    options = args.options
    if q.is_cuda and q.dtype not in HALF_TYPES and q.shape[1] != k.shape[1]:
        # For these types the only kernel that takes grouped heads holds all the scores.
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    with without_autocast(q.device):
        return F.scaled_dot_product_attention(
            q,
            k,
            v,
            dropout_p=options.dropout_p,
            is_causal=True if options.right == 0 and q.shape[2] > 1 else False,  # noqa: SIM210 (no symbolic bool)
            scale=options.softmax_scale,
            enable_gqa=True if q.shape[1] != k.shape[1] else False,  # noqa: SIM210
        ).transpose(1, 2)
