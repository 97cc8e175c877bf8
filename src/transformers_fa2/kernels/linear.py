"""Linear layers at small batches, where the time goes into streaming the weights.

One launch serves up to three matrices that read the same input, so no joined copy of them is needed. Either their
outputs lie side by side, or there are two and the output is `activation(first) * second`.

FP8 weights come with `Scales`, one for each output, and take the input as e4m3 codes with a scale for each token.
LoRA adapters come as `Updates`, and are added before the activation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..integers import cdiv, next_power_of_two
from . import NO_NORM, Norm
from .activation import activate
from .configs import linear_tile
from .fp8 import FAST_SUM_INPUTS
from .launch import launch_with_pdl, pdl_wait
from .lora import NO_UPDATES, Updates
from .lora.expand import add_matrix_update, load_b_rows, vector_update
from .norm import load_scale

_FAST_SUM_INPUTS = tl.constexpr(FAST_SUM_INPUTS)


@triton.jit
def _of_rows(Vector, rows, DEFAULT: tl.constexpr):
    return tl.full(rows.shape, DEFAULT, tl.float32) if Vector is None else tl.load(Vector + rows).to(tl.float32)


@triton.jit
def _locate(Weights, Scales, Biases, SIZES: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr):
    """This program's matrix, its scales and bias, and its number. Then the program's rows in it, which of those exist,
    and their place in the output.
    """
    first = tl.program_id(0) * ROWS
    weight, scales, bias, size, offset = Weights[0], Scales[0], Biases[0], first * 0 + SIZES[0], first * 0
    number = 0
    if not GATED:
        for index in tl.static_range(1, len(SIZES)):
            if first >= size:
                first -= tl.cdiv(size, ROWS) * ROWS
                weight, size, offset = Weights[index], size * 0 + SIZES[index], offset + size
                number += 1
                if Scales[0] is not None:
                    scales = Scales[index]
                if Biases[0] is not None:
                    bias = Biases[index]
    rows = first + tl.arange(0, ROWS)
    # Rows past the end read the last one again, which spares the loads a mask.
    safe_rows = tl.minimum(rows, size - 1)
    return (
        weight,
        _of_rows(scales, safe_rows, 1.0),
        _of_rows(bias, safe_rows, 0.0),
        number,
        safe_rows,
        rows < size,
        offset + rows,
    )


@triton.jit
def stream_weights(pointers, channels, INPUTS: tl.constexpr, COLUMNS: tl.constexpr):
    """Load a tile of weights that will not be read again soon."""
    if INPUTS % COLUMNS == 0:
        tile = tl.load(pointers + channels, eviction_policy="evict_first")
    else:
        tile = tl.load(pointers + channels, mask=channels < INPUTS, other=0.0, eviction_policy="evict_first")
    return tile


@triton.jit
def _fold(products):
    """Sum the eight neighbours that a thread holds, which frees registers for loads in flight."""
    return tl.sum(tl.reshape(products, [products.shape[0], products.shape[1] // 8, 8]), 2)


@triton.jit
def vector_kernel(
    X,
    XScales,
    Weights,
    Scales,
    Biases,
    NormWeight,
    Out,
    eps,
    multiplier,
    Hidden,
    Bs,
    scalings,
    OWNERS: tl.constexpr,
    STARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    SIZES: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """One token. A program owns `ROWS` outputs, and loads their first weights while the kernel before it drains.

    With `NormWeight` the input passes through an RMSNorm, whose scale is applied after the sum.
    """
    weight, scales, bias, number, rows, is_row, outputs = _locate(Weights, Scales, Biases, SIZES, ROWS, GATED)
    starts = rows.to(tl.int64)[:, None] * INPUTS
    channels = tl.arange(0, COLUMNS)[None, :]
    w = stream_weights(weight + starts, channels, INPUTS, COLUMNS)
    if GATED:
        up_w = stream_weights(Weights[1] + starts, channels, INPUTS, COLUMNS)
        up_scales, up_bias = _of_rows(Scales[1], rows, 1.0), _of_rows(Biases[1], rows, 0.0)
    if Hidden is not None:
        b_rows = load_b_rows(Bs, scalings, OWNERS, STARTS, number, rows)
        if GATED:
            up_b_rows = load_b_rows(Bs, scalings, OWNERS, STARTS, 1, rows)
    pdl_wait(PDL)
    scale = 1.0 if XScales is None else tl.load(XScales)
    if Hidden is not None:
        terms = vector_update(b_rows, Hidden, STARTS, SPLITS)
        if GATED:
            up_terms = vector_update(up_b_rows, Hidden, STARTS, SPLITS)

    sums = tl.zeros([ROWS, COLUMNS // 8], tl.float32)
    up_sums = tl.zeros([ROWS, COLUMNS // 8], tl.float32)
    squares = tl.zeros([1, COLUMNS // 8], tl.float32)
    for first in tl.static_range(0, INPUTS, COLUMNS):
        if first > 0:
            w = stream_weights(weight + starts, first + channels, INPUTS, COLUMNS)
            if GATED:
                up_w = stream_weights(Weights[1] + starts, first + channels, INPUTS, COLUMNS)
        is_input = (first + channels < INPUTS) | (INPUTS % COLUMNS == 0)
        x = tl.load(X + first + channels, mask=is_input, other=0.0).to(tl.float32)
        if NormWeight is not None:
            squares += _fold(x * x)
            x *= load_scale(NormWeight + first + channels, is_input, UNIT_OFFSET)
        sums += _fold(w.to(tl.float32) * x)
        if GATED:
            up_sums += _fold(up_w.to(tl.float32) * x)

    if NormWeight is not None:
        scale = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if Hidden is not None:
        bias += tl.sum(terms, 1)
        if GATED:
            up_bias += tl.sum(up_terms, 1)
    y = activate(tl.sum(sums, 1) * scale * scales + bias, ACTIVATION)
    if GATED:
        y *= tl.sum(up_sums, 1) * scale * up_scales + up_bias
    if ADD:
        y = y * multiplier + tl.load(Out + outputs, mask=is_row).to(tl.float32)
    tl.store(Out + outputs, y.to(Out.dtype.element_ty), mask=is_row)


@triton.jit(do_not_specialize=["tokens"])
def matrix_kernel(
    X,
    XScales,
    Weights,
    Scales,
    Biases,
    Out,
    tokens,
    multiplier,
    Hidden,
    Bs,
    scalings,
    OWNERS: tl.constexpr,
    STARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIZES: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Up to `TOKENS` tokens. A program owns `ROWS` outputs of all of them; the weights are the product's tall side."""
    weight, scales, bias, number, rows, is_row, outputs = _locate(Weights, Scales, Biases, SIZES, ROWS, GATED)
    starts = rows.to(tl.int64)[:, None] * INPUTS
    token = tl.arange(0, TOKENS)
    RUN: tl.constexpr = COLUMNS if XScales is not None and INPUTS > _FAST_SUM_INPUTS else None
    pdl_wait(PDL)

    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    up_sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        channels = first + tl.arange(0, COLUMNS)[None, :]
        is_input = (token < tokens)[:, None] & ((channels < INPUTS) | (INPUTS % COLUMNS == 0))
        x = tl.load(X + token[:, None] * INPUTS + channels, mask=is_input, other=0.0)
        sums = tl.dot(stream_weights(weight + starts, channels, INPUTS, COLUMNS), x.T, sums, max_num_imprecise_acc=RUN)
        if GATED:
            up_sums = tl.dot(
                stream_weights(Weights[1] + starts, channels, INPUTS, COLUMNS), x.T, up_sums, max_num_imprecise_acc=RUN
            )

    safe_token = tl.minimum(token, tokens - 1)
    x_scales = _of_rows(XScales, safe_token, 1.0)[None, :]
    DTYPE: tl.constexpr = Out.dtype.element_ty
    y = sums * x_scales * scales[:, None] + bias[:, None]
    if Hidden is not None:
        y = add_matrix_update(y, Hidden, Bs, scalings, OWNERS, STARTS, SPLITS, number, rows, safe_token, DTYPE)
    y = activate(y, ACTIVATION)
    if GATED:
        up = up_sums * x_scales * _of_rows(Scales[1], rows, 1.0)[:, None] + _of_rows(Biases[1], rows, 0.0)[:, None]
        if Hidden is not None:
            up = add_matrix_update(up, Hidden, Bs, scalings, OWNERS, STARTS, SPLITS, 1, rows, safe_token, DTYPE)
        y *= up
    pointers = Out + token[None, :] * OUTPUTS + outputs[:, None]
    mask = is_row[:, None] & (token < tokens)[None, :]
    if ADD:
        y = y * multiplier + tl.load(pointers, mask=mask).to(tl.float32)
    tl.store(pointers, y.to(DTYPE), mask=mask)


