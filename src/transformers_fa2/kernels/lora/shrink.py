"""The product of an input with the A matrices of several adapters, each under a dropout of its own."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...integers import cdiv
from .. import NO_NORM, Norm
from ..configs import shrink_tile
from ..launch import launch_with_pdl, pdl_wait
from ..norm import load_scale, standardized
from . import Adapter, Updates


@triton.jit
def _dropped(x, Seed, p, stream, token, first):
    """Zero a share `p` of a tile that starts at channel `first`. A call of Philox decides on four channels."""
    quads = first // 4 + tl.arange(0, x.shape[1] // 4)[None, :]
    quads, token = tl.broadcast(quads, token[:, None])
    r0, r1, r2, r3 = tl.philox(tl.load(Seed), quads, token, quads * 0 + stream, quads * 0)
    bits = tl.reshape(tl.join(tl.join(r0, r1), tl.join(r2, r3)), x.shape)
    return tl.where(tl.uint_to_uniform_float(bits) >= p, x, tl.zeros_like(x))


@triton.jit
def _shrink_tile(
    X,
    A,
    NormWeight,
    Seed,
    Hidden,
    tokens,
    eps,
    p,
    stream,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    split, rows = tl.program_id(1) % SPLITS, tl.program_id(1) // SPLITS * ROWS + tl.arange(0, ROWS)
    is_token, is_row = token < tokens, (rows < RANK)[:, None]
    a_rows, x_rows = A + rows[:, None] * INPUTS, X + token.to(tl.int64)[:, None] * INPUTS
    start = split * STEPS * COLUMNS
    if TOKENS == 1:  # one step in fp32, whose weights are loaded while the kernel before drains
        channels = start + tl.arange(0, COLUMNS)[None, :]
        is_input = channels < INPUTS
        a = tl.load(a_rows + channels, mask=is_row & is_input, other=0.0)
        if NormWeight is not None:
            scale = load_scale(NormWeight + channels, is_input, UNIT_OFFSET)
        pdl_wait(PDL)
        x = tl.load(x_rows + channels, mask=is_input, other=0.0).to(tl.float32)
        if NormWeight is not None:
            x = standardized(x, is_input, eps, INPUTS, False)[0] * scale
        if p is not None:
            x = _dropped(x, Seed, p, stream, token, start)
        sums = tl.sum(a.to(tl.float32) * x, 1, keep_dims=True)
    else:
        pdl_wait(PDL)
        sums = tl.zeros([ROWS, TOKENS], tl.float32)
        for step in range(STEPS):
            first = start + step * COLUMNS
            channels = first + tl.arange(0, COLUMNS)[None, :]
            a = tl.load(a_rows + channels, mask=is_row & (channels < INPUTS), other=0.0)
            x = tl.load(x_rows + channels, mask=is_token[:, None] & (channels < INPUTS), other=0.0)
            if p is not None:
                x = _dropped(x, Seed, p, stream, token, first)
            sums = tl.dot(a.to(x.dtype), x.T, sums)
    if p is not None:
        sums /= tl.where(p < 1, 1 - p, 1.0)
    places = (token.to(tl.int64)[None, :] * SPLITS + split) * WIDTH + rows[:, None]
    tl.store(Hidden + places, sums, mask=is_row & is_token[None, :])


@triton.jit(do_not_specialize=["tokens", "first_stream"])
def shrink_kernel(
    X,
    As,
    NormWeight,
    Seed,
    Hidden,
    tokens,
    eps,
    rates,
    first_stream,
    STREAMS: tl.constexpr,
    STARTS: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns `TOKENS` tokens, `ROWS` rows of one adapter's A, and a split of `STEPS * COLUMNS` inputs."""
    for index in tl.static_range(len(As)):
        if tl.program_id(2) == index:
            _shrink_tile(
                X,
                As[index],
                NormWeight,
                Seed,
                Hidden + STARTS[index],
                tokens,
                eps,
                rates[index],
                first_stream + STREAMS[index],
                STARTS[index + 1] - STARTS[index],
                STARTS[len(As)],
                UNIT_OFFSET,
                INPUTS,
                SPLITS,
                STEPS,
                TOKENS,
                ROWS,
                COLUMNS,
                PDL,
            )


def shrink(x: Tensor, adapters: Sequence[Sequence[Adapter]], rms_norm: Norm | None = None) -> Updates:
    """Multiply `(tokens, inputs)` by every A.

    Args:
        adapters: Those of each linear layer, and at least one in all. Their dropouts share one seed.
        rms_norm: A norm of the input, for a single token only.
    """
    x, (tokens, inputs) = x.contiguous(), x.shape
    assert rms_norm is None or tokens == 1
    owners = tuple(owner for owner, owned in enumerate(adapters) for _ in owned)
    a_matrices, b_matrices, scalings, dropouts = zip(*itertools.chain.from_iterable(adapters), strict=True)
    ranks = [a.shape[0] for a in a_matrices]
    starts = 0, *itertools.accumulate(ranks)
    tile, tile_tokens, steps = shrink_tile(tokens, inputs, max(ranks), rms_norm is not None)
    splits = cdiv(inputs, steps * tile.columns)
    hidden = x.new_empty((tokens, splits, starts[-1]), dtype=torch.float32)

    # Streams count from the first one, so that one compiled kernel serves every layer.
    _, seed, first_stream = next(filter(None, dropouts), (0.0, None, 0))
    rates = tuple(it.p if it else None for it in dropouts)
    streams = tuple(it.stream - first_stream if it else 0 for it in dropouts)
    norm_weight, _, eps, _, unit_offset = rms_norm or NO_NORM
    grid = cdiv(tokens, tile_tokens), splits * cdiv(max(ranks), tile.rows), len(ranks)
    launch_with_pdl(
        *(shrink_kernel, grid, x, a_matrices, norm_weight, seed, hidden, tokens, eps, rates, first_stream, streams),
        *(starts, unit_offset, inputs, splits, steps, tile_tokens, tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return Updates(hidden, b_matrices, scalings, owners, starts, splits)
