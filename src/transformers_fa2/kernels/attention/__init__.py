"""The attention kernels. This file says what their launchers take, and imports without Triton."""

from typing import Any, NamedTuple

from torch import Tensor

# Above this head size the portable backward kernels follow the Hopper forward kernel.
HOPPER_MAX_BACKWARD_HEAD_DIM = 128


class Scoring(NamedTuple):
    """How products of queries and keys become attention weights. Every kernel takes this as one argument.

    A field that is None is compiled out of the kernel. `scoring.py` has the code that applies the others.
    """

    softmax_scale: float
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # (sequences, heads), contiguous fp32
    sinks: Tensor | None = None  # (heads,), contiguous
    dropout_p: float | None = None
    seed: Tensor | None = None  # two int64, if there is dropout


# How many keys a query sees before and after its own position. -1 is unbounded.
Window = tuple[int, int]
# The gradients of q, k and v, and then each query's `sum(out * grad_out)` or None. The sinks' gradient needs that sum.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Inputs(NamedTuple):
    """The tensors of one call. q, k and v are `(batch, tokens, heads, head_dim)`.

    A packed batch has offsets, and a batch dimension of 1 or none. With a block table, k and v are pages.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scoring: Scoring
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    block_table: Tensor | None = None

    def beside_the_states(self) -> dict[str, Any]:
        """What every kernel of the call takes, under its parameters' names."""
        return {"scoring": self.scoring, "cu_seqlens_q": self.cu_seqlens_q, "cu_seqlens_k": self.cu_seqlens_k}
