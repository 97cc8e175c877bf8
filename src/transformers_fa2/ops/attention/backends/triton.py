"""The implementations that run the package's own kernels."""

import functools
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from ....integers import cdiv
from ....kernels.attention import Inputs, Scoring
from ....kernels.attention.layout import is_aligned
from ....kernels.devices import multiprocessors
from ...availability import MAX_HEAD_DIM, failure_of, inference_obstacle
from ..args import ALL_FEATURES, AttentionArgs, Feature, Gradients, Offsets, Options, Support, draw_rng_state

if TYPE_CHECKING:
    from ....kernels.attention.portable import Attention

PORTABLE_SUPPORT = Support(ALL_FEATURES, MAX_HEAD_DIM, head_dim_multiple=16)
HOPPER_SUPPORT = Support(("dropout", "softcap", "sinks", "block_table", "deterministic"), 256, head_dim_multiple=16)
# Drivers up to CUDA 13.1 let TMA touch 128 KiB from the start of a tensor that is described as larger than it is.
HOPPER_MIN_ELEMENTS = 2**16
# Up to this many queries a row, the kernel that splits the keys is the faster one for pages.
MAX_DECODE_QUERIES = 16
# From this many keys a row, it is also the faster one for too few queries to fill the GPU.
MIN_KEYS_TO_SPLIT = 2048


