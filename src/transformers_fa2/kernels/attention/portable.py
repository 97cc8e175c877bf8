"""Launchers of the portable attention kernels."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from ...integers import next_power_of_two
from ..bound import BoundKernel
from ..configs import Tile, attention_tiles
from . import Gradients, Inputs, Window
from .backward import key_gradient_kernel, query_gradient_kernel
from .block_utils import count_slots
from .forward import forward_kernel
from .layout import Strides, aligned, bounded, contiguous_strides, strides

Launches = TypeVar("Launches")


class Attention:
    """Launches all calls that are like `example` in their shapes, their types, and the options that they use.

    Every layer of a model makes such a call, so what follows from the shapes is worked out once. Head sizes are
    multiples of 16.
    """

    def __init__(self, example: Inputs, window: Window) -> None:
        q, k, v = example.q, example.k, example.v
        self.device, self.dtype, self.packed = q.device, q.dtype, example.cu_seqlens_q is not None
        self.q_shape, self.k_shape, self.v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
        self.batch, self.query_tokens, self.heads, self.head_dim = (1, *q.shape)[-4:]
        self.key_tokens, self.kv_heads, self.value_dim = v.shape[-3:]
        self.group, self.largest_dim = self.heads // self.kv_heads, max(self.head_dim, self.value_dim)
        self.sequences = self.batch if example.cu_seqlens_q is None else len(example.cu_seqlens_q) - 1
        self.out_shape, self.lse_shape = (*q.shape[:-1], self.value_dim), (self.batch, self.heads, self.query_tokens)
        self.left, self.right = map(bounded, window)
        self._bound: dict[Any, Any] = {}

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp, `(batch, heads, tokens)` in fp32."""
        (q, k, v), launch = self._launches_for(Attention._bind_forward, inputs[:3])
        out, lse = q.new_empty(self.out_shape), q.new_empty(self.lse_shape, dtype=torch.float32)
        launch(Q=q, K=k, V=v, Out=out, Lse=lse, **inputs.beside_the_states())
        return out, lse

    def backward(self, inputs: Inputs, grad_out: Tensor, out: Tensor, lse: Tensor, deterministic: bool) -> Gradients:
        """These kernels are always `deterministic`."""
        tensors, launches = self._launches_for(Attention._bind_backward, (*inputs[:3], grad_out, out))
        q, k, v, grad_out, out = tensors
        grad_q, grad_k, grad_v = q.new_empty(self.q_shape), k.new_empty(self.k_shape), v.new_empty(self.v_shape)
        delta = lse.new_empty(self.lse_shape)
        shared = {"Q": q, "K": k, "V": v, "GradOut": grad_out, "Lse": lse.contiguous(), "Delta": delta}
        shared |= inputs.beside_the_states()
        for_queries, for_keys, for_values = launches
        for_queries(**shared, Out=out, GradQ=grad_q)
        if for_values is None:
            for_keys(**shared, GradK=grad_k, GradV=grad_v)
        else:
            for_keys(**shared, GradK=grad_k)
            for_values(**shared, GradV=grad_v)
        return grad_q, grad_k, grad_v, delta

    def _launches_for(self, bind: Callable[..., Launches], tensors: Sequence[Any]) -> tuple[Sequence[Tensor], Launches]:
        """The tensors, copied where the kernels could not read them, and what `bind` makes for their strides."""
        key, addresses = [bind], 0
        for tensor in tensors:
            key.append(tensor.stride())
            addresses |= tensor.data_ptr()
        if addresses % 16 == 0 and (launches := self._bound.get(tuple(key))) is not None:
            return tensors, launches
        tensors = [aligned(tensor) for tensor in tensors]
        if (aligned_key := (bind, *(tensor.stride() for tensor in tensors))) not in self._bound:
            self._bound[aligned_key] = bind(self, *map(strides, tensors))
        return tensors, self._bound[aligned_key]

    def _bind_forward(self, *state_strides: Strides) -> BoundKernel:
        tile = attention_tiles(self.device, next_power_of_two(self.largest_dim)).forward
        return self._bind(forward_kernel, tile, state_strides, out_strides=contiguous_strides(self.out_shape))

    def _bind_backward(self, *all_strides: Strides) -> tuple[BoundKernel, BoundKernel, BoundKernel | None]:
        *state_strides, grad_out_strides, out_strides = all_strides
        tiles = attention_tiles(self.device, next_power_of_two(self.largest_dim))
        for_queries = self._bind(
            query_gradient_kernel,
            tiles.query_gradient,
            state_strides,
            out_strides=out_strides,
            grad_out_strides=grad_out_strides,
            grad_q_strides=contiguous_strides(self.q_shape),
        )
        own = {
            "grad_out_strides": grad_out_strides,
            "grad_k_strides": contiguous_strides(self.k_shape),
            "grad_v_strides": contiguous_strides(self.v_shape),
        }
        for_keys = self._bind(key_gradient_kernel, tiles.key_gradient, state_strides, **own)
        if tiles.value_gradient is None:
            return for_queries, for_keys, None
        return for_queries, for_keys, self._bind(key_gradient_kernel, tiles.value_gradient, state_strides, **own)

    def _bind(
        self, kernel: triton.JITFunction, tile: Tile, state_strides: Sequence[Strides], **own: Any
    ) -> BoundKernel:
        """One program for each head and each slot (see `block_utils.locate`) of the tensor whose rows it owns."""
        tokens, heads, _ = (self.k_shape if kernel is key_gradient_kernel else self.q_shape)[-3:]
        q_strides, k_strides, v_strides = state_strides
        return BoundKernel(
            kernel,
            count_slots(tokens, self.sequences, self.packed, tile.rows) * heads,
            self.device,
            q_strides=q_strides,
            k_strides=k_strides,
            v_strides=v_strides,
            **self._sizes(),
            heads=self.heads,
            GROUP=self.group,
            HEAD_DIM=self.head_dim,
            VALUE_DIM=self.value_dim,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **own,
            **tile.launch_options,
        )

    def _sizes(self) -> dict[str, Any]:
        """The arguments that all attention kernels have."""
        tokens = {"query_tokens": self.query_tokens, "key_tokens": self.key_tokens}
        return {"sequences": self.sequences, "left": self.left, "right": self.right, **tokens}
