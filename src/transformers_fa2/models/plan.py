"""How attention runs on one batch: worked out once a forward pass, and read by every layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from ..cache import FlashCache
from ..compat import CACHE
from ..ops.attention import AttentionArgs, Options, as_integer, attend
from ..ops.host_copy import upload
from ..padding import Batch, describe_batch
from .history import HISTORY_ATTRIBUTE, History, check_continuation
from .paged import PagedAttention
from .stock_cache import CachedKeys

# The keyword that takes a `Sealed` plan through the stock decoder layers.
PLAN = "fa2_plan"


def empty_mask(like: Tensor) -> Tensor:
    """Given any 4-D mask, the stock forward builds none."""
    return like.new_empty((0, 0, 0, 0), dtype=torch.bool)


def is_explicit(attention_mask: Tensor | None) -> bool:
    """Whether this is a 4-D mask with content, and not `empty_mask`."""
    return isinstance(attention_mask, Tensor) and attention_mask.ndim == 4 and attention_mask.shape[-1] > 0


def wants_weights(config: PreTrainedConfig, kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("output_attentions", config.output_attentions))


def reach_of(window: int | None, is_causal: bool) -> tuple[int, int]:
    """`left` and `right` of `Options`. Stock's two-sided window is one token wider than its causal one."""
    if window is None:
        return -1, 0 if is_causal else -1
    window = as_integer("sliding_window", window)
    return (window - 1, 0) if is_causal else (window, window)


@dataclass(frozen=True)
class Plan:
    batch: Batch
    keys: CachedKeys | None  # None under a 4-D mask, which says it all
    left: int = -1  # as in `Options`
    right: int = 0
    flat: bool = False  # whether the layers see `(1, real tokens)` and not `(rows, columns)`
    reads_pages: bool = False  # whether the batch sees exactly the tokens that its `FlashCache` holds
    paged: PagedAttention | None = None  # that cache's step, once it is open

    def attend_paged(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout_p: float, backend: str
    ) -> Tensor:
        """Append to the `FlashCache`, and attend to it."""
        assert self.paged is not None
        q, k, v = ((states if self.flat else self.batch.unpad(states)).squeeze(0) for states in (query, key, value))
        options = Options(scale, self.left, self.right, dropout_p)
        output = self.paged.write_and_attend(layer, q, k, v, options, backend).unsqueeze(0)
        return output if self.flat else self.batch.pad(output)

    def to_rows(self, states: Tensor) -> Tensor:
        return self.batch.pad(states) if self.flat else states

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, from_cache: bool, scale: float, dropout_p: float, backend: str
    ) -> Tensor:
        """States are `(batch, length, heads, head_dim)`, laid out as the layers see them or as the cache holds them."""
        batch = self.batch
        if from_cache and self.keys is not None:
            located = self.keys
            if self.reads_pages:  # but this layer has called `update`, as a user's own forward does
                located = CachedKeys.locate(batch, 0, located.width, self.left, query.device)
            key, value = located.select(key), located.select(value)
            queries, keys = located.query_offsets, located.offsets
        elif batch.past:
            raise ValueError(
                f"The batch continues {batch.past} cached columns, but the layer got no cache. Gradient checkpointing "
                "drops it: turn that off to train on a cache or a prefix."
            )
        else:
            queries = keys = batch.offsets
            if queries is not None and not self.flat:
                key, value = batch.unpad(key), batch.unpad(value)

        options = Options(scale, self.left, self.right, dropout_p)
        if queries is None or keys is None:
            return attend(AttentionArgs(query, key, value, None, None, options), backend)[0]
        query = query if self.flat else batch.unpad(query)
        args = AttentionArgs(query, key, value, queries.to(query.device), keys.to(query.device), options)
        output = attend(args, backend)[0]
        return output if self.flat else batch.pad(output)

    def layer_mask(self, given: Tensor | None, like: Tensor, need_weights: bool) -> Tensor:
        """The 4-D mask to hand to the layers. It is empty if none is needed."""
        if self.keys is None and given is not None:
            return given
        if need_weights and self.keys is not None:
            return self._explicit_mask(self.keys, like.device)
        return empty_mask(like)

    def _explicit_mask(self, keys: CachedKeys, device: torch.device) -> Tensor:
        """`(rows, 1, columns, keys.width)`: True where `attend` would let a query see a key."""
        batch = self.batch
        real = batch.real_columns()
        # Number the real tokens along each row; padding, unwritten slots and other documents never match.
        ranks, documents = real.cumsum(1), real.long() - 1
        if batch.is_packed and batch.documents is not None:
            documents = batch.documents
        ranks, documents = (upload(tensor, device) for tensor in (ranks, documents))
        distance = ranks[:, None, keys.first :] - ranks[:, batch.past :, None]
        key_documents = documents[:, None, keys.first :]
        seen = (key_documents == documents[:, batch.past :, None]) & (key_documents >= 0)
        if self.left >= 0:
            seen &= distance >= -self.left
        if self.right >= 0:
            seen &= distance <= self.right
        return torch.nn.functional.pad(seen, (0, keys.width - keys.written)).unsqueeze(1)

    def leave_history(self, cache: Cache | None, layer: int = 0) -> None:
        if cache is not None and layer == 0:
            setattr(cache, HISTORY_ATTRIBUTE, None if self.keys is None else History.after(self.batch))


class Sealed:
    """Hides a plan from wrappers that move a call's tensors, and rebuild its dataclasses and tuples for that."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def make_plan(
    config: PreTrainedConfig, window: int | None, inputs: Tensor, kwargs: dict[str, Any], layer: int = 0
) -> Plan:
    """Plan for `inputs`, `(rows, columns, ...)`, given the keywords of a stock forward."""
    shape = inputs.shape[0], inputs.shape[1]
    mask, cache = kwargs.get("attention_mask"), kwargs.get(CACHE)
    if mask is not None and not isinstance(mask, Tensor):
        raise ValueError(f"attention_mask must be a 2-D or 4-D tensor, not {type(mask).__name__}.")
    if is_explicit(mask):
        return Plan(Batch(*shape), None)

    is_causal = kwargs.get("is_causal")
    left, right = reach_of(window, getattr(config, "is_causal", True) if is_causal is None else is_causal)

    past, width, first = 0, shape[1], 0
    if cache is not None:
        past, (width, first) = cache.get_query_offset(layer), cache.get_mask_sizes(shape[1], layer)
    positions, offsets = kwargs.get("position_ids"), (kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k"))
    batch = describe_batch(shape, inputs.device, mask, positions, *offsets, past=past, slots=width)
    reads_pages = False
    if isinstance(cache, FlashCache):
        batch, reads_pages = cache.reconcile(batch)
    if batch.past and layer == 0:
        check_continuation(getattr(cache, HISTORY_ATTRIBUTE, None), batch, first)
    keys = CachedKeys(0, width, width) if reads_pages else CachedKeys.locate(batch, first, width, left, inputs.device)
    return Plan(batch, keys, left, right, reads_pages=reads_pages)
