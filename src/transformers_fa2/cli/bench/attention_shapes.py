"""The batches that `bench attention` times: some drawn from a seed, and some fixed."""

import math
import random
from typing import NamedTuple

from ...integers import cdiv

# Each pair is the lowest and the highest value that is drawn.
ROW_LENGTHS = 200, 16_000
BATCH_TOKENS = 12_000, 32_000
QUERY_HEADS = 16, 40
GROUP_SIZES = 1, 8
DECODING_KEYS = 200, 2000
HEAD_DIMS = 64, 80, 96, 128


class Shape(NamedTuple):
    """A batch of self-attention, with one length for each row."""

    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    window: int | None = None  # how many keys a causal query sees, its own included
    causal: bool = True
    dropout_p: float = 0.0

    @property
    def is_dense(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def flops(self) -> int:
        """The operations of the forward pass, which has two matrix products. A causal mask halves them."""
        unseen = sum(max(length - self.window, 0) ** 2 for length in self.lengths) if self.window else 0
        scores = sum(length**2 for length in self.lengths) - unseen
        return (2 if self.causal else 4) * self.heads * self.head_dim * scores

    def __str__(self) -> str:
        rows = f"{len(self.lengths)} x {self.lengths[0]}" if self.is_dense else f"{len(self.lengths)} ragged rows"
        parts = [rows, f"{self.heads}/{self.kv_heads}/{self.head_dim}"]
        if self.window:
            parts.append(f"window {self.window}")
        if not self.causal:
            parts.append("not causal")
        if self.dropout_p:
            parts.append(f"dropout {self.dropout_p}")
        return ", ".join(parts)


class PagedShape(NamedTuple):
    """A causal batch over a paged cache. A row's queries are the last of its keys."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 64


def draw_shapes(seed: int, count: int = 16) -> list[Shape]:
    """Causal batches, shortest rows first. The rows of a batch are equal, since cuDNN takes no others."""
    draw, shapes = random.Random(seed), []
    for _ in range(count):
        length = round(math.exp(draw.uniform(*map(math.log, ROW_LENGTHS))))
        rows = draw.randint(cdiv(BATCH_TOKENS[0], length), BATCH_TOKENS[1] // length)
        group = draw.randint(*GROUP_SIZES)
        kv_heads = draw.randint(cdiv(QUERY_HEADS[0], group), QUERY_HEADS[1] // group)
        shapes.append(Shape((length,) * rows, group * kv_heads, kv_heads, draw.choice(HEAD_DIMS)))
    return sorted(shapes, key=lambda shape: shape.lengths[0])


def draw_mixed_batch(seed: int, decoding_rows: int = 256, chunk: int = 2048) -> PagedShape:
    """One step of continuous batching: rows that decode one token, and then the first chunk of a prompt."""
    draw = random.Random(seed)
    keys = [draw.randint(*DECODING_KEYS) for _ in range(decoding_rows)]
    return PagedShape((*[1] * decoding_rows, chunk), (*keys, chunk))


RAGGED_LENGTHS = (
    178, 174, 393, 333, 1057, 918, 370, 73, 658, 158, 675, 650, 548, 1501, 1346, 394,
    145, 107, 820, 1006, 844, 121, 362, 2611, 967, 290, 421, 581, 1720, 2054, 1154, 230,
)  # fmt: skip
RAGGED_SHAPES = (
    Shape(RAGGED_LENGTHS),
    Shape(tuple(20 + row * 37 % 237 for row in range(400))),
    Shape((32768,), window=4096),
)
# This is large enough for the Hopper kernels, yet the GPU finishes a call long before the host has made the next.
HOST_BOUND_SHAPE = Shape((128,) * 2)
PLAIN_SHAPE = Shape((3000,) * 4)
OPTION_SHAPES = (
    PLAIN_SHAPE._replace(dropout_p=0.1),
    PLAIN_SHAPE._replace(heads=16, head_dim=256),
    PLAIN_SHAPE._replace(head_dim=32),
    PLAIN_SHAPE._replace(heads=16, kv_heads=16, head_dim=64, causal=False),
)
LARGE_HEAD_SHAPE = Shape((8192,), heads=8, kv_heads=2, head_dim=512)
PREFILL_SHAPES = {
    "4 x 3000": PagedShape((3000,) * 4, (3000,) * 4),
    "2048 on 6000 cached": PagedShape((2048,), (6000 + 2048,)),
}
