"""Work on a warpgroup's registers, written so that the accumulators have them to themselves."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from .tma import part


@gluon.constexpr_function
def accumulator(width):
    """Of one warpgroup's product, 64 rows by `width`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def operand(width):
    """Of a left operand in registers, for a product of that `width`."""
    return gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16]), 2)


@gluon.jit
def uniform(value):
    """The same number. After a broadcast ptxas knows that all lanes agree, and keeps it in a uniform register."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def indices(scores):
    """An accumulator's rows and columns, and a shift of each thread's own that its columns are short by.

    A thread holds the columns `8 i + 2 (lane % 4)` and the next. Without the lane's part they are constants, so a mask
    whose bounds are moved by the shift compares with immediates. Otherwise each column would take up a register.
    """
    layout: gl.constexpr = scores.type.layout
    rows = gl.arange(0, scores.shape[0], gl.SliceLayout(1, layout))
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, layout))
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, False, 1)
    return rows, columns & ~6, 2 * (lane & 3)


@gluon.jit
def _even_and_odd(values):
    return gl.split(gl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]))


@gluon.jit
def pack(values, dtype: gl.constexpr):
    """Round to 16 bits, two columns to an int32. Carried around a loop unpacked, they would be shuffled each time."""
    even, odd = _even_and_odd(values)
    code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [even, odd], gl.int32, False, 1)


@gluon.jit
def zero_unless(kept, pairs):
    """Clear those of the packed columns that are not `kept`."""
    even, odd = _even_and_odd(kept)
    return pairs & (gl.where(even, 0xFFFF, 0) | gl.where(odd, ~0xFFFF, 0))


@gluon.jit
def unpack(pairs, dtype: gl.constexpr, WIDTH: gl.constexpr):
    """What `pack` gave, as the left operand of a product of that `WIDTH`. It costs no instruction."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(dtype, bitcast=True)
    return gl.convert_layout(
        gl.reshape(halves, [pairs.shape[0], 2 * pairs.shape[1]]), operand(WIDTH), assert_trivial=True
    )


@gluon.jit
def lane_sums(values):
    """`(rows, 4)`: each row's sum as the shares of the four lanes that hold it, which need no shuffle."""
    return gl.sum(gl.sum(gl.reshape(values, [values.shape[0], values.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def opaque_zero(count):
    """0 for a `count` from `uniform`, but not to the compiler. Added to a buffer's index, it keeps the matrix
    descriptors of that buffer from being hoisted out of a loop, where each would take two registers.
    """
    return count >> 31


@gluon.jit
def pinned(values):
    """The same values, at no cost. The compiler cannot move work on them out of the loop that this is in."""
    return gl.inline_asm_elementwise("", "=f,0", [values], gl.float32, False, 1)


@gluon.jit
def copied(pairs, zero):
    """A copy that ptxas cannot merge with the original, given an `opaque_zero`.

    It would otherwise write the next weights into the registers that a product still reads, and so run every `wgmma`
    synchronously.
    """
    return gl.inline_asm_elementwise("add.s32 $0, $1, $2;", "=r,r,r", [pairs, zero], gl.int32, False, 1)


@gluon.jit
def any_in_warp_above(sums, limit):
    """Whether any of a warp's `lane_sums` is above the limit, as a scalar that a branch can test.

    Triton's reductions would go through shared memory to cover all warps. Assembly on a tensor cannot return a scalar,
    so the vote is left in a predicate, whose scope the second statement closes.
    """
    test: gl.constexpr = "{ .reg .pred p; setp.gt.f32 p, $2, $4; setp.gt.or.f32 p, $3, $5, p;"
    gl.inline_asm_elementwise(test, "=r,=r,f,f,f,f", [sums, gl.to_tensor(limit)], gl.int32, False, 2)
    vote: gl.constexpr = "vote.sync.any.pred p, p, -1; selp.u32 $0, 1, 0, p; }"
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def zeros(WIDTHS: gl.constexpr):
    """An accumulator for each part of the channels."""
    parts = ()
    for index in gl.static_range(len(WIDTHS)):
        parts = parts + (gl.zeros([64, WIDTHS[index]], gl.float32, accumulator(WIDTHS[index])),)
    return parts


@gluon.jit
def start_scores(rows, columns, WIDTHS: gl.constexpr):
    """Start the product of two tiles in shared memory over their channels, as one `wgmma` group for each part."""
    COLUMNS: gl.constexpr = columns.shape[0]
    scores = gl.zeros([64, COLUMNS], gl.float32, accumulator(COLUMNS))
    for index in gl.static_range(len(WIDTHS)):
        right = part(columns, WIDTHS, index).permute((1, 0))
        scores = warpgroup_mma(part(rows, WIDTHS, index), right, scores, use_acc=index > 0, is_async=True)
    return scores
