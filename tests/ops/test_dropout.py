"""Dropout: that its mask looks like independent draws, and that both passes use the same one.

The kernels do not draw a number for each score. They multiply hashed words of the (sequence, head), the query and the
key, so the tests look for the patterns that such a product could leave.
"""

import contextlib
import functools
import unittest

import torch
from parameterized import parameterized

from tests.ops.reference import (
    SCORE_OPTIONS,
    assert_gradients_match,
    hopper_passes,
    offsets,
    packed_reference,
    random_states,
    score_options,
    skip_what_flash_attn_lacks,
)
from tests.testing_utils import DEVICE, ON_GPU, on_every_backend, require_hopper, skip_in_reference_mode
from transformers_fa2 import flash_attn_func, flash_attn_varlen_func
from transformers_fa2.ops.attention import CallKind, explain

HEAD_DIM = 64
# Independent draws would pass this many standard deviations once in about two million statistics.
MAX_DEVIATIONS = 5
SEQUENCE, HEAD, QUERY, KEY = range(4)


def seeded_attention(q_lengths, k_lengths, dense=False, seed=1, **settings):
    """A function of packed states that draws the same mask at each call."""

    def attend(q, k, v, **options):
        torch.manual_seed(seed)
        if dense:
            batches = (tensor.unflatten(0, (len(q_lengths), -1)) for tensor in (q, k, v))
            return flash_attn_func(*batches, **settings, **options).flatten(0, 1)
        layout = offsets(q_lengths), offsets(k_lengths), max(q_lengths), max(k_lengths)
        return flash_attn_varlen_func(q, k, v, *layout, **settings, **options)

    return attend


def read_masks(attend, q, k, q_lengths, k_lengths):
    """Each sequence's mask, `(heads, queries, keys)`.

    Where the values are one-hot, the output holds the weights after dropout. Each channel shows one key.
    """
    places = torch.cat([torch.arange(length, device=DEVICE) for length in k_lengths])
    channels, parts = torch.arange(k.shape[-1], device=DEVICE), []
    for first in range(0, max(k_lengths), len(channels)):
        one_hot = (places[:, None, None] == first + channels).expand_as(k).to(k.dtype).contiguous()
        parts.append(attend(torch.zeros_like(q), k, one_hot) > 0)
    rows = torch.cat(parts, dim=2).split(q_lengths)
    return [row[..., :length].transpose(0, 1) for row, length in zip(rows, k_lengths, strict=True)]


