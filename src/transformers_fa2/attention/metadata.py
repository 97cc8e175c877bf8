"""The one description of a batch, and the mask that carries it through a stock model to its attention layers."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..cache import CacheStep
from ..ops.attention import Offsets, Options, as_integer, within_window
from ..ops.host_copy import upload
from ..ops.padding import pad_input


@dataclass(frozen=True)
class AttentionMetadata:
    """Which tokens of a `(batch_size, query_length)` batch are real, which documents they form, and what is cached.

    It is built once for a forward pass, and read by every layer's attention, by the loss and by the `ModelRunner`. A
    field is None where the batch is trivial in that respect. Every row has at least one document, which may be empty.

    Attributes:
        past_length: How many earlier positions of each row, padding included, have gone into a cache.
        token_mask: `(batch_size, past_length + query_length)`, True at real tokens, on the host.
        position_ids: `(batch_size, query_length)`, on the host.
        document_ids: `(batch_size, query_length)`, rising through the batch and -1 at padding, on the host.
        cu_seqlens_q: Where each document starts among the real tokens.
        token_indices: The places of the real tokens in the flattened batch, on the device.
        is_numbered: The mask may be what tells the documents apart.
        is_final: The layers will be given no positions or offsets that it has not taken in.
        is_traced: The inputs could not be read on the host. The three host tensors are then on the device, and the two
            fields after them are None.
        is_flat: The layers get `(1, real tokens)`, and not the rows.
        num_evicted: How many of the earliest positions a stock sliding-window cache has dropped.
        num_unwritten: How many empty slots a stock static cache returns after the keys.
        cache_step: For a `FlashCache`, the sequence lengths, the block table and the slot mapping of this pass.
    """

    batch_size: int
    query_length: int
    past_length: int = 0
    token_mask: Tensor | None = None
    position_ids: Tensor | None = None
    document_ids: Tensor | None = None
    cu_seqlens_q: Offsets | None = None
    token_indices: Tensor | None = None
    is_numbered: bool = False
    is_final: bool = False
    is_traced: bool = False
    is_flat: bool = False
    num_evicted: int = 0
    num_unwritten: int = 0
    cache_step: CacheStep | None = None

    @classmethod
    def for_cache_step(cls, step: CacheStep) -> Self:
        """For the step's tokens laid end to end."""
        return cls(1, step.num_tokens, is_final=True, is_flat=True, cache_step=step)

    @property
    def key_length(self) -> int:
        """How many positions of each row have keys, cached or new."""
        return self.past_length + self.query_length - self.num_evicted

    @property
    def is_packed(self) -> bool:
        """Whether some row is known to hold more than one document."""
        return self.cu_seqlens_q is not None and self.cu_seqlens_q.cu_seqlens.shape[0] > self.batch_size + 1

    @property
    def is_dense(self) -> bool:
        """Whether each row is one whole document."""
        return self.token_mask is None and self.document_ids is None

    @property
    def needs_mask(self) -> bool:
        """Whether it holds anything that positions or offsets could not tell a layer."""
        return self.token_mask is not None or self.num_unwritten > 0 or (self.is_numbered and self.is_packed)

    def as_mask(self) -> Tensor | None:
        """An `attention_mask` with the same padding and documents."""
        return self.token_mask if self.past_length or self.document_ids is None else self.document_ids + 1

    def real_tokens(self, device: torch.device | str = "cpu") -> Tensor:
        """`token_mask`, also where it is trivial. It is then made on `device`."""
        if self.token_mask is None:
            return torch.ones(self.batch_size, self.past_length + self.query_length, dtype=torch.bool, device=device)
        return self.token_mask

    def real_queries(self) -> Tensor:
        return self.real_tokens()[:, self.past_length :]

    def positions(self) -> Tensor:
        """`position_ids`, also where they are trivial."""
        if self.position_ids is None:
            end = self.past_length + self.query_length
            return torch.arange(self.past_length, end, device="cpu").expand(self.batch_size, -1)
        return self.position_ids

    def unpad(self, states: Tensor) -> Tensor:
        """From `(batch_size, query_length, ...)` to `(1, real tokens, ...)`."""
        flat = states.flatten(0, 1)
        return (flat if self.token_indices is None else flat.index_select(0, self.token_indices.to(flat.device)))[None]

    def pad(self, states: Tensor) -> Tensor:
        """The inverse of `unpad`, with zeros at padding."""
        flat = states.squeeze(0)
        if self.token_indices is None:
            return flat.unflatten(0, (self.batch_size, self.query_length))
        return pad_input(flat, self.token_indices.to(flat.device), self.batch_size, self.query_length)

    def visible_keys(self, options: Options, device: torch.device) -> Tensor:
        """A 4-D mask that is True where a query sees a key. A padded query that would see nothing sees everything."""
        real = upload(self.real_tokens(device), device)
        visible = real[:, None, self.num_evicted :]
        if self.document_ids is not None and (self.is_packed or self.is_traced):
            documents = upload(self.document_ids, device)
            visible = visible & ((documents[:, :, None] == documents[:, None, :]) | (documents[:, :, None] < 0))
        if options.left >= 0 or (options.right >= 0 and self.query_length > 1):
            ranks = real.cumsum(1)  # a window counts real tokens
            query_ranks, key_ranks = ranks[:, self.past_length :, None], ranks[:, None, self.num_evicted :]
            visible = visible & within_window(query_ranks, key_ranks, options)
        return (visible | ~visible.any(2, keepdim=True)).unsqueeze(1)