class Scales(NamedTuple):
    """What goes with FP8 weights, and with an input of e4m3 codes."""

    weights: Sequence[Tensor]  # each `(outputs, 1)` in fp32
    x: Tensor  # `(tokens, 1)`
    dtype: torch.dtype  # of the output


def streamed_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    activation: str | None = None,
    add_to: Tensor | None = None,
    multiplier: float = 1.0,
    rms_norm: Norm | None = None,
    scales: Scales | None = None,
    updates: Updates = NO_UPDATES,
) -> Tensor:
    """`(tokens, inputs)` to `(tokens, outputs)`.

    Args:
        weights: Contiguous `(outputs, inputs)` matrices. Either all have a bias or none has.
        activation: With two matrices, the first one gates the second.
        add_to: A contiguous tensor that receives the output in place: times `multiplier`, and added to its content.
        rms_norm: A norm of the input, for a single 16-bit token only.
        updates: What `shrink` has made of the same input, for the matrices' adapters.
    """
    x = x.contiguous()
    tokens, inputs = x.shape
    gated = activation is not None and len(weights) == 2
    sizes = tuple(weight.shape[0] for weight in weights[: 1 if gated else None])
    out = x.new_empty(tokens, sum(sizes), dtype=scales.dtype if scales else x.dtype) if add_to is None else add_to
    tile = linear_tile(tokens, inputs, sum(sizes), gated, scales is not None)
    grid = (sum(cdiv(size, tile.rows) for size in sizes),)
    weight_scales, x_scales = scales[:2] if scales else ([None] * len(weights), None)
    operands = x, x_scales, tuple(weights), tuple(weight_scales), tuple(biases)
    shape = sizes, inputs, activation, gated, add_to is not None
    options: dict[str, Any] = {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    if tokens == 1:
        if updates.Hidden is not None and tile.warps == 8:
            options["maxnreg"] = 128  # the adapters' few registers would leave no room for a second program on an SM
        norm_weight, _, eps, _, unit_offset = rms_norm or NO_NORM
        launch_with_pdl(
            vector_kernel, grid, *operands, norm_weight, out, eps, multiplier, *updates, unit_offset, *shape, **options
        )
    else:
        assert rms_norm is None
        launch_with_pdl(
            matrix_kernel,
            grid,
            *operands,
            out,
            tokens,
            multiplier,
            *updates,
            sum(sizes),
            *shape,
            max(next_power_of_two(tokens), 16),
            **options,
        )
    return out
