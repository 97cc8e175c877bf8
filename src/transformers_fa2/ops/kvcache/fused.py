"""The fused decoder's kernels that write and read a paged cache. Importing this needs Triton.

They find the pages through addresses that are held in tensors, so one CUDA graph serves any cache.
"""

import numpy as np
import torch
from torch import Tensor

from ...kernels.append import Fp8Cache, can_fuse_norms, rotate_append
from ...kernels.attention import Scoring
from ...kernels.attention.paged import Pages, attend_to_pages
from ...kernels.attention.splits import MAX_SPLITS, splits_to_fill
from ..attention import Options

__all__ = ["Fp8Cache", "can_fuse_norms", "count_splits", "decode_pages", "rotate_append"]

# Below this length, half of `MAX_SPLITS` would have no tile of keys, and would only slow the merge.
SHORT_ROW = 2048


def count_splits(device: torch.device, programs: int, lengths: np.ndarray, is_fp8: bool) -> int:
    """Into how many parts each row's keys are split, given the unsplit grid's `programs` and the rows' `lengths`.

    It is enough to fill the GPU, and more where a few long rows would keep it waiting. Each choice is another graph.
    """
    splits = splits_to_fill(device, programs, is_fp8)
    if splits == MAX_SPLITS and lengths.max() < SHORT_ROW:
        return MAX_SPLITS // 2
    is_skewed = len(lengths) >= 4 and lengths.max() > max(2048, 3 * lengths.sum() / len(lengths))
    return min(8 * splits, MAX_SPLITS) if is_skewed else splits


def decode_pages(
    q: Tensor,
    pools: tuple[Tensor, Tensor],
    block_table: Tensor,
    seq_lens: Tensor,
    options: Options,
    *,
    kv_heads: int,
    page_size: int,
    is_fp8: bool,
    splits: int,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    """Causal attention for q of `(rows, queries, heads, head_dim)`. `pools` and `block_table` hold addresses.

    With `cu_seqlens_q`, q is one row that holds the queries of all, and `seq_lens` holds the offsets of the keys.
    """
    head_dim = q.shape[3]
    strides = page_size * kv_heads * head_dim, kv_heads * head_dim, head_dim
    pages = Pages(*pools, None if is_fp8 else (strides, strides), kv_heads, head_dim, page_size, block_table, seq_lens)
    scoring = Scoring(options.softmax_scale, options.softcap or None)
    return attend_to_pages(q, pages, (options.left, 0), scoring, splits, cu_seqlens_q)[0]
