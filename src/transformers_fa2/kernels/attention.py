"""Launchers of the portable attention kernels.

Tensors are `(batch, tokens, heads, head_dim)`, with a head size that is a multiple of 16. With offsets, `batch` is 1.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from .attention_backward import key_gradient_kernel, query_gradient_kernel
from .attention_forward import forward_kernel
from .tiles import AttentionTiles, Tile, attention_tiles

# Offsets inside a tile of up to 256 rows are 32-bit.
MAX_TOKEN_STRIDE = 2**31 // 256


def strides(tensor: Tensor) -> tuple[int, ...]:
    """Batch, token and head strides. That of a dimension of size 1 is arbitrary, and must not cause a recompile."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False))


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` itself if the kernels can read it with 16-byte loads, else a copy."""
    batch, token, head = strides(tensor)
    if tensor.stride(3) == 1 and (batch | token | head | tensor.data_ptr()) % 16 == 0 and token < MAX_TOKEN_STRIDE:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Attention:
    """One attention problem, ready to launch. A window side of -1 is unbounded, and `seed` is None without dropout."""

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
        _, query_tokens, heads, head_dim = q.shape
        longest = max(query_tokens, k.shape[1])
        left, right = (longest if side < 0 else min(side, longest) for side in window)
        width = 1 << (head_dim - 1).bit_length()
        self.tiles: AttentionTiles = attention_tiles(q.device, width, seed is not None)
        self.packed = cu_seqlens_q is not None
        self.sequences = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        self.shared = (
            *(cu_seqlens_q, cu_seqlens_k, seed),
            *(self.sequences, query_tokens, k.shape[1], heads, left, right, softmax_scale, dropout_p),
            *(heads // k.shape[2], head_dim, width),
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, shaped like q, and the log-sum-exp, `(batch, heads, tokens)` in fp32."""
        q = self.inputs[0]
        out = q.new_empty(q.shape)
        lse_shape = (q.shape[0], q.shape[2], q.shape[1])
        # Tokens past the last offset have no key.
        lse = (
            q.new_full(lse_shape, torch.inf, dtype=torch.float32)
            if self.packed
            else q.new_empty(lse_shape, dtype=torch.float32)
        )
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
        slots = tokens // tile.rows + self.sequences if self.packed else -(-tokens // tile.rows) * self.sequences
        with torch.cuda.device_of(owned):
            kernel[(slots * heads,)](*arguments, *self.shared, tile.rows, tile.columns, **tile.launch_options)
