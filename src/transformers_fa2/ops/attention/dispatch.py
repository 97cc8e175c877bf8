"""The one entry to attention, for the public functions and for the models."""

import os
from typing import Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...kernels.attention import HOPPER_MAX_BACKWARD_HEAD_DIM
from ..availability import HALF_TYPES, MAX_HEAD_DIM, inference_obstacle, is_hopper
from ..fusing import is_watched
from . import custom_op
from .args import AttentionArgs
from .backends import aten_flash, flash_attn, per_document, sdpa
from .backends.choice import Choice, choice_for
from .pages import needs_gathering, without_pages

# The kernels add a token's index, a length and a window in 32 bits.
MAX_TOKENS = 2**29
# The elements of q times the number of keys: about 0.15 ms of an H100 or H200.
HOPPER_MIN_WORK = 2**35
# On shorter rows cuDNN's backward pass is about as fast, and costs the host less.
HOPPER_MIN_TRAINING_KEYS = 1024
CUDNN_MAX_HEAD_DIM = 256
# On a GPU, SDPA may pick the same flash kernel as `aten_flash`, with the same limit.
MAX_SDPA_ROWS = aten_flash.MAX_SEQUENCES
# On a CPU, padding sequences up to this length into a few buckets costs less than one call for each length.
CPU_MAX_BUCKETED_LENGTH = 64

Route = Literal["sdpa", "buckets", "flash_attn", "custom_op"]


def attend(args: AttentionArgs, backend: str, need_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """The output, like q but for the head size of v, and if needed the log-sum-exp, `(batch, heads, tokens)`."""
    if args.q.shape[-3] > MAX_TOKENS or args.k.shape[-3] > MAX_TOKENS:
        raise ValueError(f"q and k have {args.q.shape[-3]} and {args.k.shape[-3]} tokens; the limit is {MAX_TOKENS}.")
    # Dropout must take the same route without gradients, since reentrant checkpointing repeats such a pass with them.
    if args.needs_gradient or args.options.dropout_p:
        deterministic = _must_be_told_to_repeat(args.options.deterministic)
        if deterministic != args.options.deterministic:
            args = args._replace(options=args.options._replace(deterministic=deterministic))
    route, choice = choose_route(args, backend, need_lse)
    if route == "sdpa":
        return sdpa.attend_dense(args.q, args.k, args.v, args.options), None
    if forward_ad._current_level >= 0 and not torch.compiler.is_compiling():
        raise NotImplementedError("Flash attention has no forward-mode derivative. Use eager attention for that.")
    if choice is not None and choice.backend == "triton":
        return custom_op.run(args, backend, choice.implementation)
    if args.q.ndim == 3:  # only our kernels do without the batch dimension, whose views cost autograd a node each
        out, lse = attend(args._replace(q=args.q[None], k=args.k[None], v=args.v[None]), backend, need_lse)
        return out.squeeze(0), lse  # indexing would copy the gradient into zeros
    implementation = None if choice is None else choice.implementation
    if (choice is not None or route == "flash_attn") and needs_gathering(args, implementation):
        return attend(without_pages(args), backend, need_lse)
    if route == "custom_op":
        return custom_op.run(args, backend, implementation)
    return flash_attn.attend(args, need_lse) if route == "flash_attn" else (sdpa.attend_in_buckets(args), None)


def choose_route(args: AttentionArgs, backend: str, need_lse: bool = False) -> tuple[Route, Choice | None]:
    """How a call runs, and the choice among the custom op's implementations, unless that is left to the op itself."""
    may_take_sdpa = args.queries is None and (backend == "torch" or (backend == "auto" and not _beats_sdpa(args)))
    if may_take_sdpa and not need_lse and fits_dense_sdpa(args):
        return "sdpa", None
    if args.is_empty:
        return "custom_op", None
    if backend == "flash_attn":
        return "flash_attn", None
    if is_watched(args.q):
        return "custom_op", None
    choice = choice_for(args, backend, args.needs_gradient)
    if choice.backend == "triton":
        return "custom_op", choice
    if _lacks_flash_kernel(args.q, choice):
        if backend == "auto" and flash_attn.obstacle(args) is None:
            return "flash_attn", choice
        # SDPA's fused fp32 kernel is less exact than plain products, so only `auto` trades them for its speed.
        takes_buckets = backend == "auto" or args.q.dtype in HALF_TYPES
    else:
        takes_buckets = backend == "auto" and args.q.is_cpu and max(args.longest) <= CPU_MAX_BUCKETED_LENGTH
    return "buckets" if takes_buckets and not need_lse and sdpa.obstacle(args) is None else "custom_op", choice


def _lacks_flash_kernel(q: Tensor, choice: Choice) -> bool:
    """Whether q is on an accelerator where neither our kernels nor torch's flash kernel take the call, as on a T4."""
    return choice.implementation is per_document and not q.is_cpu


def is_deterministic_by_default() -> bool:
    """Whether flash-attn's variable or torch's setting asks for a backward pass that repeats bit for bit."""
    return torch.are_deterministic_algorithms_enabled() or os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"


def _must_be_told_to_repeat(is_asked: bool) -> bool:
    """torch's setting reaches its own kernels by itself, unless it is in its warning mode."""
    if torch.are_deterministic_algorithms_enabled():
        return _torch_only_warns()
    return is_asked or is_deterministic_by_default()


@torch.compiler.assume_constant_result
def _torch_only_warns() -> bool:
    return torch.is_deterministic_algorithms_warn_only_enabled()


def fits_dense_sdpa(args: AttentionArgs) -> bool:
    """Whether SDPA needs no mask here. It then picks the kernel that stock transformers would run, cuDNN included."""
    if args.queries is not None or args.is_empty or (args.q.is_cuda and args.sequences > MAX_SDPA_ROWS):
        return False
    return sdpa.obstacle(args) is None and sdpa.needs_no_mask(args.options, *args.longest)


def _beats_sdpa(args: AttentionArgs) -> bool:
    """On Hopper our kernels beat SDPA's but cost the host more to launch, so a dense batch must keep the GPU busy."""
    q, keys = args.q, args.k.shape[1]
    if not q.is_cuda or q.shape[1] < 128 or q.numel() * keys < HOPPER_MIN_WORK:
        return False
    if (args.needs_gradient or args.options.dropout_p) and keys < HOPPER_MIN_TRAINING_KEYS:
        return False
    # Between these head sizes cuDNN is as fast, and above them it has no kernel.
    if HOPPER_MAX_BACKWARD_HEAD_DIM < q.shape[3] <= CUDNN_MAX_HEAD_DIM or q.shape[3] > MAX_HEAD_DIM:
        return False
    return q.shape[3] % 16 == 0 and _runs_on_hopper(q.device, q.dtype)


@torch.compiler.assume_constant_result
def _runs_on_hopper(device: torch.device, dtype: torch.dtype) -> bool:
    return is_hopper(device) and not inference_obstacle("auto", device, dtype, 0)
