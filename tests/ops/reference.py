"""Attention by its definition, one sequence at a time, and the inputs and checks that its tests share."""

import contextlib
import itertools
from unittest import mock

import torch

from tests.testing_utils import DEVICE, assert_as_accurate, skip_in_reference_mode

SCORE_OPTIONS = "softcap", "sinks", "alibi_slopes"


def reference_attention(
    q,
    k,
    v,
    causal=False,
    window_size=(-1, -1),
    softmax_scale=None,
    keep=None,
    softcap=0.0,
    sinks=None,
    alibi_slopes=None,
):
    """One sequence, `(tokens, heads, head_dim)`. `keep` multiplies the weights.

    Returns the output and the log-sum-exp, which includes the sink, and is +inf for a query with no key.
    """
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    places = torch.arange(len(q), device=q.device) + len(k) - len(q)
    distance = torch.arange(len(k), device=q.device) - places[:, None]
    if alibi_slopes is not None:
        # The slopes are fp32, so from here on the scores are at least that wide.
        slopes = alibi_slopes.to(torch.promote_types(q.dtype, torch.float32))
        scores = scores - slopes[:, None, None] * distance.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
    no_key = hidden.all(1)
    scores = scores.masked_fill(hidden & ~no_key[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(scores.dtype)[:, None, None].expand(-1, len(q), 1)), dim=2)
    weights = scores.softmax(-1)[..., : len(k)].masked_fill(no_key[:, None], 0).to(v.dtype)
    weights = weights if keep is None else weights * keep.to(weights.dtype)
    return torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1).masked_fill(no_key, torch.inf)


def reference_rows(queries, keys, values, keep=None, alibi_slopes=None, **options):
    """Each sequence's output, and each one's log-sum-exp. `keep` and 2-D slopes have an entry for each sequence."""
    count = len(queries)
    keeps = [None] * count if keep is None else keep
    slopes = [None] * count if alibi_slopes is None else alibi_slopes.expand(count, -1)
    results = [
        reference_attention(q, k, v, keep=row_keep, alibi_slopes=row_slopes, **options)
        for q, k, v, row_keep, row_slopes in zip(queries, keys, values, keeps, slopes, strict=True)
    ]
    return zip(*results, strict=True)


def packed_reference(q, k, v, q_lengths, k_lengths, **options):
    outputs, lses = reference_rows(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), **options)
    return torch.cat(outputs), torch.cat(lses, dim=1)


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def random_states(q_tokens, k_tokens, dtype, heads=2, kv_heads=1, head_dim=32, value_dim=None):
    """q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(0)
    value_dim = value_dim or head_dim
    shapes = [
        (*q_tokens, heads, head_dim),
        (*k_tokens, kv_heads, head_dim),
        (*k_tokens, kv_heads, value_dim),
        (*q_tokens, heads, value_dim),
    ]
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def score_options(names, dtype, heads, longest, sequences=None):
    """Values for those of `SCORE_OPTIONS` that are named, each large enough to change the output.

    With `sequences`, each one has slopes of its own. No slope is so steep that a weight underflows at `longest` keys.
    """
    generator = torch.Generator().manual_seed(1)
    slopes = torch.rand(heads if sequences is None else (sequences, heads), generator=generator) * 4 / longest
    sinks = torch.randn(heads, generator=generator) + 1
    values = {"softcap": 1.5, "sinks": sinks.to(DEVICE, dtype), "alibi_slopes": slopes.to(DEVICE)}
    return {name: values[name] for name in names}


def skip_what_flash_attn_lacks(test, names=(), head_dim=0):
    skip_in_reference_mode(test)
    if test.backend == "flash_attn" and ("sinks" in names or head_dim > 256):
        test.skipTest("flash-attn has no sinks and no head size above 256")


def with_gradients(function, *states):
    """The output and each input's gradient. `states` are the inputs, and then the output's gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in states[:-1]]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, states[-1])


def assert_matches(results, reference, *states):
    """Hold an output and the gradients of q, k, v and any sinks to flash-attention's criterion."""
    plain = with_gradients(reference, *states)
    exact = with_gradients(reference, *(tensor.double() for tensor in states))
    names = ("out", "dq", "dk", "dv", "dsinks")[: len(states)]
    for name, *triple in zip(names, results, plain, exact, strict=True):
        assert_as_accurate(*triple, 2 if name == "out" else 3, name)


def assert_gradients_match(function, reference, states, **options):
    """Call both with `options`, and compare them as `assert_matches` does. Sinks get a gradient too."""
    if "sinks" in options:
        states = [*states[:3], options.pop("sinks"), states[3]]

    def with_options(attend):
        return lambda q, k, v, sinks=None: attend(q, k, v, sinks=sinks, **options)

    assert_matches(with_gradients(with_options(function), *states), with_options(reference), *states)


def assert_finite_part_matches(actual, plain, exact, factor=2, what="result"):
    """For a log-sum-exp, which must be +inf in just the places where the reference is."""
    assert torch.equal(actual == torch.inf, exact == torch.inf), f"{what} is +inf in the wrong places"
    assert_as_accurate(*(tensor[exact.isfinite()] for tensor in (actual, plain, exact)), factor, what)


@contextlib.contextmanager
def hopper_passes():
    """Gives a set, which collects "forward" and "backward" as the Hopper kernels' launcher runs them."""
    from transformers_fa2.kernels.attention.hopper.launcher import HopperAttention

    passes = set()

    def recording(name):
        method = getattr(HopperAttention, name)

        def record(*args, **kwargs):
            result = method(*args, **kwargs)
            passes.add(name)
            return result

        return record

    with mock.patch.multiple(HopperAttention, forward=recording("forward"), backward=recording("backward")):
        yield passes
