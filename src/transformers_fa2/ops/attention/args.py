"""The tensors and options of one attention call.

Inside this package q, k and v are `(batch, tokens, heads, head_dim)`. A packed batch has `batch == 1`, and offsets.
It may come without that dimension, which `attend` then adds for the back ends that need it.

With a block table, k and v are `(pages, page_size, kv_heads, head_dim)`. The head size of v may differ from the others.
"""

from typing import Any, Literal, NamedTuple, Protocol, Self, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.attention import Gradients as Gradients
from ..host_copy import upload

# The options that not every back end has.
Feature = Literal["dropout", "softcap", "sinks", "alibi_slopes", "block_table", "deterministic"]
ALL_FEATURES: tuple[Feature, ...] = get_args(Feature)


class Offsets(NamedTuple):
    """Where the sequences of a packed batch start and end."""

    cu_seqlens: Tensor  # (sequences + 1,), int32, on the device
    max_seqlen: int
    host: Tensor | None = None  # the same on the CPU, where that costs no sync

    @classmethod
    def from_host(cls, cu_seqlens: Tensor, device: torch.device) -> Self:
        host = cu_seqlens.to(torch.int32).contiguous()
        longest = int(host.diff().max()) if len(host) > 1 else 0
        return cls(upload(host, device), longest, host)

    @classmethod
    def from_lengths(cls, lengths: Tensor, device: torch.device) -> Self:
        return cls.from_host(F.pad(lengths.cumsum(0), (1, 0)), device)

    @classmethod
    def evenly_spaced(cls, sequences: int, length: int, device: torch.device) -> Self:
        on_device, host = (
            torch.arange(0, sequences * length + 1, length, dtype=torch.int32, device=place)
            for place in (device, "cpu")
        )
        return cls(on_device, length, host)

    def on_host(self) -> Tensor:
        """The offsets on the CPU, at the cost of a sync if they are not there yet."""
        return self.cu_seqlens.cpu() if self.host is None else self.host

    def to(self, device: torch.device) -> Self:
        return self._replace(cu_seqlens=self.cu_seqlens.to(device))


class Options(NamedTuple):
    """A query sees `left` keys before its own place and `right` after it; -1 is unbounded, and causal is `right=0`.

    The last query's place is the last key's.
    """

    softmax_scale: float
    left: int = -1
    right: int = -1
    dropout_p: float = 0.0
    deterministic: bool = False
    softcap: float = 0.0  # 0 for none

    @property
    def window(self) -> tuple[int, int]:
        return self.left, self.right


class AttentionArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    queries: Offsets | None
    keys: Offsets | None
    options: Options
    sinks: Tensor | None = None  # (heads,): one more score in each softmax, which has no value
    alibi_slopes: Tensor | None = None  # (sequences, heads), contiguous fp32
    block_table: Tensor | None = None  # (sequences, pages a row), contiguous int32

    def features(self, training: bool) -> tuple[Feature, ...]:
        """The options that this call uses. Only a backward pass can fail to be deterministic."""
        options = self.options
        used: tuple[Feature, ...] = ()
        if options.dropout_p:
            used += ("dropout",)
        if options.softcap:
            used += ("softcap",)
        if self.sinks is not None:
            used += ("sinks",)
        if self.alibi_slopes is not None:
            used += ("alibi_slopes",)
        if self.block_table is not None:
            used += ("block_table",)
        if options.deterministic and (training or options.dropout_p):
            used += ("deterministic",)
        return used

    def signature(self) -> tuple[Any, ...]:
        """The shapes, types and options of the call. Calls that agree on these can share their choice of kernel.

        Only for pages does that choice also depend on the strides, the alignment and the longest lengths.
        """
        q, k, v, queries, _, options, sinks, slopes, table = self
        offsets = None if queries is None else queries.cu_seqlens.shape
        scoring = options, None if sinks is None else sinks.dtype, slopes is None
        pages = None
        if table is not None:
            pages = table.shape, self.longest, k.stride(), v.stride(), (k.data_ptr() | v.data_ptr()) % 16
        return q.shape, v.shape, q.dtype, q.device, offsets, scoring, pages

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.queries is None else self.queries.cu_seqlens.shape[0] - 1

    @property
    def needs_gradient(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        has_trained_sinks = self.sinks is not None and self.sinks.requires_grad
        return self.q.requires_grad or self.k.requires_grad or self.v.requires_grad or has_trained_sinks

    @property
    def is_empty(self) -> bool:
        if self.block_table is not None and self.block_table.numel() == 0:
            return True
        return self.q.numel() == 0 or self.k.numel() == 0 or (self.queries is not None and self.sequences == 0)

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries and the most keys in one sequence."""
        if self.queries is None or self.keys is None:
            return self.q.shape[1], self.k.shape[1]
        return self.queries.max_seqlen, self.keys.max_seqlen

    @property
    def safe_longest(self) -> tuple[int, int]:
        """`longest`, as FlashAttention-2's CUDA code must be told it.

        Told of one query at most, that code assumes exactly one in each sequence. It also takes the longest key length
        for an unbounded side of the window, which is too little where the queries are longer.
        """
        queries, keys = self.longest
        return max(queries, 2), max(queries, keys, 2)

    def offsets(self) -> tuple[Offsets, Offsets]:
        """Offsets into the tokens of all batch entries, laid end to end. A dense batch gets evenly spaced ones."""
        if self.queries is not None and self.keys is not None:
            return self.queries, self.keys
        queries, keys = (Offsets.evenly_spaced(self.sequences, length, self.q.device) for length in self.longest)
        return queries, keys


class Support(NamedTuple):
    """What a back end declares that it can compute. All take grouped heads, and any value size through `padded`."""

    features: tuple[Feature, ...]
    max_head_dim: int | None = None
    head_dim_multiple: int = 1
    needs_one_head_dim: bool = False

    def obstacle(self, features: tuple[Feature, ...], head_dim: int) -> str | None:
        for feature in features:
            if feature not in self.features:
                return f"it does not support {feature}"
        if self.max_head_dim is not None and head_dim > self.max_head_dim:
            return f"the head size is {head_dim}, and its limit is {self.max_head_dim}"
        return None

    def padded(self, args: AttentionArgs) -> AttentionArgs:
        """The call at head sizes that the back end takes. Zeros change neither the scores nor the other channels.

        Pages are never copied: the kernels that read them take any size.
        """
        given = args.q.shape[-1], args.v.shape[-1]
        head_dim, value_dim = (max(given), max(given)) if self.needs_one_head_dim else given
        head_dim += -head_dim % self.head_dim_multiple
        value_dim += -value_dim % self.head_dim_multiple
        if (head_dim, value_dim) == given or args.block_table is not None:
            return args
        q, k, v = with_head_dim(args.q, head_dim), with_head_dim(args.k, head_dim), with_head_dim(args.v, value_dim)
        return args._replace(q=q, k=k, v=v)


class Implementation(Protocol):
    """A module that computes attention inside the custom op. The call is never empty."""

    @property
    def SUPPORT(self) -> Support: ...

    def forward(self, args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor | None]:
        """The output, the `(batch, heads, tokens)` log-sum-exp, and two int64 that fix the dropout, if there is any."""

    def backward(
        self, args: AttentionArgs, grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None
    ) -> Gradients: ...


def with_head_dim(tensor: Tensor, head_dim: int) -> Tensor:
    """Pad or cut the channels."""
    return tensor if tensor.shape[-1] == head_dim else F.pad(tensor, (0, head_dim - tensor.shape[-1]))


def vector_aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if 16-byte loads cannot read it. torch's GPU kernels misread such a view without an error."""
    *outer_strides, last_stride = tensor.stride()
    aligned = last_stride == 1
    for stride in outer_strides:
        aligned = aligned and stride % 8 == 0
    if aligned and (torch.compiler.is_compiling() or tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def draw_rng_state(args: AttentionArgs) -> Tensor | None:
    """A dropout seed from the device's generator, which `manual_seed` sets and gradient checkpointing rewinds."""
    return torch.randint(2**62, (2,), device=args.q.device) if args.options.dropout_p else None


def within_window(query_places: Tensor, key_places: Tensor, options: Options) -> Tensor:
    """Whether a query at each place sees a key at each place. The two tensors are broadcast against each other."""
    visible = key_places.new_ones((), dtype=torch.bool)
    if options.left >= 0:
        visible = visible & (key_places >= query_places - options.left)
    if options.right >= 0:
        visible = visible & (key_places <= query_places + options.right)
    return visible
