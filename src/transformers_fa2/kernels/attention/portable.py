"""Launchers of the portable attention kernels.

Tensors are `(batch, tokens, heads, head_dim)`, with a head size that is a multiple of 16. With offsets, `batch` is 1.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from ...integers import next_power_of_two
from ..configs import AttentionTiles, Tile, attention_tiles
from .backward import key_gradient_kernel, query_gradient_kernel
from .block_utils import count_slots
from .forward import forward_kernel

# Offsets inside a tile of up to 256 rows are 32-bit.
MAX_TOKEN_STRIDE = 2**31 // 256


def strides(tensor: Tensor) -> tuple[int, ...]:
    """Batch, token and head strides. That of a dimension of size 1 is arbitrary, and must not cause a recompile."""
    sizes, steps = tensor.shape, tensor.stride()
    return steps[0] * (sizes[0] > 1), steps[1] * (sizes[1] > 1), steps[2] * (sizes[2] > 1)


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` itself if the kernels can read it with 16-byte loads, else a copy."""
    batch, token, head = strides(tensor)
    if tensor.stride(3) == 1 and (batch | token | head | tensor.data_ptr()) % 16 == 0 and token < MAX_TOKEN_STRIDE:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Attention:
    """One attention call, ready to launch. A window side of -1 is unbounded, and `seed` is None without dropout."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        window: tuple[int, int],
        softmax_scale: float,
        dropout_p: float,
        seed: Tensor | None,
    ) -> None:
        self.inputs = aligned(q), aligned(k), aligned(v)
        longest = max(q.shape[1], k.shape[1])
        self.window = [longest if side < 0 else min(side, longest) for side in window]
        self.width = next_power_of_two(q.shape[3])
        self.offsets, self.packed = (cu_seqlens_q, cu_seqlens_k), cu_seqlens_q is not None
        self.sequences = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        self.softmax_scale, self.dropout_p, self.seed = softmax_scale, dropout_p, seed

    @property
    def tiles(self) -> AttentionTiles:
        return attention_tiles(self.inputs[0].device, self.width, self.seed is not None)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, shaped like q, and the log-sum-exp, `(batch, heads, tokens)` in fp32."""
        q = self.inputs[0]
        out = q.new_empty(q.shape)
        lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
        tensors = (*self.inputs, out)
        self._launch(forward_kernel, self.tiles.forward, q, *tensors, lse, *map(strides, tensors))
        return out, lse

    def backward(self, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.inputs
        grad_out, lse = aligned(grad_out), lse.contiguous()
        grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        delta = torch.empty_like(lse)
        tensors: tuple[Tensor, ...] = (q, k, v, aligned(out), grad_out, grad_q)
        self._launch(query_gradient_kernel, self.tiles.query_gradient, q, *tensors, lse, delta, *map(strides, tensors))
        tensors = (q, k, v, grad_out, grad_k)
        self._launch(
            key_gradient_kernel, self.tiles.key_gradient, k, *tensors, grad_v, lse, delta, *map(strides, tensors)
        )
        return grad_q, grad_k, grad_v

    def _launch(self, kernel: triton.JITFunction, tile: Tile, owned: Tensor, *arguments: Any) -> None:
        """Run one program for each head and each slot (see `tiling.locate`) of the tensor whose rows it owns."""
        _, tokens, heads, _ = owned.shape
        slots = count_slots(tokens, self.sequences, self.packed, tile.rows)
        q, k, _ = self.inputs
        with torch.cuda.device_of(owned):
            kernel[(slots * heads,)](
                *arguments,
                *(*self.offsets, self.seed, self.sequences, q.shape[1], k.shape[1], q.shape[2], *self.window),
                *(self.softmax_scale, self.dropout_p, q.shape[2] // k.shape[2], q.shape[3], self.width),
                *(tile.rows, tile.columns),
                **tile.launch_options,
            )
