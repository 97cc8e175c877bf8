"""A family's decode step over one of stock's caches, on the kernel that decodes over pages.

On Hopper SDPA picks cuDNN, which plans again for each number of keys, and that takes longer than the rest of the step.
"""

from typing import Any

import torch
from torch import Tensor

from ..ops.attention import AttentionArgs
from ..ops.attention.backends.triton import MAX_DECODE_QUERIES
from ..ops.availability import inference_obstacle, is_hopper
from ..ops.fusing import is_watched
from ..ops.host_copy import upload
from ..ops.kvcache import CacheReader
from .metadata import AttentionMetadata, LayerMask


def decodes_over_a_stock_cache(mask: Any, q: Tensor, backend: str) -> bool:
    """Only a family's own forward pass marks the metadata of a cached batch as final."""
    if not isinstance(mask, LayerMask) or not (mask.metadata.past_length and mask.metadata.is_final):
        return False
    if mask.metadata.query_length > MAX_DECODE_QUERIES or is_watched(q):
        return False
    is_chosen = backend == "triton" or (backend == "auto" and is_hopper(q.device))
    return is_chosen and inference_obstacle(backend, q.device, q.dtype, q.shape[3]) is None


def attend_to_stock_cache(mask: Any, args: AttentionArgs, backend: str) -> Tensor | None:
    """Each row's keys are one page. The result is None unless all padding is on the left of the cached keys."""
    if args.needs_gradient or args.options.dropout_p:
        return None
    device, keys = args.q.device, args.k.shape[1]
    if (name := ("left_pad", device)) not in mask.shared:
        mask.shared[name] = _left_padding(mask.metadata, device)
    is_left_padded, left_pad = mask.shared[name]
    if not is_left_padded:
        return None
    shape = args.q.shape[0], args.q.shape[1]
    return CacheReader(device, shape, args.options, keys, None, None, keys, left_pad=left_pad).attend(args, backend)[0]


def _left_padding(metadata: AttentionMetadata, device: torch.device) -> tuple[bool, Tensor | None]:
    """Whether the rows are padded in no other way, and how many of each row's first keys are padding."""
    if metadata.token_mask is None:
        return True, None
    real = metadata.token_mask[:, metadata.num_evicted :]
    if not metadata.real_queries().all() or (real[:, :-1] & ~real[:, 1:]).any():
        return False, None
    return True, upload((~real).sum(1, dtype=torch.int32), device)
