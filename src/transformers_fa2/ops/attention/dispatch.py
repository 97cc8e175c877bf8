"""The one entry to attention, for the public functions and for the models."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from ..availability import (
    HALF_TYPES,
    BackendUnavailableError,
    flash_attn_obstacle,
    gpu_obstacle,
    inference_obstacle,
)
from ..fusing import is_watched
from . import custom_op
from .args import AttentionArgs, Options
from .backends import aten_flash, flash_attn, sdpa
from .backends.choice import Traits, choose_implementation, has_hopper_kernels
from .backends.triton import HOPPER, HOPPER_HEAD_DIMS

# The kernels add a token's index, a length and a window in 32 bits.
MAX_TOKENS = 2**29
# The elements of q times the number of keys: about 0.15 ms of an H100 or H200.
HOPPER_MIN_WORK = 2**35
# On shorter rows cuDNN's backward pass is the faster one.
HOPPER_MIN_TRAINING_KEYS = 1024
# On a GPU, SDPA may pick the same flash kernel as `aten_flash`, with the same limit.
MAX_SDPA_ROWS = aten_flash.MAX_SEQUENCES
_DETERMINISTIC_VARIABLE = "FLASH_ATTENTION_DETERMINISTIC"
# On a CPU, padding sequences up to this length into a few buckets costs less than one call for each length.
CPU_MAX_BUCKETED_LENGTH = 64


def attend(args: AttentionArgs, backend: str, need_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """The output, shaped like q, and if needed the log-sum-exp, `(batch, heads, tokens)`."""
    if args.q.shape[1] > MAX_TOKENS or args.k.shape[1] > MAX_TOKENS:
        raise ValueError(f"q and k have {args.q.shape[1]} and {args.k.shape[1]} tokens; the limit is {MAX_TOKENS}.")
    # Dropout must take the same route without gradients, since reentrant checkpointing repeats such a pass with them.
    may_matter = args.needs_gradient or args.options.dropout_p
    if may_matter and (deterministic := _deterministic(args.options)) != args.options.deterministic:
        args = args._replace(options=args.options._replace(deterministic=deterministic))
    may_take_sdpa = backend == "torch" or (backend == "auto" and not _beats_sdpa(args))
    if may_take_sdpa and not need_lse and fits_dense_sdpa(args):
        return sdpa.attend_dense(args.q, args.k, args.v, args.options), None
    if forward_ad._current_level >= 0 and not torch.compiler.is_compiling():
        raise NotImplementedError("Flash attention has no forward-mode derivative. Use eager attention for that.")
    if (value_size := args.v.shape[3]) != args.q.shape[3]:  # zeros change neither the scores nor the other channels
        size = max(value_size, args.q.shape[3])
        q, k, v = (F.pad(tensor, (0, size - tensor.shape[3])) for tensor in args[:3])
        out, lse = attend(args._replace(q=q, k=k, v=v), backend, need_lse)
        return out[..., :value_size], lse
    if args.is_empty:
        return custom_op.run(args, "torch")
    if backend == "flash_attn":
        return flash_attn.attend(args, need_lse)
    if backend == "triton" or torch.compiler.is_compiling():
        return custom_op.run(args, backend)
    # SDPA's fused fp32 kernel is less exact than plain products, so in that type only `auto` trades them for its speed.
    lacks_kernel = _lacks_flash_kernel(args.q) and (backend == "auto" or args.q.dtype in HALF_TYPES)
    is_short = backend == "auto" and args.q.is_cpu and max(args.longest) <= CPU_MAX_BUCKETED_LENGTH
    if (lacks_kernel or is_short) and not is_watched(args.q):
        if lacks_kernel and backend == "auto" and flash_attn.obstacle(args) is None:
            return flash_attn.attend(args, need_lse)
        if not need_lse and _has_only_sdpa_options(args):
            return sdpa.attend_in_buckets(args), None
    return custom_op.run(args, backend)


def _lacks_flash_kernel(q: Tensor) -> bool:
    """Whether q is on an accelerator where neither our kernels nor torch's flash kernel take it, as on a T4."""
    return not q.is_cpu and gpu_obstacle(q.device, q.dtype, q.shape[3]) is not None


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
    if backend != "triton" and not traits.packed and not traits.softcap:
        reason = choice.why_not_triton or "SDPA is faster where there is no padding"
        return "torch (scaled_dot_product_attention)", reason
    if traits.device.type != "cpu" and gpu_obstacle(traits.device, traits.dtype, traits.head_dim):
        if backend == "auto" and not flash_attn_obstacle(traits.device, traits.dtype, traits.head_dim):
            return "flash_attn (the flash-attn package)", choice.why_not_triton
        if not traits.softcap and (backend == "auto" or traits.dtype in HALF_TYPES):
            return "torch (scaled_dot_product_attention on documents of similar length)", choice.why_not_triton
    return f"{choice.backend} ({choice.summary})", choice.why_not_triton


def _deterministic(options: Options) -> bool:
    """Whether the backward must repeat exactly while torch's own kernels have not been told to."""
    if torch.are_deterministic_algorithms_enabled():
        return _torch_only_warns()
    return options.deterministic or os.environ.get(_DETERMINISTIC_VARIABLE) == "1"


def is_deterministic_by_default() -> bool:
    """Whether flash-attn's variable asks for it, or torch's setting, which in its warning mode does not reach SDPA."""
    return os.environ.get(_DETERMINISTIC_VARIABLE) == "1" or torch.are_deterministic_algorithms_enabled()


@torch.compiler.assume_constant_result
def _torch_only_warns() -> bool:
    return torch.is_deterministic_algorithms_warn_only_enabled()


def _has_only_sdpa_options(args: AttentionArgs) -> bool:
    return not (args.options.softcap or args.sinks is not None or (args.q.is_cuda and args.options.deterministic))


def fits_dense_sdpa(args: AttentionArgs) -> bool:
    """Whether SDPA needs no mask here. It then picks the kernel that stock transformers would run, cuDNN included."""
    if args.queries is not None or args.is_empty or (args.q.is_cuda and args.sequences > MAX_SDPA_ROWS):
        return False
    return _has_only_sdpa_options(args) and sdpa.needs_no_mask(args.options, *args.longest)


def _beats_sdpa(args: AttentionArgs) -> bool:
    """The Hopper kernels beat cuDNN on the GPU but cost the host more to launch, so a batch must keep the GPU busy."""
    q, options = args.q, args.options
    if (
        args.queries is not None
        or not q.is_cuda
        or options.dropout_p
        or q.shape[1] < 128
        or q.numel() * args.k.shape[1] < HOPPER_MIN_WORK
    ):
        return False
    if args.needs_gradient and args.k.shape[1] < HOPPER_MIN_TRAINING_KEYS:
        return False
    return any(q.shape[3] == size and _runs_on_hopper(q.device, q.dtype, size) for size in HOPPER_HEAD_DIMS)


@torch.compiler.assume_constant_result
def _runs_on_hopper(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return has_hopper_kernels(device, dtype, head_dim) and not inference_obstacle("auto", device, dtype, head_dim)
