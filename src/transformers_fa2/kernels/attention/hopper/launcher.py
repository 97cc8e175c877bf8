"""Launchers of the Hopper kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ....integers import next_power_of_two
from ...bound import BoundKernel
from ...devices import multiprocessors
from .. import HOPPER_MAX_BACKWARD_HEAD_DIM, Gradients, Inputs, Window
from ..block_utils import count_slots
from ..layout import Strides, contiguous_strides
from ..portable import Attention
from .backward import KEYS, hopper_backward_kernel
from .descriptors import MAX_EXTENT, Tiling, output_tiles, state_tiles
from .forward import hopper_forward_kernel
from .preparation import hopper_prepare_kernel

# Keys and values that the heads of one section may read, well within L2.
SECTION_BYTES = 12 * 2**20
# In tiles of keys. Shorter sequences stay unfolded, so that their short tiles even out the blocks' ends.
FOLD_FROM = 4
NEVER = 2**30
MAX_HEADS_PER_TILE = 8
# In keys. See `scheduling.schedule`.
DRAW_AHEAD_BELOW = 2048


def _part_widths(head_dim: int) -> tuple[int, int]:
    """The channels as two powers of two, which the tensor cores multiply in turn, or as one and 0."""
    whole = max(next_power_of_two(head_dim), 32)
    rest = next_power_of_two(head_dim - whole // 2)
    return (whole // 2, rest) if whole > 128 or (whole == 128 and rest < 64) else (whole, 0)


class HopperAttention(Attention):
    """`Attention` on the Hopper kernels, which take no ALiBi.

    The forward pass also takes pages, if they are aligned and their strides are multiples of their tokens' strides.
    """

    def __init__(self, example: Inputs, window: Window) -> None:
        super().__init__(example, window)
        self.table_width = 0 if example.block_table is None else example.block_table.shape[1]
        self.parts = _part_widths(self.largest_dim)
        self.width = max(next_power_of_two(self.largest_dim), 64)  # of a tile in shared memory
        self.step_queries = 2 * 64 * 64 // self.width  # a backward step's dQ is two 64 x 64 halves
        self.query_tiles = count_slots(self.query_tokens, self.sequences, self.packed, self.step_queries) * self.heads

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        (q, k, v), launch = self._launches_for(HopperAttention._bind_hopper_forward, inputs[:3])
        out, lse = q.new_empty(self.out_shape), q.new_empty(self.lse_shape, dtype=torch.float32)
        counter = q.new_full((1,), 0, dtype=torch.int32)  # by a kernel, which the launch overlaps, and not a memset
        launch(Q=q, K=k, V=v, Out=out, Lse=lse, counter=counter, Table=inputs.block_table, **inputs.beside_the_states())
        return out, lse

    def backward(self, inputs: Inputs, grad_out: Tensor, out: Tensor, lse: Tensor, deterministic: bool) -> Gradients:
        if deterministic or self.largest_dim > HOPPER_MAX_BACKWARD_HEAD_DIM:
            return super().backward(inputs, grad_out, out, lse, deterministic)
        tensors, launches = self._launches_for(HopperAttention._bind_hopper_backward, (*inputs[:3], grad_out, out))
        (q, k, v, grad_out, out), (prepare, differentiate) = tensors, launches
        sums, statistics = lse.new_empty(self.q_shape), lse.new_empty(self.query_tiles * 2 * self.step_queries)
        counter, delta = lse.new_empty(1, dtype=torch.int32), None
        if inputs.scoring.sinks is not None:
            delta = lse.new_empty(self.lse_shape)
        shared = {"GradOut": grad_out, "GradQ": sums, "Statistics": statistics, "counter": counter}
        prepare(**shared, Out=out, Lse=lse.contiguous(), Delta=delta, cu_seqlens_q=inputs.cu_seqlens_q)
        grad_k, grad_v = k.new_empty(self.k_shape), v.new_empty(self.v_shape)
        differentiate(**shared, Q=q, K=k, V=v, GradK=grad_k, GradV=grad_v, **inputs.beside_the_states())
        return sums.to(self.dtype), grad_k, grad_v, delta

    def _bind_hopper_forward(self, q_strides: Strides, k_strides: Strides, v_strides: Strides) -> BoundKernel:
        # A tile takes several heads of a group, so that short rows fill it and a decoding row reads its keys once.
        # Where most rows are long it takes only a power of two, which wastes none of its rows.
        is_mixed = self.table_width > 0 and self.query_tokens < 128 * self.sequences
        takes_group = is_mixed and self.group <= MAX_HEADS_PER_TILE
        own_heads = self.group if takes_group else math.gcd(self.group, MAX_HEADS_PER_TILE)
        tile_heads, columns = next_power_of_two(own_heads), 128 if self.width <= 128 else 64
        queries = 64 // tile_heads
        sizes = self._sizes() | self._paging(k_strides, v_strides)
        key_block = (1, math.gcd(sizes["PAGE"], columns), 64) if self.table_width else (1, columns, self.width)
        tiles_of = functools.partial(state_tiles, self.dtype, packed=self.packed)
        out_block = tile_heads, queries, min(self.width, 128)
        tilings = {
            "Q": tiles_of(self.q_shape, q_strides, block=(tile_heads, queries, self.width)),
            "K": tiles_of(self.k_shape, k_strides, block=key_block),
            "V": tiles_of(self.v_shape, v_strides, block=key_block),
            "Out": output_tiles(self.dtype, self.out_shape, own_heads, self.packed, out_block),
        }
        slots = count_slots(self.query_tokens, self.sequences, self.packed, 2 * queries)
        return self._bind_persistent(
            hopper_forward_kernel,
            slots * (self.heads // own_heads),
            tilings,
            **sizes,
            heads=self.heads,
            group=self.group,
            section_columns=SECTION_BYTES // (2 * (self.head_dim + self.value_dim)),
            draw_ahead_below=DRAW_AHEAD_BELOW,
            from_both_ends=int(is_mixed),
            HEADS=own_heads,
            COLUMNS=columns,
            launch_pdl=True,
        )

    def _paging(self, k_strides: Strides, v_strides: Strides) -> dict[str, int]:
        """The forward kernel's arguments that describe the pages."""
        if not self.table_width:
            return dict.fromkeys(("table_width", "pages", "capacity", "k_page_pitch", "v_page_pitch", "PAGE"), 0)
        pages, page_size, _, _ = self.k_shape
        return {
            "key_tokens": MAX_EXTENT,  # the offsets only count keys, so no tensor bounds them
            "table_width": self.table_width,
            "pages": pages,
            "capacity": min(self.table_width * page_size, MAX_EXTENT),
            "k_page_pitch": k_strides[0] // k_strides[1],
            "v_page_pitch": v_strides[0] // v_strides[1],
            "PAGE": page_size if self.table_width > 1 else 0,
        }

    def _bind_hopper_backward(self, *all_strides: Strides) -> tuple[BoundKernel, BoundKernel]:
        q_strides, k_strides, v_strides, grad_out_strides, out_strides = all_strides
        queries, grad_q_strides = self.step_queries, contiguous_strides(self.q_shape)
        prepare = BoundKernel(
            hopper_prepare_kernel,
            self.query_tiles,
            self.device,
            out_strides=out_strides,
            grad_out_strides=grad_out_strides,
            grad_q_strides=grad_q_strides,
            sequences=self.sequences,
            query_tokens=self.query_tokens,
            heads=self.heads,
            HEAD_DIM=self.head_dim,
            VALUE_DIM=self.value_dim,
            ROWS=queries,
            enable_fp_fusion=True,
        )
        tiles_of = functools.partial(state_tiles, self.dtype, packed=self.packed)
        tilings = {
            "Q": tiles_of(self.q_shape, q_strides, block=(1, queries, self.width)),
            "K": tiles_of(self.k_shape, k_strides, block=(1, KEYS.value, self.width)),
            "V": tiles_of(self.v_shape, v_strides, block=(1, KEYS.value, self.width)),
            "GradOut": tiles_of(self.out_shape, grad_out_strides, block=(1, queries, self.width)),
            "Statistics": Tiling(torch.float32, [self.query_tiles * 2 * queries], [1], (queries,)),
            "GradQ": state_tiles(torch.float32, self.q_shape, grad_q_strides, self.packed, (1, 64, 64)),
        }
        items = count_slots(self.key_tokens, self.sequences, self.packed, KEYS.value) * self.kv_heads
        # Folding halves the number of draws, which must still fill the GPU.
        folds = self.right == 0 and items >= 1.9 * multiprocessors(self.device)
        return prepare, self._bind_persistent(
            hopper_backward_kernel,
            items,
            tilings,
            **self._sizes(),
            kv_heads=self.kv_heads,
            fold_from=FOLD_FROM if folds else NEVER,
            GROUP=self.group,
            HEAD_DIM=self.head_dim,
            VALUE_DIM=self.value_dim,
        )

    def _bind_persistent(self, kernel: Any, items: int, tilings: Any, **fixed: Any) -> BoundKernel:
        """One block for each SM. Two warpgroups, and a third for the other warps, share its 65,536 registers."""
        return BoundKernel(
            kernel,
            min(items, multiprocessors(self.device)),
            self.device,
            tilings,
            items=items,
            FIRST_PART=self.parts[0],
            SECOND_PART=self.parts[1],
            **fixed,
            num_warps=4,
            maxnreg=168,
            enable_fp_fusion=True,
        )
