"""The engines that run the package's own kernels."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ....integers import cdiv
from ...availability import failure_of
from ..args import AttentionArgs, Offsets, Options, draw_rng_state

if TYPE_CHECKING:
    from ....kernels.attention.portable import Attention

HOPPER_HEAD_DIMS = (64, 80, 96, 128)
# Drivers up to CUDA 13.1 let TMA touch 128 KiB from the start of a tensor that is described as larger than it is.
HOPPER_MIN_ELEMENTS = 2**16


def suits_hopper(args: AttentionArgs) -> bool:
    """Whether its sizes do. Very short sequences would leave the tiles nearly empty."""
    q, k = args.q, args.k
    tokens = q.shape[0] * q.shape[1]
    return min(q.numel(), k.numel()) >= HOPPER_MIN_ELEMENTS and tokens >= 16 * args.sequences


@functools.cache
def _launcher_class(hopper: bool) -> "type[Attention]":
    if hopper:
        from ....kernels.attention.hopper.launcher import HopperAttention

        return HopperAttention
    from ....kernels.attention.portable import Attention

    return Attention


def _launcher(args: AttentionArgs, rng_state: Tensor | None, hopper: bool) -> "Attention":
    q, k, v, queries, keys, options, _ = args
    cu_q, cu_k = (None, None) if queries is None or keys is None else (queries.cu_seqlens, keys.cu_seqlens)
    seed = rng_state if options.dropout_p else None
    window = options.left, options.right
    return _launcher_class(hopper)(q, k, v, cu_q, cu_k, window, options.softmax_scale, options.dropout_p, seed)


@dataclass(frozen=True)
class TritonImplementation:
    hopper: bool

    def forward(self, args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor | None]:
        rng_state = draw_rng_state(args)
        out, lse = _launcher(args, rng_state, self.hopper).forward()
        return out, lse, rng_state

    def backward(
        self, args: AttentionArgs, grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The portable backward is the deterministic one, and follows either forward."""
        deterministic = args.options.deterministic or torch.are_deterministic_algorithms_enabled()
        return _launcher(args, rng_state, self.hopper and not deterministic).backward(grad_out, out, lse)


PORTABLE, HOPPER = TritonImplementation(hopper=False), TritonImplementation(hopper=True)


@functools.cache
def launch_obstacle(
    hopper: bool,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    group: int,
    packed: bool,
    dropout: bool,
    training: bool,
) -> str | None:
    """Why these kernels fail to compile or start, found by running them on zeros.

    The real call reuses what this compiles. It draws no random number, or a checkpointed layer would not replay.
    """

    def attempt() -> None:
        tokens = cdiv(HOPPER_MIN_ELEMENTS, head_dim) if hopper else 1
        q, k = (torch.zeros(1, tokens, heads, head_dim, dtype=dtype, device=device) for heads in (group, 1))
        # Made on the device, since a CUDA graph may be capturing.
        offsets = (
            Offsets(torch.arange(0, tokens + 1, tokens, dtype=torch.int32, device=device), tokens) if packed else None
        )
        args = AttentionArgs(q, k, k, offsets, offsets, Options(1.0, dropout_p=0.5 if dropout else 0.0))
        launcher = _launcher(args, torch.zeros(2, dtype=torch.int64, device=device), hopper)
        out, lse = launcher.forward()
        if training:
            launcher.backward(out, out, lse)

    failure = failure_of(attempt)
    return failure and f"its {'Hopper ' * hopper}kernel does not compile or start ({failure})"
