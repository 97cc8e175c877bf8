"""The engine that runs the package's own kernels."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..backends import failure_of
from .problem import Offsets, Options, Problem, draw_rng_state

if TYPE_CHECKING:
    from ...kernels.attention import Attention


def _launcher(problem: Problem, rng_state: Tensor | None) -> "Attention":
    from ...kernels.attention import Attention

    q, k, v, queries, keys, options = problem
    cu_seqlens_q, cu_seqlens_k = (None if side is None else side.cu_seqlens for side in (queries, keys))
    seed = rng_state if options.dropout_p else None
    window = options.left, options.right
    return Attention(q, k, v, cu_seqlens_q, cu_seqlens_k, window, options.softmax_scale, options.dropout_p, seed)


def forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor | None]:
    rng_state = draw_rng_state(problem)
    out, lse = _launcher(problem, rng_state).forward()
    return out, lse, rng_state


def backward(
    problem: Problem, grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _launcher(problem, rng_state).backward(grad_out, out, lse)


@functools.cache
def launch_obstacle(
    device: torch.device, dtype: torch.dtype, head_dim: int, group: int, packed: bool, dropout: bool, training: bool
) -> str | None:
    """Why these kernels fail to compile or start, found by running them on one token.

    The real call reuses what this compiles. It draws no random number, or a checkpointed layer would not replay.
    """

    def attempt() -> None:
        q, k = (torch.zeros(1, 1, heads, head_dim, dtype=dtype, device=device) for heads in (group, 1))
        offsets = Offsets.from_host(torch.arange(2, device="cpu"), device) if packed else None
        problem = Problem(q, k, k, offsets, offsets, Options(1.0, dropout_p=0.5 if dropout else 0.0))
        launcher = _launcher(problem, torch.zeros(2, dtype=torch.int64, device=device))
        out, lse = launcher.forward()
        if training:
            launcher.backward(out, out, lse)

    failure = failure_of(attempt)
    return failure and f"its kernel does not compile or start ({failure})"
