"""Attention of ragged queries to FP8 pages, which are read in place."""

from torch import Tensor

from ..attention import AttentionArgs
from ..attention.backends.triton import scoring_of
from ..fp8 import FP8


def attend_to_fp8_pages(args: AttentionArgs, page_size: int) -> Tensor:
    """`args` has a block table, and its k and v are the two halves of a `cache.pool.Fp8Pool`'s `pages`."""
    from ...kernels.attention.paged import Pages, attend_to_pages

    (queries, keys), kv_heads, head_dim = args.offsets(), args.k.shape[1], args.q.shape[3]
    k, v = args.k.view(FP8), args.v.view(FP8)
    pages = Pages(k, v, None, kv_heads, head_dim, page_size, args.block_table, keys.cu_seqlens)
    return attend_to_pages(args.q, pages, args.options.window, scoring_of(args), 0, queries.cu_seqlens)[0]
