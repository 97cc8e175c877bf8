"""Copy keys and values out of their pages, for the back ends that cannot read them in place."""

import torch
from torch import Tensor

from ..host_copy import upload
from .args import AttentionArgs, Implementation, Offsets


def needs_gathering(args: AttentionArgs, implementation: Implementation | None) -> bool:
    """None stands for a back end outside the custom op, none of which reads pages."""
    reads_pages = implementation is not None and "block_table" in implementation.SUPPORT.features
    return args.block_table is not None and not reads_pages


def gather_keys(args: AttentionArgs, table: Tensor, first: Tensor, lengths: Tensor) -> AttentionArgs:
    """The call with each row's keys from `first` to `lengths` as a packed batch. Those two are on the host."""
    counts, page_size = (lengths - first).clamp(min=0).long(), args.k.shape[1]
    rows = torch.repeat_interleave(counts)
    tokens = torch.arange(len(rows), device="cpu") + (lengths - counts.cumsum(0))[rows]
    rows, tokens = upload(torch.stack((rows, tokens)), args.q.device)
    places = table[rows, tokens // page_size], tokens % page_size
    k, v = (pages[places][None].to(args.q.dtype) for pages in (args.k, args.v))
    return args._replace(k=k, v=v, keys=Offsets.from_lengths(counts, args.q.device), block_table=None)


def without_pages(args: AttentionArgs) -> AttentionArgs:
    """The same call on a packed batch. It leaves out the keys behind the window, whose pages may be gone."""
    assert args.block_table is not None
    queries, lengths = (side.on_host().diff().clamp(min=0) for side in args.offsets())
    lengths = lengths.clamp(max=args.block_table.shape[1] * args.k.shape[1])
    first = (lengths - queries - args.options.left).clamp(min=0) if args.options.left >= 0 else lengths * 0
    return gather_keys(args, args.block_table, first.where(queries > 0, lengths), lengths)
