"""The decode kernel beside its peers, at Mistral-7B's heads."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from ...ops.kvcache import flash_attn_with_kvcache
from .measuring import graph_seconds
from .peers import find_fa3, sdpa, with_ratios
from .report import Row

SHAPES = ((1, 4096), (1, 32768), (7, 32768), (64, 2048), (256, 512))
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
# Each contender goes through this many bytes of different caches, so that none is served from L2.
ROTATION_BYTES = 400_000_000


def _measure(rows: int, length: int, device: torch.device) -> Row:
    size = 2 * rows * length * KV_HEADS * HEAD_DIM * 2
    q = torch.randn(rows, 1, HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
    count = max(2, min(16, ROTATION_BYTES // size + 1))
    caches = torch.randn(count, 2, rows, KV_HEADS, length, HEAD_DIM, dtype=q.dtype, device=device).transpose(3, 4)
    contenders: dict[str, Callable[..., Any]] = {
        "ours": functools.partial(flash_attn_with_kvcache, backend="triton"),
        "FA2": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION, causal=False),
        "cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION, causal=False),
    }
    if fa3 := find_fa3(device):
        contenders["FA3"] = functools.partial(fa3.flash_attn_func, num_splits=0)
    rates = {
        name: size / graph_seconds([functools.partial(contender, q, k, v) for k, v in caches]) / 1e12
        for name, contender in contenders.items()
    }
    return {"shape": f"{rows} x {length}", **rates}


def decode_kernel(device: torch.device) -> list[Row]:
    """Terabytes of cache read a second, the merge of the splits included."""
    return with_ratios([_measure(rows, length, device) for rows, length in SHAPES])
