"""Attention for one step of a `FlashCache`: append the new keys and values, then attend to the pages."""

from torch import Tensor

from ..cache import PAGE_SIZE, CacheStep, Fp8Pool, LayerGroup, Pool
from ..ops.attention import AttentionArgs, Offsets, attend
from ..ops.availability import inference_obstacle, is_hopper
from ..ops.fp8 import has_fp8_tensor_cores
from ..ops.kvcache import attend_to_fp8_pages
from .metadata import AttentionMetadata

# On a GPU a dense batch goes to cuDNN, which plans anew for each length. That pays only for long prompts.
MIN_DENSE_LENGTH = 4096
# With more queries for each key than this, it is faster to copy the keys out of their pages and use the kernel for
# contiguous keys. On Hopper that kernel reads 16-bit pages too, so those are never copied for speed.
MAX_MEAN_QUERIES_IN_PLACE = 256


def attend_paged(metadata: AttentionMetadata, layer: int, args: AttentionArgs, backend: str) -> Tensor:
    """The states, and the result, are laid out as the layers see them."""
    step = metadata.cache_step
    assert step is not None
    q, k, v = (states[0] if metadata.is_flat else metadata.unpad(states)[0] for states in args[:3])
    pool, group = step.block_manager.write(layer, step, k, v), step.block_manager.group_of[layer]
    if step.is_decode and not (args.needs_gradient or args.options.dropout_p or isinstance(pool, Fp8Pool)):
        rows, (k_pages, v_pages) = q.unflatten(0, (len(step.counts), -1)), pool.pages.unbind()
        reader = step.reader(group, q.device, args.options)
        output = reader.attend(args._replace(q=rows, k=k_pages, v=v_pages), backend)[0].flatten(0, 1)
    else:
        documents = metadata.cu_seqlens_q if metadata.is_packed else None
        output = attend_ragged(step, group, pool, args._replace(q=q, k=k, v=v), backend, documents)
    return output[None] if metadata.is_flat else metadata.pad(output[None])


def attend_ragged(
    step: CacheStep, group: LayerGroup, pool: Pool, args: AttentionArgs, backend: str, documents: Offsets | None = None
) -> Tensor:
    """Attention for any number of new tokens a row, whose keys have been written to the pool.

    The states are `(tokens, heads, head_dim)`. In a packed prefill, `documents` replaces the rows.
    """
    if documents is not None or not _reads_in_place(step, group, pool, args, backend):
        return _attend_gathered(step, group, pool, args, backend, documents)
    device, (k_pages, v_pages) = args.q.device, pool.pages.unbind()
    queries, keys, table = step.cu_seqlens_q(device), step.cu_seqlens_k(device), step.block_table(group, device)
    args = args._replace(q=args.q[None], k=k_pages, v=v_pages, queries=queries, keys=keys, block_table=table)
    return (attend_to_fp8_pages(args, PAGE_SIZE) if isinstance(pool, Fp8Pool) else attend(args, backend)[0])[0]


def _reads_in_place(step: CacheStep, group: LayerGroup, pool: Pool, args: AttentionArgs, backend: str) -> bool:
    q = args.q
    if not step.has_past or not step.stores_every_token(group) or args.needs_gradient or args.options.dropout_p:
        return False
    if pool.dtype != q.dtype or inference_obstacle(backend, q.device, q.dtype, q.shape[2]):
        return False
    has_few_queries = step.mean_queries_per_key <= MAX_MEAN_QUERIES_IN_PLACE
    if isinstance(pool, Fp8Pool):
        return has_few_queries and (q.is_cpu or has_fp8_tensor_cores(q.device))
    return has_few_queries or is_hopper(q.device)


def _attend_gathered(
    step: CacheStep, group: LayerGroup, pool: Pool, args: AttentionArgs, backend: str, documents: Offsets | None
) -> Tensor:
    """Copy the cached keys out of the pages, and attend to them as a packed batch.

    The new keys come from `args` and not from the pages: they carry gradients, and a window may not have stored all.
    """
    q, k, v = args[:3]
    queries: Offsets | None = step.cu_seqlens_q(q.device) if documents is None else documents.to(q.device)
    keys, rows = queries, 1
    if step.has_past:
        keys, slots, new = step.visible_slots(group, q.device)
        k, v = (pool.read(part, slots).to(fresh.dtype).index_copy_(0, new, fresh) for part, fresh in enumerate((k, v)))
    elif documents is None and step.uniform_count >= (MIN_DENSE_LENGTH if q.is_cuda else 1):
        queries, keys, rows = None, None, len(q) // step.uniform_count
    q, k, v = (states.unflatten(0, (rows, len(states) // rows)) for states in (q, k, v))
    return attend(args._replace(q=q, k=k, v=v, queries=queries, keys=keys), backend)[0].flatten(0, 1)
