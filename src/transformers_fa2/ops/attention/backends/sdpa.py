"""Attention by torch's `scaled_dot_product_attention` (SDPA), which brings its own autograd.

A dense batch goes to it as it is. Packed sequences of similar lengths are padded into a dense batch, so that the work
follows the real tokens and takes few calls. That serves GPUs that have no flash kernel, and short sequences on a CPU.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...availability import HALF_TYPES, capability, without_autocast
from ...host_copy import upload
from ..args import AttentionArgs, Options, Support, vector_aligned, within_window
from .aten_flash import MAX_SEQUENCES

CPU_SUPPORT = Support(("dropout", "deterministic"))
GPU_SUPPORT = Support(("dropout",))


def obstacle(args: AttentionArgs) -> str | None:
    return (GPU_SUPPORT if args.q.is_cuda else CPU_SUPPORT).obstacle(args.features(args.needs_gradient), 0)


def needs_no_mask(options: Options, queries: int, keys: int) -> bool:
    """Whether `is_causal` says it all. SDPA aligns that mask with the first key, and flash attention with the last."""
    if 0 <= options.left < keys - 1:
        return False
    return options.right < 0 or queries == 1 or (options.right == 0 and queries == keys)


def attend_dense(q: Tensor, k: Tensor, v: Tensor, options: Options, mask: Tensor | None = None) -> Tensor:
    """For states of `(batch, length, heads, head_dim)`. A mask replaces the window of `options`."""
    q, k, v = ((vector_aligned(tensor) if tensor.is_cuda else tensor).transpose(1, 2) for tensor in (q, k, v))
    if q.is_cuda and q.shape[1] != k.shape[1] and not (mask is None and _has_gqa_kernel(q, v)):
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    with without_autocast(q.device):
        return F.scaled_dot_product_attention(
            q,
            k,
            v,
            mask,
            dropout_p=options.dropout_p,
            # The conditional expressions turn symbolic booleans into plain ones under `torch.compile`.
            is_causal=True if mask is None and options.right == 0 and q.shape[2] > 1 else False,  # noqa: SIM210
            scale=options.softmax_scale,
            enable_gqa=True if q.shape[1] != k.shape[1] else False,  # noqa: SIM210
        ).transpose(1, 2)


def _has_gqa_kernel(q: Tensor, v: Tensor) -> bool:
    """Elsewhere the only SDPA kernel that takes grouped heads holds all the scores in memory."""
    return q.dtype in HALF_TYPES and q.shape[3] == v.shape[3] <= 256 and _has_flash_kernel(q.device)


@torch.compiler.assume_constant_result
def _has_flash_kernel(device: torch.device) -> bool:
    return bool(torch.version.hip) or capability(device) >= (8, 0)


class Bucket(NamedTuple):
    """Sequences of similar lengths, padded on the right with copies of their own last token."""

    queries: Tensor  # (sequences, longest) token indices
    keys: Tensor  # likewise
    real_queries: Tensor  # the indices of those in `queries.flatten()` that are no padding
    real_tokens: Tensor  # their token indices
    lengths: Tensor  # (2, sequences, 1, 1): of the queries, and of the keys
    are_square: bool  # whether each sequence has as many queries as keys


@functools.lru_cache(maxsize=4)  # every layer asks for the same
def _buckets(query_offsets: tuple[int, ...], key_offsets: tuple[int, ...], device: torch.device) -> list[Bucket]:
    with torch.inference_mode(False):  # a later call may need gradients
        offsets = torch.tensor((query_offsets, key_offsets), device="cpu")
        starts, lengths = offsets[:, :-1], offsets.diff()
        buckets = []
        groups = group_by_length(lengths.amax(0) * (lengths.amin(0) > 0))
        for members in (some for group in groups for some in group.split(MAX_SEQUENCES)):
            own = lengths[:, members, None]
            places = [torch.arange(int(side.max()), device="cpu") for side in own]
            tokens = [starts[side, members, None] + places[side].minimum(own[side] - 1) for side in range(2)]
            real = (places[0] < own[0]).flatten().nonzero()[:, 0]
            tensors = *tokens, real, tokens[0].flatten()[real], own[..., None]
            queries, keys, real, real_tokens, sizes = (upload(tensor, device) for tensor in tensors)
            buckets.append(Bucket(queries, keys, real, real_tokens, sizes, are_square=torch.equal(own[0], own[1])))
        return buckets


def group_by_length(lengths: Tensor) -> list[Tensor]:
    """The indices of the nonzero `lengths`, in groups that at most double in size if padded to their longest."""
    lengths, order = lengths.sort(descending=True)
    groups, start, end = [], 0, int(lengths.count_nonzero())
    while start < end:
        rest = lengths[start:end]
        count = int((rest[0] * torch.arange(1, len(rest) + 1, device="cpu") <= 2 * rest.cumsum(0)).sum())
        groups.append(order[start : start + count])
        start += count
    return groups


def _gather(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.index_select(0, indices.flatten()).view(*indices.shape, *tokens.shape[1:])


def attend_in_buckets(args: AttentionArgs) -> Tensor:
    options, (q, k, v) = args.options, (tensor.flatten(0, 1) for tensor in args[:3])
    out = q.new_zeros((*q.shape[:2], v.shape[2]))
    for bucket in _buckets(*(tuple(side.on_host().tolist()) for side in args.offsets()), q.device):
        queries, keys = bucket.queries.shape[1], bucket.keys.shape[1]
        states = _gather(q, bucket.queries), _gather(k, bucket.keys), _gather(v, bucket.keys)
        if bucket.are_square and options.right == 0 and needs_no_mask(options, queries, keys):
            part = attend_dense(*states, options)  # no real query sees the padding on its right
        else:
            query_lengths, key_lengths = bucket.lengths
            key_places = torch.arange(keys, device=q.device)
            query_places = torch.arange(queries, device=q.device)[:, None] + key_lengths - query_lengths
            visible = (key_places < key_lengths) & within_window(query_places, key_places, options)
            sees_nothing = ~visible.any(2, keepdim=True)
            part = attend_dense(*states, options, (visible | sees_nothing)[:, None])
            part = part.masked_fill(sees_nothing[..., None], 0)
        out.index_copy_(0, bucket.real_tokens, part.flatten(0, 1).index_select(0, bucket.real_queries))
    return out.unflatten(0, args.q.shape[:2])
