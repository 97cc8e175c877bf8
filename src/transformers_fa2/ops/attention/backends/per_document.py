"""The implementation for any device and type: plain attention on each group of sequences of equal length.

On a CPU without dropout, a soft cap or ALiBi that is SDPA's fused kernel, and elsewhere matrix products. Wherever a
mask or the scores are held in memory the queries go in chunks, so memory is linear in the length.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...availability import without_autocast
from ...host_copy import upload
from ..args import AttentionArgs, Gradients, Offsets, Support, draw_rng_state
from ..sinks import add_sinks

SUPPORT = Support(("dropout", "softcap", "sinks", "alibi_slopes", "deterministic"), needs_one_head_dim=True)
SCORES_PER_PIECE = 2**25
QUERIES_PER_PIECE = 512


class Piece(NamedTuple):
    """Some queries of some sequences, and every key that they see. Each query sees at least one."""

    queries: Tensor  # (sequences, rows) token indices
    keys: Tensor  # (sequences, columns)
    bias: Tensor | None  # (rows, columns): 0 or -inf
    is_causal: bool  # of a square piece, in place of a bias
    alibi: Tensor | None  # (sequences, heads, rows, columns)

    def gather(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _heads_first(q, self.queries), _heads_first(k, self.keys), _heads_first(v, self.keys)


def _heads_first(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


def _tokens_first(piece: Tensor) -> Tensor:
    return piece.transpose(1, 2).flatten(0, 1)


def _spans(offsets: Offsets) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(offsets.on_host().tolist())


def _is_fused(args: AttentionArgs) -> bool:
    return args.q.is_cpu and not args.options.dropout_p and not args.options.softcap and args.alibi_slopes is None


def _pieces(args: AttentionArgs) -> Iterator[Piece]:
    q, options = args.q, args.options
    groups = defaultdict(list)
    for sequence, ((q_start, q_end), (k_start, k_end)) in enumerate(zip(*map(_spans, args.offsets()), strict=True)):
        if q_end > q_start and k_end > k_start:
            groups[q_end - q_start, k_end - k_start].append((q_start, k_start, sequence))

    for (q_length, k_length), starts in groups.items():
        # Query i sees the keys from i + low to i + high.
        low = -q_length if options.left < 0 else max(k_length - q_length - options.left, -q_length)
        high = k_length if options.right < 0 else min(k_length - q_length + options.right, k_length)
        sees_first, sees_last = q_length - 1 + low <= 0, high >= k_length - 1
        is_causal = q_length == k_length and high == 0
        if _is_fused(args) and sees_first and (sees_last or is_causal):
            rows, count, needs_bias = q_length, len(starts), False
        else:
            scores_per_query = q.shape[2] * min(k_length, high - low + QUERIES_PER_PIECE)
            rows = max(1, min(q_length, QUERIES_PER_PIECE, SCORES_PER_PIECE // scores_per_query))
            count = max(1, SCORES_PER_PIECE // (scores_per_query * rows))
            needs_bias, is_causal = not (sees_first and sees_last), False

        first_tokens = upload(torch.tensor(starts, device="cpu"), q.device)
        for first in range(max(0, -high), q_length, rows):
            end = min(first + rows, q_length)
            queries = torch.arange(first, end, device=q.device)
            keys = torch.arange(max(0, first + low), min(k_length, end + high), device=q.device)
            bias = None
            if needs_bias:
                distance = keys - queries[:, None]
                bias = q.new_zeros(distance.shape).masked_fill_((distance < low) | (distance > high), -torch.inf)
            for some in first_tokens.split(count):
                q_starts, k_starts, sequences = some.split(1, dim=1)
                alibi = None
                if args.alibi_slopes is not None:
                    distance = (keys - queries[:, None] - (k_length - q_length)).abs()
                    alibi = -args.alibi_slopes[sequences[:, 0], :, None, None] * distance
                yield Piece(q_starts + queries, k_starts + keys, bias, is_causal, alibi)


class Products:
    """Attention on pieces by matrix products, in fp32 or wider. Both passes draw the same dropout, piece by piece."""

    def __init__(self, args: AttentionArgs, rng_state: Tensor | None) -> None:
        self.options = args.options
        self.dtype = torch.promote_types(args.q.dtype, torch.float32)
        self.kv_heads = args.k.shape[2]
        self.generator = None
        if rng_state is not None and self.options.dropout_p:
            self.generator = torch.Generator(args.q.device).manual_seed(int(rng_state[0]))

    def _grouped(self, tensor: Tensor) -> Tensor:
        """The query heads of a group become more rows of their KV head, so that K and V are not repeated."""
        return tensor.to(self.dtype).reshape(len(tensor), self.kv_heads, -1, tensor.shape[-1])

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores, cap = (q @ k.mT).mul_(self.options.softmax_scale), self.options.softcap
        return scores.div_(cap).tanh_().mul_(cap) if cap else scores

    @staticmethod
    def _biased(scores: Tensor, piece: Piece) -> Tensor:
        if piece.alibi is not None:
            scores.add_(piece.alibi.view(scores.shape))
        if piece.bias is not None:
            scores.unflatten(2, (-1, len(piece.bias))).add_(piece.bias)
        return scores

    def _dropout_factor(self, weights: Tensor) -> Tensor | float:
        if self.generator is None:
            return 1.0
        keep = 1 - self.options.dropout_p
        return torch.empty_like(weights).bernoulli_(keep, generator=self.generator).div_(keep)

    def forward(self, piece: Piece, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._biased(self._scores(self._grouped(q), self._grouped(k)), piece)
        lse = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(lse).exp_()
        out = weights.mul_(self._dropout_factor(weights)) @ self._grouped(v)
        return out.view(q.shape), lse.view(q.shape[:3])

    def backward(self, piece: Piece, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad_out, q, k, v, out, lse = map(self._grouped, (*tensors[:5], tensors[5].unsqueeze(-1)))
        scores, cap = self._scores(q, k), self.options.softcap
        cap_derivative = 1 - (scores / cap).square_() if cap else 1.0
        weights = self._biased(scores, piece).sub_(lse).exp_()
        factor = self._dropout_factor(weights)
        grad_scores = (grad_out @ v.mT).mul_(factor).sub_((out * grad_out).sum(-1, keepdim=True))
        grad_scores.mul_(weights).mul_(cap_derivative * self.options.softmax_scale)
        return (grad_scores @ k).view(tensors[1].shape), grad_scores.mT @ q, weights.mul_(factor).mT @ grad_out


class Fused:
    """Attention on pieces by the CPU kernel behind SDPA, called by name because SDPA hides the log-sum-exp."""

    def __init__(self, args: AttentionArgs) -> None:
        self.scale = args.options.softmax_scale

    def forward(self, piece: Piece, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, piece.is_causal, attn_mask=piece.bias, scale=self.scale
        )

    def backward(self, piece: Piece, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, piece.is_causal, attn_mask=piece.bias, scale=self.scale
        )


def forward(args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor | None]:
    rng_state = draw_rng_state(args)
    kernel = Fused(args) if _is_fused(args) else Products(args, rng_state)
    q, k, v = (tensor.flatten(0, 1) for tensor in args[:3])
    out = q.new_zeros(q.shape)
    lse = q.new_full(q.shape[:2], torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    with without_autocast(q.device):
        for piece in _pieces(args):
            for whole, part in zip((out, lse), kernel.forward(piece, *piece.gather(q, k, v)), strict=True):
                whole.index_copy_(0, piece.queries.flatten(), _tokens_first(part).to(whole.dtype))
    return *add_sinks(out.view(args.q.shape), lse.view(args.q.shape[:3]).mT, args.sinks), rng_state


def backward(args: AttentionArgs, grad_out: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None) -> Gradients:
    kernel = Fused(args) if _is_fused(args) else Products(args, rng_state)
    q, k, v, grad_out, out, lse = (tensor.flatten(0, 1) for tensor in (*args[:3], grad_out, out, lse.mT))
    grads = [lse.new_zeros(tensor.shape) for tensor in (q, k, v)]
    with without_autocast(q.device):
        for piece in _pieces(args):
            piece_grad, piece_out, piece_lse = (_heads_first(tensor, piece.queries) for tensor in (grad_out, out, lse))
            parts = kernel.backward(piece, piece_grad, *piece.gather(q, k, v), piece_out, piece_lse)
            for grad, indices, part in zip(grads, (piece.queries, piece.keys, piece.keys), parts, strict=True):
                grad.index_add_(0, indices.flatten(), _tokens_first(part).to(grad.dtype))
    grad_q, grad_k, grad_v = (grad.to(q.dtype).view(like.shape) for grad, like in zip(grads, args[:3], strict=True))
    return grad_q, grad_k, grad_v, None
