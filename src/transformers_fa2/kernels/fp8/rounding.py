"""e4m3 codes and their scales, as `ops.fp8` defines them."""

import triton
import triton.language as tl

from .. import fp8

LARGEST = tl.constexpr(fp8.LARGEST)
LEAST_SCALE = tl.constexpr(fp8.LEAST_SCALE)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_codes(x):
    """The nearest e4m3 value of an fp32 one. The GPU's conversion saturates."""
    if _INTERPRETED:  # its conversion is right for exact values only, so an addition rounds first
        x = tl.where(tl.abs(x) > LARGEST, tl.where(x < 0, -LARGEST, LARGEST), x)
        power = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6)
        x = (x + power * (1.5 * 2**20)) - power * (1.5 * 2**20)
    return x.to(tl.float8e4nv)


@triton.jit
def scale_for(largest, Static):
    """The static scale if there is one, else that of values whose largest magnitude is this."""
    scale = largest / LARGEST if Static is None else tl.zeros_like(largest) + tl.load(Static).to(tl.float32)
    return tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale)


@triton.jit
def page_of(pool, page, kv_head, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr):
    """The codes and the scales of one head in one page. See `cache.pool.Fp8Pool`."""
    codes = pool + (page.to(tl.int64) * KV_HEADS + kv_head) * (PAGE * (HEAD_DIM + 4))
    return codes, (codes + PAGE * HEAD_DIM).to(tl.pointer_type(tl.float32))
