"""The two kinds of barrier that guard a ring of buffers.

An mbarrier lives in shared memory, and is what TMA signals. To signal one, Triton first gathers the whole warpgroup,
which is too slow for an inner loop. There readers use a gate, one of the block's 16 hardware barriers, at which each
warp arrives by itself and goes on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

# Triton takes two hardware barriers, and one for each partition.
FIRST_GATE = gl.constexpr(8)
# Threads.
BOTH_WARPGROUPS = gl.constexpr(256)
READERS_AND_LOADER = gl.constexpr(256 + 32)


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr):
    slots = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(slots.index(slot), count=ARRIVALS)
    return slots


@gluon.jit
def slot_of(ring, use):
    """Unsigned, which takes fewer instructions."""
    return (gl.cast(use, gl.uint32) % ring.shape[0]).to(gl.int32)


@gluon.jit
def _turn_parity(ring, use):
    return (gl.cast(use, gl.uint32) // ring.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_for(ring, use):
    """Wait until the ring's `use`-th use, counted from 0 over all its slots, has been signalled."""
    mbarrier.wait(ring.index(slot_of(ring, use)), _turn_parity(ring, use))


@gluon.jit
def wait_for_room(ring, use):
    """Wait until the use a whole turn before this one has been signalled. The first turn passes at once."""
    mbarrier.wait(ring.index(slot_of(ring, use)), _turn_parity(ring, use) ^ 1)


@gluon.jit
def signal(ring, use):
    mbarrier.arrive(ring.index(slot_of(ring, use)))


@gluon.jit
def _gate(CODE: gl.constexpr, gate, threads):
    arguments = gl.to_tensor(gate), gl.to_tensor(threads)
    gl.inline_asm_elementwise(CODE, "=r,r,n,~{memory}", arguments, gl.int32, False, 1)


@gluon.jit
def arrive_at_gate(gate, THREADS: gl.constexpr):
    """It opens once `THREADS` threads have arrived or are waiting to pass."""
    _gate("bar.arrive $1, $2;", gate, THREADS)


@gluon.jit
def pass_gate(gate, THREADS: gl.constexpr):
    _gate("bar.sync $1, $2;", gate, THREADS)


@gluon.jit
def release(GATES: gl.constexpr, ring, use):
    """A warpgroup is done with this use of a ring whose slots have the gates from `GATES` on."""
    arrive_at_gate(GATES + slot_of(ring, use), READERS_AND_LOADER)


@gluon.jit
def wait_for_gate(GATES: gl.constexpr, ring, use):
    """`wait_for_room` for the loader warp, until both warpgroups have called `release`."""
    if use >= ring.shape[0]:
        pass_gate(GATES + slot_of(ring, use), READERS_AND_LOADER)


@gluon.jit
def drain_gates(GATES: gl.constexpr, ring, uses):
    """Meet the readers' last arrivals, so that the block leaves no gate half open."""
    SLOTS: gl.constexpr = ring.shape[0]
    for slot in gl.static_range(SLOTS):
        wait_for_gate(GATES, ring, uses + slot)
