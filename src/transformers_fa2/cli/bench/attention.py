"""`transformers-fa2 bench attention`: the kernels, beside FlashAttention-2, cuDNN and FlashAttention-3."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...ops.attention import flash_attn_func, flash_attn_varlen_func
from ...ops.backends import capability
from ..common import fail, find_device, reported
from .measuring import kernel_seconds
from .peers import find_fa3, sdpa, with_ratios
from .report import JsonOption, Row, report

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
# The backward pass has five matrix products to the forward's two.
BACKWARD_FLOPS = 2.5


class Shape(NamedTuple):
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128

    @property
    def is_dense(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def flops(self) -> int:
        """Of the causal forward pass."""
        return 2 * self.heads * self.head_dim * sum(length**2 for length in self.lengths)

    def __str__(self) -> str:
        rows = f"{len(self.lengths)} x {self.lengths[0]}" if self.is_dense else f"{len(self.lengths)} ragged rows"
        return f"{rows}, {self.heads}/{self.kv_heads}/{self.head_dim}"


RAGGED = (
    178, 174, 393, 333, 1057, 918, 370, 73, 658, 158, 675, 650, 548, 1501, 1346, 394,
    145, 107, 820, 1006, 844, 121, 362, 2611, 967, 290, 421, 581, 1720, 2054, 1154, 230,
)  # fmt: skip
SHAPES = (
    Shape((512,) * 32),
    Shape((1024,) * 16),
    Shape((4096,) * 4),
    Shape((16384,)),
    Shape((4096,) * 4, 64, 64, 64),
    Shape((2048,) * 8, 32, 32, 80),
    Shape(RAGGED),
)


def _contenders(shape: Shape, device: torch.device) -> dict[str, Attention]:
    fa3 = find_fa3(device)
    contenders: dict[str, Callable[..., Any]]
    if shape.is_dense:
        contenders = {
            "ours": functools.partial(flash_attn_func, causal=True, backend="triton"),
            "FA2": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
            "cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        }
        return contenders | ({"FA3": functools.partial(fa3.flash_attn_func, causal=True)} if fa3 else {})
    offsets = torch.tensor([0, *itertools.accumulate(shape.lengths)], dtype=torch.int32, device=device)
    layout = offsets, offsets, max(shape.lengths), max(shape.lengths)
    contenders = {
        "ours": lambda q, k, v: flash_attn_varlen_func(q, k, v, *layout, causal=True, backend="triton"),
        "FA2": lambda q, k, v: torch.ops.aten._flash_attention_forward(q, k, v, *layout, 0.0, True, False)[0],
    }
    return contenders | ({"FA3": lambda *qkv: fa3.flash_attn_varlen_func(*qkv, *layout, causal=True)} if fa3 else {})


def _measure(shape: Shape, device: torch.device) -> tuple[Row, Row]:
    """TFLOP/s of each contender: forward, and forward plus backward."""
    tokens = (len(shape.lengths), shape.lengths[0]) if shape.is_dense else (sum(shape.lengths),)
    q, k, v, grad = (
        torch.randn(*tokens, heads, shape.head_dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )

    def train(contender: Attention) -> None:
        torch.autograd.grad(contender(q, k, v), (q, k, v), grad)

    forward: Row = {"shape": str(shape)}
    both = forward.copy()
    for name, contender in _contenders(shape, device).items():
        with torch.no_grad():
            forward[name] = shape.flops / kernel_seconds(functools.partial(contender, q, k, v)) / 1e12
        if name != "FA3":  # its wheel has no backward pass
            both[name] = (1 + BACKWARD_FLOPS) * shape.flops / kernel_seconds(functools.partial(train, contender)) / 1e12
    return forward, both


def attention(json_path: JsonOption = None) -> None:
    """Time causal attention in bf16 through the public functions. FA3 takes part if the fa3-fwd wheel is installed."""
    device = find_device()
    if capability(device) < (8, 0):
        fail("this benchmark needs an NVIDIA GPU of compute capability 8.0 or newer.")
    with reported("the benchmark failed"):
        forward, both = zip(*(_measure(shape, device) for shape in SHAPES), strict=True)
    tables = {"Forward, TFLOP/s": with_ratios(forward), "Forward plus backward, TFLOP/s": with_ratios(both)}
    report(tables, device, json_path)