class LayerMask(Tensor):
    """The 2-D padding mask that flash attention gets in stock, with the batch's metadata attached.

    Every model hands its mask to its attention layers, whatever it does with other arguments. Moving or detaching the
    mask keeps what is attached. Any other operation gives a plain tensor, which attention has to read again.

    Attributes:
        sliding_window: The window that the model made this mask for. Some do not pass it to their layers.
        is_causal: Overrides what the layers say, unless it is None.
        shared: What a layer has worked out from the metadata, such as a 4-D mask, for the next layers to use again.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    metadata: AttentionMetadata
    sliding_window: int | None
    is_causal: bool | None
    shared: dict[Any, Any]

    @staticmethod
    def of(metadata: AttentionMetadata, window: int | None, device: torch.device) -> "LayerMask":
        if metadata.token_mask is None or metadata.is_flat:
            shape = metadata.batch_size, metadata.key_length
            if metadata.is_flat and metadata.token_indices is not None:
                shape = 1, metadata.token_indices.shape[0]
            values = torch.ones((), dtype=torch.bool, device=device).expand(shape)
        else:
            values = upload(metadata.token_mask[:, metadata.num_evicted :].contiguous(), device)
        mask = values.as_subclass(LayerMask)
        mask.metadata, mask.sliding_window, mask.is_causal, mask.shared = metadata, window, None, {}
        return mask

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._attach_to(super().to(*args, **kwargs))

    def detach(self) -> Tensor:
        return self._attach_to(super().detach())

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._attach_to(super().contiguous(*args, **kwargs))

    def _attach_to(self, values: Tensor) -> Tensor:
        mask = values.as_subclass(LayerMask)
        mask.__dict__.update(self.__dict__)
        return mask


def is_explicit(attention_mask: Any) -> bool:
    """Whether the mask says for each query which keys it sees, and does not just mark padding."""
    return isinstance(attention_mask, Tensor) and attention_mask.ndim == 4


def window_sides(sliding_window: int | None, is_causal: bool) -> tuple[int, int]:
    """`left` and `right` of `Options` for one of stock's masks. Its two-sided window reaches one token further."""
    if sliding_window is None:
        return -1, 0 if is_causal else -1
    size = as_integer("sliding_window", sliding_window)
    return (size - 1, 0) if is_causal else (size, size)
