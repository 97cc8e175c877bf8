"""A mixture of experts at small batches, where the time goes into streaming the chosen experts' weights.

A pair is a token and one of its `TOP_K` choices, numbered `token * TOP_K + choice`. No kernel sorts the pairs, and no
grid depends on the choices, so a CUDA graph can hold all of it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from .activation import activate
from .configs import expert_tile
from .launch import launch_with_pdl, pdl_wait
from .linear import stream_weights

BLOCK_CHANNELS = 256
# The most tokens that one program multiplies.
BLOCK_TOKENS = 64
_LOWEST_LOGIT = tl.constexpr(-3e38)


@triton.jit
def route_kernel(
    Logits,
    Chosen,
    Shares,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns one token. Its choices are distinct experts even if its logits are not finite."""
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    pdl_wait(PDL)
    logits = tl.load(Logits + token * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf")).to(tl.float32)
    left = tl.where(experts < EXPERTS, tl.where(logits > _LOWEST_LOGIT, logits, _LOWEST_LOGIT), float("-inf"))
    choice = tl.full([WIDTH], -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = experts == tl.min(tl.where(left == tl.max(left), experts, WIDTH))
        choice, left = tl.where(is_best, rank, choice), tl.where(is_best, float("-inf"), left)
    weights = tl.exp(logits - tl.max(logits))
    total = tl.sum(weights * (choice >= 0)) if NORMALIZES else tl.sum(weights)
    tl.store(Chosen + token * TOP_K + choice, experts, mask=choice >= 0)
    tl.store(Shares + token * TOP_K + choice, weights / total, mask=choice >= 0)


@triton.jit(do_not_specialize=["tokens"])
def expert_kernel(
    X,
    Weights,
    Chosen,
    Out,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns `ROWS` outputs of one expert, for those among `TOKENS` tokens that chose it.

    If none did, it reads no weight. With `ONE_TOKEN` the grid has only the chosen experts. `X` has a row for each pair,
    or with an activation for each token. An expert's weights are then the gate's, followed by the up projection's.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    pdl_wait(PDL)
    if ONE_TOKEN:
        expert = tl.load(Chosen + tl.program_id(2))
        pair, is_needed = tl.where(token == 0, tl.program_id(2), -1), True
    else:
        expert, choices = tl.program_id(2), tl.arange(0, CHOICES)[None, :]
        pairs = token[:, None] * TOP_K + choices
        chosen = tl.load(Chosen + pairs, mask=(token < tokens)[:, None] & (choices < TOP_K), other=-1)
        pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)
        is_needed = tl.max(pair) >= 0
    if is_needed:
        # Rows past the end read the last one again, which spares the loads a mask.
        first_row = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS)
        weights = Weights + (first_row + tl.minimum(rows, OUTPUTS - 1))[:, None] * INPUTS
        inputs = X + (token if GATED else pair).to(tl.int64)[:, None] * INPUTS
        sums, up_sums = tl.zeros([ROWS, TOKENS], tl.float32), tl.zeros([ROWS, TOKENS], tl.float32)
        for first in range(0, INPUTS, COLUMNS):
            channels = first + tl.arange(0, COLUMNS)[None, :]
            is_input = (pair >= 0)[:, None] & ((channels < INPUTS) | (INPUTS % COLUMNS == 0))
            x = tl.load(inputs + channels, mask=is_input, other=0.0)
            sums = tl.dot(stream_weights(weights, channels, INPUTS, COLUMNS), x.T, sums)
            if GATED:
                up_sums = tl.dot(stream_weights(weights + OUTPUTS * INPUTS, channels, INPUTS, COLUMNS), x.T, up_sums)
        if GATED:
            sums = activate(sums, ACTIVATION) * up_sums
        outputs = Out + pair.to(tl.int64)[None, :] * OUTPUTS + rows[:, None]
        tl.store(outputs, sums.to(Out.dtype.element_ty), mask=(rows < OUTPUTS)[:, None] & (pair >= 0)[None, :])


@triton.jit
def mix_kernel(
    Outputs,
    Shares,
    Residual,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program owns `BLOCK` channels of one token, and adds the weighted outputs of its experts to them."""
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pairs, is_channel = token * TOP_K + choices, channels < SIZE
    pdl_wait(PDL)
    outputs = tl.load(Outputs + pairs * SIZE + channels[None, :], mask=(choices < TOP_K) & is_channel, other=0.0)
    mixed = tl.sum(outputs.to(tl.float32) * tl.load(Shares + pairs, mask=choices < TOP_K, other=0.0), 0)
    residual = Residual + token * SIZE + channels
    mixed += tl.load(residual, mask=is_channel).to(tl.float32)
    tl.store(residual, mixed.to(Residual.dtype.element_ty), mask=is_channel)


def route(logits: Tensor, top_k: int, normalizes: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first, and their softmax weights in fp32. Both are `(tokens, top_k)`."""
    tokens, experts = logits.shape
    chosen, shares = (logits.new_empty((tokens, top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    width = next_power_of_two(experts)
    launch_with_pdl(
        route_kernel, (tokens,), logits.contiguous(), chosen, shares, experts, width, top_k, normalizes, num_warps=1
    )
    return chosen, shares


def expert_linear(x: Tensor, weights: Tensor, chosen: Tensor, activation: str | None = None) -> Tensor:
    """Each pair's product with its expert's matrix, `(pairs, outputs)`.

    Args:
        x: Contiguous. With an activation it has a row for each token, and else one for each pair.
        weights: Contiguous `(experts, outputs, inputs)`. With an activation each expert has twice the rows.
    """
    (tokens, top_k), (experts, rows, inputs) = chosen.shape, weights.shape
    outputs = rows if activation is None else rows // 2
    out, tile = x.new_empty(tokens * top_k, outputs), expert_tile(x.device, tokens)
    block_tokens = min(max(next_power_of_two(tokens), 16), BLOCK_TOKENS)
    launch_with_pdl(
        expert_kernel,
        (cdiv(tokens, block_tokens), cdiv(outputs, tile.rows), top_k if tokens == 1 else experts),
        x,
        weights,
        chosen,
        out,
        tokens,
        OUTPUTS=outputs,
        INPUTS=inputs,
        ACTIVATION=activation,
        TOP_K=top_k,
        CHOICES=next_power_of_two(top_k),
        ONE_TOKEN=tokens == 1,
        TOKENS=block_tokens,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def mix(outputs: Tensor, shares: Tensor, residual: Tensor) -> None:
    """Add each pair's output, times its share, to its token's row of the contiguous `residual`."""
    (tokens, top_k), size = shares.shape, residual.shape[1]
    grid, choices = (tokens, cdiv(size, BLOCK_CHANNELS)), next_power_of_two(top_k)
    launch_with_pdl(mix_kernel, grid, outputs, shares, residual, size, top_k, choices, BLOCK_CHANNELS, num_warps=1)
