"""What the backward kernel needs beforehand. This one is plain Triton."""

import triton
import triton.language as tl

from ..block_utils import head_start, load_tile, locate, store_tile, tile_width
from ..scoring import LOG2_E


@triton.jit(
    do_not_specialize=["sequences", "query_tokens", "heads"], do_not_specialize_on_alignment=["Lse", "cu_seqlens_q"]
)
def hopper_prepare_kernel(
    Out,
    GradOut,
    Lse,
    GradQ,
    Statistics,
    Delta,
    counter,
    out_strides,
    grad_out_strides,
    grad_q_strides,
    cu_seqlens_q,
    sequences,
    query_tokens,
    heads,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns `ROWS` queries of one head. It clears their sums for dQ, and writes their base-2 log-sum-exp and
    their `sum(out * grad_out)` as whole tiles, which TMA can read wherever the sequence starts. The gradient of sinks
    needs those sums too, laid out like `Lse`, in `Delta`.
    """
    if tl.program_id(0) == 0:
        tl.store(counter, 0)
    head = tl.program_id(0) % heads
    slot = tl.program_id(0) // heads
    sequence, start, count, _, _, first_row = locate(
        slot, cu_seqlens_q, cu_seqlens_q, sequences, query_tokens, query_tokens, ROWS, False
    )
    if first_row >= count:
        return
    batch = sequence if cu_seqlens_q is None else sequence * 0
    outputs = head_start(Out, out_strides, batch, start, head)
    output_grads = head_start(GradOut, grad_out_strides, batch, start, head)
    out = load_tile(outputs, out_strides[1], first_row, count, ROWS, VALUE_DIM)
    grad_out = load_tile(output_grads, grad_out_strides[1], first_row, count, ROWS, VALUE_DIM)
    rows = first_row + tl.arange(0, ROWS)
    index = (batch.to(tl.int64) * heads + head) * query_tokens + start + rows
    lse = tl.load(Lse + index, mask=rows < count, other=float("inf"))
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    if Delta is not None:
        tl.store(Delta + index, delta, mask=rows < count)
    statistics = Statistics + tl.program_id(0).to(tl.int64) * 2 * ROWS + tl.arange(0, ROWS)
    tl.store(statistics, lse * LOG2_E)
    tl.store(statistics + ROWS, delta)
    sums = head_start(GradQ, grad_q_strides, batch, start, head)
    store_tile(sums, grad_q_strides[1], first_row, count, tl.zeros([ROWS, tile_width(HEAD_DIM)], tl.float32), HEAD_DIM)
