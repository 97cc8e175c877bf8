"""`transformers-fa2 bench attention`: the kernels, beside FlashAttention-2, cuDNN and FlashAttention-3."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...ops.attention import flash_attn_func, flash_attn_varlen_func
from ...ops.availability import capability
from ..common import fail, find_device, reported
from ..report import JsonOption, Row, report
from .measuring import Work, graph_seconds, kernel_seconds, median_seconds, taking_turns
from .peers import find_fa3, sdpa, with_ratios

# The backward pass has five matrix products to the forward's two.
BACKWARD_FLOPS = 2.5
CALLS_IN_A_ROW = 100
# Every order of four contenders.
ROUNDS = 24


class Shape(NamedTuple):
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    window: int | None = None

    @property
    def is_dense(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def flops(self) -> int:
        """Of the causal forward pass."""
        unseen = sum(max(length - self.window, 0) ** 2 for length in self.lengths) if self.window else 0
        return 2 * self.heads * self.head_dim * (sum(length**2 for length in self.lengths) - unseen)

    def __str__(self) -> str:
        rows = f"{len(self.lengths)} x {self.lengths[0]}" if self.is_dense else f"{len(self.lengths)} ragged rows"
        return f"{rows}, {self.heads}/{self.kv_heads}/{self.head_dim}" + f", window {self.window}" * bool(self.window)


RAGGED = (
    178, 174, 393, 333, 1057, 918, 370, 73, 658, 158, 675, 650, 548, 1501, 1346, 394,
    145, 107, 820, 1006, 844, 121, 362, 2611, 967, 290, 421, 581, 1720, 2054, 1154, 230,
)  # fmt: skip
TUNED_SHAPES = (
    Shape((512,) * 32),
    Shape((1024,) * 16),
    Shape((4096,) * 4),
    Shape((16384,)),
    Shape((4096,) * 4, 64, 64, 64),
    Shape((2048,) * 8, 32, 32, 80),
    Shape(RAGGED),
)
OTHER_SHAPES = (
    Shape((2048,) * 8),
    Shape((8192,) * 2),
    Shape((3001,) * 5),
    Shape((777,) * 19, 32, 32, 96),
    Shape(tuple(20 + row * 37 % 237 for row in range(400))),
    Shape((32768,), window=4096),
)
SHORT_ROW = Shape((200,))


def _contenders(shape: Shape, device: torch.device) -> dict[str, Callable[..., Any]]:
    fa3, left = find_fa3(device), shape.window - 1 if shape.window else -1
    mask: dict[str, Any] = {"causal": True, "window_size": (left, 0) if shape.window else (-1, -1)}
    offsets = torch.tensor([0, *itertools.accumulate(shape.lengths)], dtype=torch.int32, device=device)
    layout: tuple[Any, ...] = (*[None if shape.is_dense else offsets] * 2, *[max(shape.lengths)] * 2)

    def builtin(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        window = {"window_size_left": left, "window_size_right": 0} if shape.window else {}
        return torch.ops.aten._flash_attention_forward(q, k, v, *layout, 0.0, True, False, **window)[0]

    def called(dense: Callable[..., Any], packed: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
        if shape.is_dense:
            return functools.partial(dense, **mask, **settings)
        return lambda q, k, v: packed(q, k, v, *layout, **mask, **settings)

    contenders = {"ours": called(flash_attn_func, flash_attn_varlen_func, backend="triton"), "FA2": builtin}
    if shape.is_dense and not shape.window:  # SDPA has neither offsets nor a window
        contenders["FA2"] = functools.partial(sdpa, SDPBackend.FLASH_ATTENTION)
        contenders["cuDNN"] = functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION)
    if fa3 and not shape.window:  # its wheel is built without
        contenders["FA3"] = called(fa3.flash_attn_func, fa3.flash_attn_varlen_func)
    return contenders


def _works(shape: Shape, device: torch.device) -> tuple[dict[str, Work], dict[str, Work]]:
    """Each contender's forward pass, and its forward and backward passes."""
    tokens = (len(shape.lengths), shape.lengths[0]) if shape.is_dense else (sum(shape.lengths),)
    *states, grad = (
        torch.randn(*tokens, heads, shape.head_dim, dtype=torch.bfloat16, device=device)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    leaves = [tensor.detach().requires_grad_() for tensor in states]

    def train(contender: Callable[..., Any]) -> None:
        torch.autograd.grad(contender(*leaves), leaves, grad)

    contenders = _contenders(shape, device).items()
    forward: dict[str, Work] = {name: functools.partial(contender, *states) for name, contender in contenders}
    # FA3's wheel has no backward pass.
    return forward, {name: functools.partial(train, contender) for name, contender in contenders if name != "FA3"}


def _rates(shapes: tuple[Shape, ...], device: torch.device) -> tuple[list[Row], list[Row]]:
    """TFLOP/s through the public functions: forward, and forward plus backward."""
    tables: tuple[list[Row], list[Row]] = [], []
    for shape in shapes:
        for table, works, factor in zip(tables, _works(shape, device), (1, 1 + BACKWARD_FLOPS), strict=True):
            rates = {
                name: factor * shape.flops / time / 1e12
                for name, time in taking_turns(works, kernel_seconds, ROUNDS).items()
            }
            table.append({"shape": str(shape), **rates})
    return with_ratios(tables[0]), with_ratios(tables[1])


def _launch_cost(device: torch.device) -> list[Row]:
    """Microseconds a forward call, for a row so short that the host sets the pace."""
    works = _works(SHORT_ROW, device)[0]
    in_a_row: dict[str, Work] = {
        name: functools.partial(lambda work: [work() for _ in range(CALLS_IN_A_ROW)], work)
        for name, work in works.items()
    }
    eager = {name: seconds / CALLS_IN_A_ROW for name, seconds in median_seconds(in_a_row, device, 5).items()}
    graphed = {name: graph_seconds([work] * 20) for name, work in works.items()}
    return [
        {"called": how, **{name: seconds * 1e6 for name, seconds in times.items()}}
        for how, times in (("from Python", eager), ("in a CUDA graph", graphed))
    ]


def attention(json_path: JsonOption = None) -> None:
    """Time causal attention in bf16 through the public functions. FA3 takes part if the fa3-fwd wheel is installed."""
    device = find_device()
    if capability(device) < (8, 0):
        fail("this benchmark needs an NVIDIA GPU of compute capability 8.0 or newer.")
    tables: dict[str, list[Row]] = {}
    with reported("the benchmark failed"):
        for suffix, shapes in (("", TUNED_SHAPES), (", other shapes", OTHER_SHAPES)):
            titles = f"Forward{suffix}, TFLOP/s", f"Forward plus backward{suffix}, TFLOP/s"
            tables.update(zip(titles, _rates(shapes, device), strict=True))
        tables["One short row, microseconds"] = _launch_cost(device)
    report(tables, device, json_path)
