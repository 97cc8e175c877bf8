"""Attention of a padded or packed batch by the variable-length kernels, which spend nothing on padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.attention import AttentionArgs, Offsets, attend
from .metadata import AttentionMetadata, LayerMask


def attend_to_real_tokens(
    metadata: AttentionMetadata, args: AttentionArgs, mask: Tensor | None, backend: str
) -> Tensor:
    assert metadata.cu_seqlens_q is not None
    q, documents = args.q, metadata.cu_seqlens_q.to(args.q.device)
    if metadata.is_flat:
        return attend(args._replace(queries=documents, keys=documents), backend)[0]

    # In cross attention the mask is not the queries', and some encoders read their outputs at padded positions.
    keeps_queries = not metadata.is_packed and max(args.options.left, args.options.right) < 0
    offsets = None
    if metadata.token_indices is not None and not torch.compiler.is_compiling():
        shared, key = mask.shared if isinstance(mask, LayerMask) else {}, (keeps_queries, q.shape[1], q.device)
        if key not in shared:
            shared[key] = _offsets_in_place(metadata, *key)
        offsets = shared[key]
    if offsets is not None:
        args = args._replace(
            k=args.k.flatten(0, 1)[None], v=args.v.flatten(0, 1)[None], queries=offsets[0], keys=offsets[1]
        )
    else:
        queries = Offsets.evenly_spaced(q.shape[0], q.shape[1], q.device) if keeps_queries else documents
        args = args._replace(k=metadata.unpad(args.k), v=metadata.unpad(args.v), queries=queries, keys=documents)
        if not keeps_queries:
            return metadata.pad(attend(args._replace(q=metadata.unpad(q)), backend)[0])
    return attend(args._replace(q=q.flatten(0, 1)[None]), backend)[0].reshape(*q.shape[:3], -1)


def _offsets_in_place(
    metadata: AttentionMetadata, keeps_queries: bool, query_length: int, device: torch.device
) -> tuple[Offsets, Offsets] | None:
    """Offsets into the padded rows as they lie, so that nothing is copied. None if a document has padding inside it.

    The padding before each document forms two more sequences, one with no keys and one with no queries.
    """
    assert metadata.cu_seqlens_q is not None
    bounds = metadata.cu_seqlens_q.on_host().unique_consecutive().long()
    places = metadata.real_queries().flatten().nonzero()[:, 0]
    starts, ends = places[bounds[:-1]], places[bounds[1:] - 1] + 1
    if not len(places) or not torch.equal(ends - starts, bounds.diff()):
        return None
    keys = torch.stack((F.pad(ends[:-1], (1, 0)), starts, ends), dim=1)
    if keeps_queries:
        starts = starts // metadata.query_length * query_length
        ends = starts + query_length
    queries = torch.stack((starts, starts, ends), dim=1)
    both = F.pad(torch.stack((queries.flatten(), keys.flatten())), (1, 0))
    both = both[:, F.pad(both.diff().any(0), (1, 0), value=True)]  # without the sequences that have neither
    return Offsets.from_host(both[0], device), Offsets.from_host(both[1], device)
