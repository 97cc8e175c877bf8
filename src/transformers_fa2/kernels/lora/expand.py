"""The product with B: as parts of another kernel's epilogue, and as a kernel that follows a GEMM."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ...integers import cdiv
from ..activation import activate
from ..configs import EXPAND_TILE
from ..launch import launch_with_pdl, pdl_wait
from . import Updates

# The least that the tensor cores take, of rows and of terms in a sum.
_MMA = tl.constexpr(16)


@triton.jit
def load_b_rows(Bs, scalings, OWNERS: tl.constexpr, STARTS: tl.constexpr, owner, rows):
    """These rows of every B, scaled, side by side like the columns of `Hidden`. Another owner's adapters give zeros."""
    columns = tl.arange(0, triton.next_power_of_2(STARTS[len(Bs)]))[None, :]
    joined = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    for index in tl.static_range(len(Bs)):
        pointers = Bs[index] + rows[:, None] * (STARTS[index + 1] - STARTS[index]) + (columns - STARTS[index])
        mask = (columns >= STARTS[index]) & (columns < tl.where(owner == OWNERS[index], STARTS[index + 1], 0))
        joined += tl.load(pointers, mask=mask, other=0.0).to(tl.float32) * scalings[index]
    return joined


@triton.jit
def vector_update(b_rows, Hidden, STARTS: tl.constexpr, SPLITS: tl.constexpr):
    """Terms whose sum along each of `b_rows` is what the adapters add to that output of a single token."""
    WIDTH: tl.constexpr = STARTS[len(STARTS) - 1]
    columns = tl.arange(0, b_rows.shape[1])[None, :]
    hidden = tl.zeros(columns.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        hidden += tl.load(Hidden + split * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    return b_rows * hidden


@triton.jit
def _factors(Hidden, B, rows, token, first, INDEX: tl.constexpr, STARTS: tl.constexpr, SPLITS: tl.constexpr):
    """Of an adapter's B, and of its product with A, `_MMA` columns from `first` on. Both are zero past its rank."""
    RANK: tl.constexpr = STARTS[INDEX + 1] - STARTS[INDEX]
    WIDTH: tl.constexpr = STARTS[len(STARTS) - 1]
    ranks = first + tl.arange(0, _MMA)[None, :]
    b = tl.load(B + rows[:, None] * RANK + ranks, mask=ranks < RANK, other=0.0)
    # One load takes all splits. Triton would wait for each of several in turn, to change its layout.
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :, None]
    places = (token.to(tl.int64)[:, None, None] * SPLITS + splits) * WIDTH + STARTS[INDEX] + ranks[None, :, :]
    hidden = tl.load(Hidden + places, mask=(splits < SPLITS) & (ranks < RANK)[None, :, :], other=0.0)
    return b, tl.sum(hidden, 1)


@triton.jit
def add_matrix_update(
    y,
    Hidden,
    Bs,
    scalings,
    OWNERS: tl.constexpr,
    STARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    owner,
    rows,
    token,
    DTYPE: tl.constexpr,
):
    """`(rows, token)` outputs of linear layer `owner`, plus what its adapters add. All rows and tokens must exist.

    The product is a batch of small ones, for which Triton takes `mma.sync`. With `wgmma` its operands would lie in the
    shared memory that the weights have just left, which ptxas 12.8 miscompiles; see `paged_tile`.
    """
    BATCH: tl.constexpr = y.shape[0] // _MMA
    for index in tl.static_range(len(Bs)):
        if owner == OWNERS[index]:
            for first in tl.range(0, STARTS[index + 1] - STARTS[index], _MMA, num_stages=1):
                b, hidden = _factors(Hidden, Bs[index], rows, token, first, index, STARTS, SPLITS)
                left = tl.reshape(b.to(DTYPE), [BATCH, _MMA, _MMA])
                right = tl.broadcast_to(hidden.to(DTYPE).T[None, :, :], [BATCH, _MMA, y.shape[1]])
                y += tl.reshape(tl.dot(left, right), y.shape) * scalings[index]
    return y


@triton.jit(do_not_specialize=["tokens"])
def expand_kernel(
    Hidden,
    Bs,
    scalings,
    OWNERS: tl.constexpr,
    STARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    Ys,
    Outs,
    tokens,
    multiplier,
    SIZES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns `ROWS` outputs of `TOKENS` tokens in one of `Outs`."""
    token, first = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * ROWS
    rows, safe_token = first + tl.arange(0, ROWS), tl.minimum(token, tokens - 1)
    DTYPE: tl.constexpr = Ys[0].dtype.element_ty
    pdl_wait(PDL)
    for index in tl.static_range(len(Outs)):
        if (tl.program_id(2) == index) & (first < SIZES[index]):
            safe_rows = tl.minimum(rows, SIZES[index] - 1)
            places = token.to(tl.int64)[None, :] * SIZES[index] + rows[:, None]
            mask = (rows < SIZES[index])[:, None] & (token < tokens)[None, :]
            y = tl.load(Ys[index] + places, mask=mask).to(tl.float32)
            y = add_matrix_update(y, Hidden, Bs, scalings, OWNERS, STARTS, SPLITS, index, safe_rows, safe_token, DTYPE)
            y = activate(y, ACTIVATION)
            if GATED:
                up = tl.load(Ys[1] + places, mask=mask).to(tl.float32)
                y *= add_matrix_update(
                    up, Hidden, Bs, scalings, OWNERS, STARTS, SPLITS, 1, safe_rows, safe_token, DTYPE
                )
            if ADD:
                y = y * multiplier + tl.load(Outs[index] + places, mask=mask).to(tl.float32)
            tl.store(Outs[index] + places, y.to(DTYPE), mask=mask)


def expand(
    ys: Sequence[Tensor],
    updates: Updates,
    *,
    activation: str | None = None,
    add_to: Tensor | None = None,
    multiplier: float = 1.0,
) -> Sequence[Tensor]:
    """Add the adapters' products to `ys`, the contiguous outputs of their linear layers, which are overwritten.

    The options are those of `streamed_linear`. With either of them there is one result.
    """
    assert updates.Hidden is not None
    gated = activation is not None and len(ys) == 2
    outs = tuple(ys[: 1 if gated else None]) if add_to is None else (add_to,)
    tokens, sizes, tile = ys[0].shape[0], tuple(out.shape[1] for out in outs), EXPAND_TILE
    grid = cdiv(tokens, tile.columns), cdiv(max(sizes), tile.rows), len(outs)
    launch_with_pdl(
        *(expand_kernel, grid, updates.Hidden),
        *(*updates[1:], tuple(ys), outs, tokens, multiplier),
        *(sizes, activation, gated, add_to is not None, tile.columns, tile.rows),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return outs
