"""One layer's pages: how keys and values lie in memory."""

import torch
from torch import Tensor

from ..ops.fp8 import FP8, from_fp8, to_fp8
from .block_table import PAGE_SIZE

# The static FP8 scales of keys and of values. Without one, each token's head has its own.
StaticScales = tuple[Tensor | None, Tensor | None]


class Pool:
    """`pages` is `(2, capacity, PAGE_SIZE, kv_heads, head_dim)`: keys, then values. Slots run across pages."""

    def __init__(self, capacity: int, heads: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.heads, self.dtype, self.device = tuple(heads), dtype, device
        self.pages = self._allocate(capacity)

    def _allocate(self, capacity: int) -> Tensor:
        with torch.inference_mode(False):  # a tensor from inference mode could not be written outside it
            return self._new_pages(max(capacity, 1))

    def _new_pages(self, capacity: int) -> Tensor:
        return torch.empty(2, capacity, PAGE_SIZE, *self.heads, dtype=self.dtype, device=self.device)

    def grow(self, capacity: int) -> None:
        if (held := self.pages.shape[1]) < capacity:
            grown = self._allocate(capacity)
            grown[:, :held] = self.pages
            self.pages = grown

    def write(self, slots: Tensor, states: Tensor, static: StaticScales) -> None:
        """`states` is `(2, tokens, kv_heads, head_dim)`."""
        if states.requires_grad or states.dtype != self.dtype:
            states = states.detach().to(self.dtype)
        self.pages.flatten(1, 2).index_copy_(1, slots, states)

    def read(self, part: int, slots: Tensor) -> Tensor:
        """A copy of keys (`part` 0) or values, `(tokens, kv_heads, head_dim)` in `dtype`."""
        return self.pages[part].flatten(0, 1).index_select(0, slots)


class Fp8Pool(Pool):
    """`pages` is `(2, capacity, kv_heads, bytes)`. Each head has its e4m3 codes, then an fp32 scale for each token.

    Keys are `(PAGE_SIZE, head_dim)`, and values the transpose, as the FP8 tensor cores take them. They multiply whole
    pages, so every code is finite, written or not, and a NaN is held by its scale.
    """

    def _new_pages(self, capacity: int) -> Tensor:
        kv_heads, head_dim = self.heads
        return torch.zeros(2, capacity, kv_heads, PAGE_SIZE * (head_dim + 4), dtype=torch.uint8, device=self.device)

    def _views(self, part: int) -> tuple[Tensor, Tensor]:
        """Codes, as bytes, and scales: `(capacity, PAGE_SIZE, kv_heads, head_dim or 1)`."""
        codes, scales = self.pages[part].split([PAGE_SIZE * self.heads[1], PAGE_SIZE * 4], dim=-1)
        codes = codes.unflatten(-1, (-1, PAGE_SIZE)).mT if part else codes.unflatten(-1, (PAGE_SIZE, -1))
        return codes.transpose(1, 2), scales.view(torch.float32).transpose(1, 2)[..., None]

    def write(self, slots: Tensor, states: Tensor, static: StaticScales) -> None:
        places = slots // PAGE_SIZE, slots % PAGE_SIZE
        for part, (held_codes, held_scales) in enumerate(map(self._views, range(2))):
            codes, scales = to_fp8(states[part], static[part])
            is_finite = states[part].isfinite().all(-1, keepdim=True)
            held_codes[places] = codes.view(torch.uint8).where(is_finite, 0)
            held_scales[places] = scales.where(is_finite, torch.nan)

    def read(self, part: int, slots: Tensor) -> Tensor:
        codes, scales = (view[slots // PAGE_SIZE, slots % PAGE_SIZE] for view in self._views(part))
        return from_fp8(codes.view(FP8), scales, self.dtype)
