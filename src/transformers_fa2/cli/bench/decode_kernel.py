"""The decode kernel beside its peers, at Mistral-7B's heads."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend

from ...cache import PAGE_SIZE, Fp8Pool
from ...ops.attention import Options
from ...ops.kvcache import flash_attn_with_kvcache
from ..report import Row
from .measuring import graph_seconds
from .peers import find_fa3, sdpa, with_ratios

SHAPES = ((1, 4096), (1, 32768), (7, 32768), (64, 2048), (256, 512))
FP8_SHAPES = ((7, 32768), (120, 2048))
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


def _measure_fp8(rows: int, length: int, device: torch.device) -> Row:
    """The same keys and values: dense for the 16-bit kernel, which is its best layout, and in pages for the other."""
    from ...ops.kvcache.fused import count_splits, decode_pages

    q = torch.randn(rows, 1, HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
    states = torch.randn(2, rows, KV_HEADS, length, HEAD_DIM, dtype=q.dtype, device=device).transpose(2, 3)
    pool = Fp8Pool(rows * length // PAGE_SIZE, (KV_HEADS, HEAD_DIM), q.dtype, device)
    pool.write(torch.arange(rows * length, device=device), states.flatten(1, 2), (None, None))
    table = torch.arange(pool.pages.shape[1], dtype=torch.int32, device=device).view(rows, -1)
    addresses = torch.tensor([table.data_ptr(), table.stride(0), *(part.data_ptr() for part in pool.pages)]).to(device)
    pages = (
        (addresses[2], addresses[3]),
        addresses[:2],
        torch.full((rows,), length, device=device),
        Options(HEAD_DIM**-0.5),
    )
    splits = count_splits(device, rows * KV_HEADS, np.full(rows, length), is_fp8=True)
    decode = functools.partial(decode_pages, kv_heads=KV_HEADS, page_size=PAGE_SIZE, is_fp8=True, splits=splits)
    sixteen = graph_seconds([lambda: flash_attn_with_kvcache(q, states[0], states[1], backend="triton")] * 4)
    eight = graph_seconds([lambda: decode(q, *pages)] * 4)
    return {"shape": f"{rows} x {length}", "bfloat16": sixteen * 1e6, "FP8": eight * 1e6, "speed-up": sixteen / eight}


def fp8_decode_kernel(device: torch.device) -> list[Row]:
    return [_measure_fp8(rows, length, device) for rows, length in FP8_SHAPES]