def suits_hopper(args: AttentionArgs) -> bool:
    """Whether its sizes do. Very short sequences would leave the tiles nearly empty."""
    (batch, tokens, heads, head_dim), k, v = (1, *args.q.shape)[-4:], args.k, args.v
    rows = batch * tokens * heads
    if min(rows * head_dim, rows * v.shape[-1], k.numel(), v.numel()) < HOPPER_MIN_ELEMENTS or rows >= 2**30:
        return False
    if args.block_table is None:
        return batch * tokens >= 16 * args.sequences
    queries, keys = args.longest
    tiles = max(rows // 128, args.sequences * k.shape[2])
    if queries <= MAX_DECODE_QUERIES or (keys >= MIN_KEYS_TO_SPLIT and 2 * tiles < multiprocessors(k.device)):
        return False
    return (k.shape[1] % 16 == 0 or args.block_table.shape[1] == 1) and _suits_tma(k) and _suits_tma(v)


def _suits_tma(pages: Tensor) -> bool:
    """Whether TMA can read the pages as runs of one long row of tokens."""
    (count, page_size, _, head_dim), (page_stride, token_stride, _, _) = pages.shape, pages.stride()
    if page_size == 1 or token_stride == 0 or head_dim % 16 or not is_aligned(pages):
        return False
    return page_stride % token_stride == 0 and count * max(page_stride // token_stride, page_size) < 2**30


def scoring_of(args: AttentionArgs, rng_state: Tensor | None = None) -> Scoring:
    options = args.options
    return Scoring(
        softmax_scale=options.softmax_scale,
        softcap=options.softcap or None,
        alibi_slopes=args.alibi_slopes,
        sinks=None if args.sinks is None else args.sinks.contiguous(),
        dropout_p=options.dropout_p or None,
        seed=rng_state if options.dropout_p else None,
    )


def _inputs_of(args: AttentionArgs, rng_state: Tensor | None) -> Inputs:
    q, k, v, queries, keys, _, _, _, block_table = args
    if queries is None or keys is None:
        return Inputs(q, k, v, scoring_of(args, rng_state))
    return Inputs(q, k, v, scoring_of(args, rng_state), queries.cu_seqlens, keys.cu_seqlens, block_table)


class TritonImplementation:
    """The portable or the Hopper kernels, for the calls of one `AttentionArgs.signature`, whose launcher it keeps."""

    def __init__(self, hopper: bool) -> None:
        self.hopper, self.SUPPORT = hopper, HOPPER_SUPPORT if hopper else PORTABLE_SUPPORT
        self._launcher: Attention | None = None

    def launcher(self, inputs: Inputs, options: Options) -> "Attention":
        if self._launcher is None and self.hopper:
            from ....kernels.attention.hopper.launcher import HopperAttention

            self._launcher = HopperAttention(inputs, options.window)
        elif self._launcher is None:
            from ....kernels.attention.portable import Attention

            self._launcher = Attention(inputs, options.window)
        return self._launcher

    def forward(self, args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs = _inputs_of(args, rng_state := draw_rng_state(args))
        if args.block_table is None or self.hopper:
            out, lse = self.launcher(inputs, args.options).forward(inputs)
            return out, lse, rng_state
        from ....kernels.attention.paged import Pages, attend_to_pages, whole_lse

        pages, window = Pages.of(args.k, args.v, args.block_table, inputs.cu_seqlens_k), args.options.window
        out, split_lse = attend_to_pages(args.q, pages, window, inputs.scoring, cu_seqlens_q=inputs.cu_seqlens_q)
        return out, whole_lse(split_lse), None

    def backward(
        self, args: AttentionArgs, grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None
    ) -> Gradients:
        inputs = _inputs_of(args, rng_state)
        deterministic = args.options.deterministic or torch.are_deterministic_algorithms_enabled()
        return self.launcher(inputs, args.options).backward(inputs, grad_out, out, lse, deterministic)


class Variant(NamedTuple):
    """What the compiled kernels of a call depend on."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    group: int
    packed: bool
    features: tuple[Feature, ...] = ()
    training: bool = False

    @classmethod
    def of(cls, args: AttentionArgs, training: bool) -> Self:
        q, (kv_heads, value_dim) = args.q, args.v.shape[-2:]
        heads, head_dim = q.shape[-2:]
        sizes = head_dim, value_dim, heads // kv_heads
        return cls(q.device, q.dtype, *sizes, args.queries is not None, args.features(training), training)

    def call_on_zeros(self, tokens: int) -> AttentionArgs:
        """Everything is made on the device, since a CUDA graph may be capturing."""
        zeros = functools.partial(torch.zeros, dtype=self.dtype, device=self.device)
        cu_seqlens = torch.arange(0, tokens + 1, tokens, dtype=torch.int32, device=self.device)
        offsets, uses = Offsets(cu_seqlens, tokens) if self.packed else None, self.features.__contains__
        pages = tokens // 64 if uses("block_table") else 1
        return AttentionArgs(
            q=zeros(1, tokens, self.group, self.head_dim),
            k=zeros(pages, tokens // pages, 1, self.head_dim),
            v=zeros(pages, tokens // pages, 1, self.value_dim),
            queries=offsets,
            keys=offsets,
            options=Options(1.0, -1, -1, 0.5 * uses("dropout"), uses("deterministic"), float(uses("softcap"))),
            sinks=zeros(self.group) if uses("sinks") else None,
            alibi_slopes=zeros(1, self.group, dtype=torch.float32) if uses("alibi_slopes") else None,
            block_table=zeros(1, pages, dtype=torch.int32) if uses("block_table") else None,
        )


@functools.cache
def launch_obstacle(hopper: bool, variant: Variant) -> str | None:
    """Why these kernels fail to compile or start, found by running them on zeros.

    The real call reuses what this compiles. It draws no random number, or a checkpointed layer would not replay.
    """
    if "block_table" in variant.features and not hopper:  # its tiles depend on the batch, so a small kernel must tell
        return inference_obstacle("auto" if variant.device.type == "cuda" else "triton", *variant[:3])
    implementation = TritonImplementation(hopper)

    def attempt() -> None:
        tokens = 64 * cdiv(HOPPER_MIN_ELEMENTS, 64 * min(variant.head_dim, variant.value_dim)) if hopper else 1
        args = implementation.SUPPORT.padded(variant.call_on_zeros(tokens))
        if args.block_table is not None:
            implementation.forward(args)
            return
        seed = torch.zeros(2, dtype=torch.int64, device=variant.device)
        inputs = _inputs_of(args, seed)
        out, lse = implementation.launcher(inputs, args.options).forward(inputs)
        if variant.training:
            implementation.backward(args, out, out, lse, seed)

    failure = failure_of(attempt)
    return failure and f"its {'Hopper ' * hopper}kernel does not compile or start ({failure})"