def standardized(mask, dropout_p):
    """With independent draws, these values have a mean of 0 and a variance of 1, and so do their products."""
    return (mask.cpu().double() - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5


def pair_products(values, axis, gap):
    """The products of values that lie `gap` apart on an axis. No value is used twice."""
    first, second = values.unflatten(axis, (-1, 2, gap)).unbind(axis + 1)
    return (first * second).flatten(axis, axis + 1)


@functools.cache
def draw_mask(backend, dtype, dropout_p, seed=1):
    """`(sequences, heads, queries, keys)`, standardized. On a Hopper GPU, its own kernels take this size."""
    lengths = [1024 if ON_GPU else 256] * 2
    q, k, _, _ = random_states([sum(lengths)], [sum(lengths)], dtype, head_dim=HEAD_DIM)
    attend = seeded_attention(lengths, lengths, seed=seed, dropout_p=dropout_p, backend=backend)
    return standardized(torch.stack(read_masks(attend, q, k, lengths, lengths)), dropout_p)


@on_every_backend
class DropoutStatisticsTest(unittest.TestCase):
    def masks(self):
        skip_in_reference_mode(self)
        return [draw_mask(self.backend, self.dtype, dropout_p) for dropout_p in (0.1, 0.5)]

    def assert_centred(self, values, what):
        """`values` should be uncorrelated, with a mean of 0 and a variance of 1."""
        deviations = values.sum().item() / values.numel() ** 0.5
        self.assertLess(abs(deviations), MAX_DEVIATIONS, what)

    def test_keep_rate(self):
        # torch's own flash kernel rounds the rate to 256ths, so there only the rate of 0.5 is exact.
        is_rounded = "built-in" in explain(self.backend, CallKind(DEVICE, self.dtype, HEAD_DIM, dropout=True))[0]
        for mask in self.masks()[1:] if is_rounded else self.masks():
            self.assert_centred(mask, "all heads")
            for head in mask.flatten(0, 1):
                self.assert_centred(head, "one head")

    def test_variance_of_row_and_column_sums(self):
        for mask in self.masks():
            for axis in (QUERY, KEY):
                # The square of a standard normal number has a mean of 1 and a variance of 2.
                squares = mask.sum(axis) ** 2 / mask.shape[axis]
                self.assert_centred((squares - 1) / 2**0.5, f"sums over axis {axis}")

    def test_neighbours_are_uncorrelated(self):
        for mask in self.masks():
            for gap in (1, 2, 8, 16, 64, 128):
                self.assert_centred(pair_products(mask, QUERY, gap), f"queries {gap} apart")
                self.assert_centred(pair_products(mask, KEY, gap), f"keys {gap} apart")
            self.assert_centred(mask[..., 1:, 1:] * mask[..., :-1, :-1], "neighbours on a diagonal")
            queries, keys = torch.triu_indices(*mask.shape[2:], offset=1)
            self.assert_centred(mask[..., queries, keys] * mask[..., keys, queries], "mirror images")

    def test_heads_and_sequences_are_uncorrelated(self):
        for mask in self.masks():
            heads = mask.flatten(0, 1)
            for first, second in torch.combinations(torch.arange(len(heads))).tolist():
                self.assert_centred(heads[first] * heads[second], f"(sequence, head) {first} and {second}")

    def test_seeds_are_uncorrelated(self):
        self.assert_centred(self.masks()[1] * draw_mask(self.backend, self.dtype, 0.5, seed=2), "two seeds")

    def test_parity_of_the_corners_of_a_rectangle(self):
        """If the words were joined by XOR, three corners would tell the fourth."""
        sides = [(SEQUENCE, 1), (HEAD, 1), (QUERY, 1), (QUERY, 16), (KEY, 1), (KEY, 16)]
        for mask in self.masks():
            for index, first in enumerate(sides):
                for second in sides[index + 1 :]:
                    self.assert_centred(pair_products(pair_products(mask, *first), *second), f"{first} by {second}")

    def test_top_singular_value(self):
        """Any pattern of low rank would raise it. Between independent draws it varies by under 1%."""
        generator = torch.Generator().manual_seed(0)
        for mask, dropout_p in zip(self.masks(), (0.1, 0.5), strict=True):
            independent = standardized(torch.rand(mask.shape, generator=generator) >= dropout_p, dropout_p)
            ours, expected = (torch.linalg.matrix_norm(it.flatten(0, 2).float(), ord=2) for it in (mask, independent))
            self.assertLess(ours, 1.03 * expected)


class DropoutTesterMixin:
    heads, kv_heads = 4, 2
    ragged_lengths = [70, 0, 9, 3], [50, 2, 70, 0]
    dense_lengths = [37] * 2, [70] * 2
    score_options = SCORE_OPTIONS

    def watching(self):
        return contextlib.nullcontext()

    def check(self, dense, names=(), **options):
        skip_what_flash_attn_lacks(self, names)
        lengths = q_lengths, k_lengths = self.dense_lengths if dense else self.ragged_lengths
        states = random_states([sum(q_lengths)], [sum(k_lengths)], self.dtype, self.heads, self.kv_heads, HEAD_DIM)
        options |= score_options(names, self.dtype, self.heads, max(q_lengths + k_lengths), len(q_lengths))
        deterministic = options.pop("deterministic", False)
        attend = seeded_attention(*lengths, dense, dropout_p=0.25, deterministic=deterministic, backend=self.backend)
        masks = read_masks(functools.partial(attend, **options), *states[:2], *lengths)
        self.assertTrue(masks[0].any())

        def reference(*qkv, **options):
            return packed_reference(*qkv, *lengths, keep=[mask.double() / 0.75 for mask in masks], **options)[0]

        with self.watching():
            assert_gradients_match(attend, reference, states, **options)

    @parameterized.expand([("packed", False), ("dense", True)])
    def test_odd_both_passes_use_one_mask(self, _, dense):
        self.check(dense)

    def test_odd_with_a_window_and_every_score_option(self):
        self.check(False, self.score_options, causal=True, window_size=(45, 0))

    def test_deterministic_backward_uses_the_same_mask(self):
        self.check(False, deterministic=True)

    def test_each_call_draws_a_new_mask(self):
        skip_in_reference_mode(self)
        q_lengths, k_lengths = self.dense_lengths
        states = random_states([2, q_lengths[0]], [2, k_lengths[0]], self.dtype, self.heads, self.kv_heads, HEAD_DIM)
        first, second = (flash_attn_func(*states[:3], dropout_p=0.25, backend=self.backend) for _ in range(2))
        self.assertFalse(torch.equal(first, second))


@on_every_backend
class DropoutTest(DropoutTesterMixin, unittest.TestCase):
    pass


@require_hopper
class HopperDropoutTest(DropoutTesterMixin, unittest.TestCase):
    """The same tests, on sizes and options that the Hopper kernels take."""

    backend, dtype = "triton", torch.float16
    ragged_lengths = [413, 0, 130, 3, 1], [350, 2, 413, 0, 129]
    dense_lengths = [301] * 2, [413] * 2
    score_options = "softcap", "sinks"

    @contextlib.contextmanager
    def watching(self):
        with hopper_passes() as passes:
            yield
        self.assertEqual(passes, {"forward", "backward"})
