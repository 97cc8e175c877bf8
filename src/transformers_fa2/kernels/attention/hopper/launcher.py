"""Launchers of the Hopper kernels. They take what `kernels.attention` takes, but no dropout."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ....integers import cdiv
from ...devices import multiprocessors
from ..block_utils import count_slots
from ..portable import Attention, aligned, strides
from .backward import KEYS, hopper_backward_kernel
from .forward import COLUMNS, GROUP_ROWS, ROWS, hopper_forward_kernel
from .preparation import hopper_prepare_kernel
from .tma import PACKED_ROWS

# Keys and values that the heads of one section may read, well within L2.
SECTION_BYTES = 12 * 2**20
# In tiles. Shorter sequences of a packed batch stay unfolded, so that short tiles even out the blocks' ends.
FOLD_PACKED_FROM = 24
NEVER = 2**30
MAX_EXTENT = 2**31 - 2**16


@functools.cache
def _template(dtype: torch.dtype, block: tuple[int, ...]) -> dict[str, Any]:
    layout = gl.NVMMASharedLayout(128 if len(block) > 1 else 0, 8 * dtype.itemsize, len(block))
    return vars(TensorDescriptor.from_tensor(torch.empty(block, dtype=dtype, device="cpu"), list(block), layout))


def _descriptor(tensor: Tensor, shape: list[int], steps: list[int], block: tuple[int, ...]) -> TensorDescriptor:
    """The constructor's checks would cost more than the launch, and `aligned` has made them."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(_template(tensor.dtype, block), base=tensor, shape=shape, strides=steps)
    return descriptor


@functools.cache
def _compiled_kernels() -> dict[Any, Any]:
    return {}


def _launch(
    kernel: Any, variant: tuple[Any, ...], tensor: Tensor, items: int, *arguments: Any, early: bool = False
) -> None:
    """Start a persistent grid. Triton's search for the compiled kernel is slow, and `variant` decides it.

    It starts `early`, while the kernel before it drains, only if that one writes nothing but the scheduler's counter.
    """
    grid = min(items, multiprocessors(tensor.device)), 1, 1
    key = kernel.fn, tensor.device, tensor.dtype, variant
    with torch.cuda.device_of(tensor):
        if (compiled := _compiled_kernels().get(key)) is not None:
            compiled[grid](*arguments)
        else:
            options = {"num_warps": 4, "maxnreg": 168, "launch_pdl": early, "enable_fp_fusion": True}
            _compiled_kernels()[key] = kernel[grid](*arguments, **options)


class HopperAttention(Attention):
    def _tiles_of(self, tensor: Tensor, rows: int, channels: int | None = None) -> TensorDescriptor:
        """See `transfers` for the five dimensions."""
        batch, tokens, heads, head_dim = tensor.shape
        batch_stride, token_stride, head_stride = strides(tensor)
        if self.packed:
            shape = [MAX_EXTENT, MAX_EXTENT, heads, PACKED_ROWS.value, head_dim]
            steps = [2**34 - token_stride, token_stride, head_stride, token_stride, 1]
        else:
            shape, steps = [1, batch, heads, tokens, head_dim], [0, batch_stride, head_stride, token_stride, 1]
        return _descriptor(tensor, shape, steps, (1, 1, 1, rows, channels or self.width))

    def _sections(self, pairs: int, heads: int, items: int) -> tuple[int, int]:
        """Of this many (batch entry, head) pairs, and a last one of two tiles a block. See `scheduling.schedule`."""
        total = self.sequences * heads
        last = cdiv(2 * multiprocessors(self.inputs[0].device) * total, items)
        return min(pairs, total), max(total - last, 0) // pairs * pairs

    def forward(self) -> tuple[Tensor, Tensor]:
        q, k, v = self.inputs
        batch, query_tokens, heads, head_dim = q.shape
        _, key_tokens, kv_heads, _ = k.shape
        group = heads // kv_heads
        out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, query_tokens), dtype=torch.float32)
        items = count_slots(query_tokens, self.sequences, self.packed, ROWS.value) * heads
        sections = self._sections(max(SECTION_BYTES // (4 * key_tokens * head_dim), 1) * group, heads, items)
        counter = lse.new_full((1,), 0, dtype=torch.int32)  # by a kernel, which `early` overlaps, and not a memset
        _launch(
            *(hopper_forward_kernel, (self.packed, head_dim), q, items),
            *(self._tiles_of(q, GROUP_ROWS.value), self._tiles_of(k, COLUMNS.value), self._tiles_of(v, COLUMNS.value)),
            *(self._tiles_of(out, GROUP_ROWS.value), lse, counter, *self.offsets),
            *(self.sequences, query_tokens, key_tokens, heads, items, *sections, NEVER),
            *(*self.window, self.softmax_scale, group, head_dim),
            early=True,
        )
        return out, lse

    def backward(self, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.inputs
        grad_out, out = aligned(grad_out), aligned(out)
        _, query_tokens, heads, head_dim = q.shape
        _, key_tokens, kv_heads, _ = k.shape
        group, queries = heads // kv_heads, 2 * 64 * 64 // self.width  # a step's dQ is two 64 x 64 halves
        query_tiles = count_slots(query_tokens, self.sequences, self.packed, queries) * heads
        grad_q, statistics = lse.new_empty(q.shape), lse.new_empty(query_tiles * 2 * queries)
        grad_k, grad_v, counter = k.new_empty(k.shape), v.new_empty(v.shape), lse.new_empty(1, dtype=torch.int32)
        with torch.cuda.device_of(q):
            hopper_prepare_kernel[(query_tiles,)](
                *(out, grad_out, lse.contiguous(), grad_q, statistics, counter, *map(strides, (out, grad_out, grad_q))),
                *(self.offsets[0], self.sequences, query_tokens, heads, head_dim, self.width, queries),
                enable_fp_fusion=True,
            )
        items = count_slots(key_tokens, self.sequences, self.packed, KEYS.value) * kv_heads
        # Folding halves the number of draws, which must still fill the GPU.
        folds = self.window[1] == 0 and items >= 1.9 * multiprocessors(q.device)
        if folds and not self.packed:
            order = 1, self.sequences * kv_heads, 2
        else:
            order = *self._sections(1, kv_heads, items), FOLD_PACKED_FROM if folds else NEVER
        _launch(
            *(hopper_backward_kernel, (self.packed, group, head_dim), q, items),
            *(self._tiles_of(q, queries), self._tiles_of(k, KEYS.value), self._tiles_of(v, KEYS.value)),
            *(self._tiles_of(grad_out, queries), _descriptor(statistics, [statistics.numel()], [1], (queries,))),
            *(self._tiles_of(grad_q, 64, 64), grad_k, grad_v, counter, *self.offsets),
            *(self.sequences, query_tokens, key_tokens, kv_heads, items, *order),
            *(*self.window, self.softmax_scale, group, head_dim),
        )
        return grad_q.to(q.dtype), grad_k, grad_v
