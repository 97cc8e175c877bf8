"""Attention by its definition, one sequence at a time."""

import itertools

import torch

from tests.testing_utils import DEVICE, assert_as_accurate


def reference_attention(
    q, k, v, causal=False, window_size=(-1, -1), softmax_scale=None, keep=None, softcap=0.0, sinks=None
):
    """One sequence, `(tokens, heads, head_dim)`. `keep` multiplies the weights. Returns the output and the LSE."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    places = torch.arange(len(q), device=q.device) + len(k) - len(q)
    distance = torch.arange(len(k), device=q.device) - places[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
    no_key = hidden.all(1)
    scores = scores.masked_fill(hidden & ~no_key[:, None], -torch.inf)
    logits = scores if sinks is None else torch.cat((scores, sinks[:, None, None].expand(-1, len(q), 1)), dim=2)
    weights = logits.softmax(-1)[..., : len(k)].masked_fill(no_key[:, None], 0)
    weights = weights if keep is None else weights * keep.to(weights.dtype)
    return torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1).masked_fill(no_key, torch.inf)


def packed_reference(q, k, v, q_lengths, k_lengths, **options):
    parts = zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), strict=True)
    outputs, lses = zip(*(reference_attention(*part, **options) for part in parts), strict=True)
    return torch.cat(outputs), torch.cat(lses, dim=1)


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def random_states(q_tokens, k_tokens, dtype, heads=2, kv_heads=1, head_dim=32):
    """q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(*q_tokens, heads), (*k_tokens, kv_heads), (*k_tokens, kv_heads), (*q_tokens, heads)]
    return [torch.randn(*shape, head_dim, generator=generator).to(DEVICE, dtype) for shape in shapes]


def with_gradients(function, q, k, v, grad):
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def assert_matches(results, reference, *states):
    """Hold an output and three gradients to flash-attention's criterion."""
    plain = with_gradients(reference, *states)
    exact = with_gradients(reference, *(tensor.double() for tensor in states))
    for name, factor, *triple in zip(("out", "dq", "dk", "dv"), (2, 3, 3, 3), results, plain, exact, strict=True):
        assert_as_accurate(*triple, factor, name)
