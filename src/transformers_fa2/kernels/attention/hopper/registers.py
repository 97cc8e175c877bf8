"""Work on a warpgroup's registers, written so that the accumulators have them to themselves."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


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
def pack(values, dtype: gl.constexpr):
    """Round to 16 bits, two columns to an int32. Carried around a loop unpacked, they would be shuffled each time."""
    even, odd = gl.split(gl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]))
    code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [even, odd], gl.int32, False, 1)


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


# 2^x for the first of eight values as 2^round(x) times a cubic, which is within 1e-4 of it. Adding 1.5 * 2^23 + 127
# rounds x and leaves its biased exponent in the low bits. Below -127 that is 0, and so is the result.
_EXP2_OF_EIGHT = gl.constexpr(
    """{
    .reg .f32 x, t, f, p;
    .reg .b32 s;
    max.NaN.f32 x, $8, -127.0;
    add.rn.f32 t, x, 12583039.0;
    sub.rn.f32 f, t, 12583039.0;
    sub.rn.f32 f, x, f;
    fma.rn.f32 p, f, 0.0550089, 0.2422109;
    fma.rn.f32 p, p, f, 0.6932829;
    fma.rn.f32 p, p, f, 1.0;
    mov.b32 s, t;
    shl.b32 s, s, 23;
    mov.b32 t, s;
    """
    + "".join(f"ex2.approx.ftz.f32 ${index}, ${8 + index};" for index in range(1, 8))
    + "mul.f32 $0, p, t; }"
)
_EIGHT_TO_EIGHT = gl.constexpr(",".join(["=r"] * 8 + ["r"] * 8))


@gluon.jit
def exp2_partly_by_polynomial(values):
    """At head size 64 the special-function units set the pace, so every eighth power goes to the others."""
    return gl.inline_asm_elementwise(_EXP2_OF_EIGHT, _EIGHT_TO_EIGHT, [values], gl.float32, True, 8)


@gluon.constexpr_function
def _scaling_code(count):
    """A thread's values belong to two rows, in pairs, so the first and the third factor are all that it has."""
    test = f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
    products = "".join(f"mul.f32 ${index}, ${index}, ${2 * count + index};" for index in range(count))
    return f"{{ .reg .pred p; {test} vote.sync.any.pred p, p, -1; @!p bra.uni DONE; {products} DONE: }}"


@gluon.constexpr_function
def _in_place(count):
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count)


@gluon.jit
def scale_unless_one(values, factors):
    """An accumulator times a factor a row. A warp whose factors are all 1 skips the work."""
    COUNT: gl.constexpr = values.shape[1] // 2
    return gl.inline_asm_elementwise(
        _scaling_code(COUNT), _in_place(COUNT), [values, factors[:, None]], gl.float32, False, COUNT
    )
