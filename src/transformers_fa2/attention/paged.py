"""Attention for one step of a `FlashCache`: append the new keys and values, then attend to the pages."""

from torch import Tensor

from ..cache import CacheStep, Fp8Pool, Pool
from ..ops.attention import AttentionArgs, Offsets, attend
from .metadata import AttentionMetadata

# On a GPU a dense batch goes to cuDNN, which plans anew for each length. That pays only for long prompts.
MIN_DENSE_LENGTH = 4096


def attend_paged(metadata: AttentionMetadata, layer: int, args: AttentionArgs, backend: str) -> Tensor:
    """The states, and the result, are laid out as the layers see them."""
    step = metadata.cache_step
    assert step is not None
    q, k, v = (states[0] if metadata.is_flat else metadata.unpad(states)[0] for states in args[:3])
    pool = step.block_manager.write(layer, step, k, v)
    if step.is_decode and not (args.needs_gradient or args.options.dropout_p or isinstance(pool, Fp8Pool)):
        rows, (k_pages, v_pages) = q.unflatten(0, (len(step.counts), -1)), pool.pages.unbind()
        output = step.reader(q.device, args.options).attend(rows, k_pages, v_pages, backend)[0].flatten(0, 1)
    else:
        documents = metadata.cu_seqlens_q if metadata.is_packed else None
        output = attend_gathered(step, pool, args._replace(q=q, k=k, v=v), backend, documents)
    return output[None] if metadata.is_flat else metadata.pad(output[None])


def attend_gathered(
    step: CacheStep, pool: Pool, args: AttentionArgs, backend: str, documents: Offsets | None = None
) -> Tensor:
    """Copy the cached keys out of the pages, and attend to them as a packed batch.

    The states are `(tokens, heads, head_dim)`. The new keys come from `args` and not from the pages: they carry
    gradients, and a window may not have stored them all. In a packed prefill, `documents` replaces the rows.
    """
    q, k, v = args[:3]
    queries: Offsets | None = step.cu_seqlens_q(q.device) if documents is None else documents.to(q.device)
    keys, rows = queries, 1
    if step.has_past:
        keys, slots, new = step.visible_slots(q.device)
        k, v = (pool.read(part, slots).to(fresh.dtype).index_copy_(0, new, fresh) for part, fresh in enumerate((k, v)))
    elif documents is None and step.uniform_count >= (MIN_DENSE_LENGTH if q.is_cuda else 1):
        queries, keys, rows = None, None, len(q) // step.uniform_count
    q, k, v = (states.unflatten(0, (rows, len(states) // rows)) for states in (q, k, v))
    return attend(args._replace(q=q, k=k, v=v, queries=queries, keys=keys), backend)[0].flatten(0, 1)
