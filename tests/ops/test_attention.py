"""The public attention functions against the definition, on every back end."""

import functools
import math
import os
import random
import unittest
from unittest import mock

import torch
from parameterized import parameterized

from tests.ops.reference import (
    assert_matches,
    hopper_passes,
    offsets,
    packed_reference,
    random_states,
    reference_attention,
    with_gradients,
)
from tests.testing_utils import (
    DEVICE,
    ON_GPU,
    assert_as_accurate,
    on_every_backend,
    require_hopper,
    skip_in_reference_mode,
)
from transformers_fa2 import flash_attn_func, flash_attn_varlen_func
from transformers_fa2.ops.attention.backends import triton

MASKS = [
    ("full", {}),
    ("causal", {"causal": True}),
    ("causal_window", {"causal": True, "window_size": (70, -1)}),
    ("two_sided_window", {"window_size": (5, 40)}),
    ("left_window", {"window_size": (33, -1)}),
    ("own_key_only", {"window_size": (0, 0)}),
]


class AttentionTesterMixin:
    head_dim = 32

    def states(self, q_tokens, k_tokens, heads=2, kv_heads=1, head_dim=None):
        return random_states(q_tokens, k_tokens, self.dtype, heads, kv_heads, head_dim or self.head_dim)

    def varlen(self, q_lengths, k_lengths, **options):
        if "window_size" in options:
            skip_in_reference_mode(self)
        layout = offsets(q_lengths), offsets(k_lengths), max(q_lengths), max(k_lengths)
        return lambda q, k, v: flash_attn_varlen_func(q, k, v, *layout, backend=self.backend, **options)

    def check(self, q_lengths, k_lengths, heads=2, kv_heads=1, head_dim=None, **options):
        states = self.states([sum(q_lengths)], [sum(k_lengths)], heads, kv_heads, head_dim)
        results = with_gradients(self.varlen(q_lengths, k_lengths, **options), *states)
        assert_matches(results, lambda *qkv: packed_reference(*qkv, q_lengths, k_lengths, **options)[0], *states)

    @parameterized.expand(MASKS)
    def test_odd_lengths(self, _, options):
        lengths = [1, 113, 0, 203, 128, 113]
        self.check(lengths, lengths, **options)

    @parameterized.expand(MASKS)
    def test_odd_unequal_lengths(self, _, options):
        self.check([3, 140, 0, 5, 1], [203, 37, 9, 0, 130], **options)

    @parameterized.expand([("causal", {"causal": True}), ("window", {"causal": True, "window_size": (300, 0)})])
    def test_odd_long_sequence(self, _, options):
        self.check([1023], [1023], heads=1, **options)

    def test_odd_single_queries_beside_an_empty_sequence(self):
        self.check([1, 0, 1], [40, 7, 3], heads=4, causal=True)

    @parameterized.expand([(size,) for size in (8, 20, 32, 64, 80, 96, 128, 256)])
    def test_odd_head_size(self, head_dim):
        self.check([113, 30], [113, 70], head_dim=head_dim, causal=True)

    @parameterized.expand([(group,) for group in (1, 3, 4, 7, 8, 24)])
    def test_grouped_heads(self, group):
        self.check([37], [41], heads=2 * group, kv_heads=2, causal=True)

    @parameterized.expand([("slowly", 5), ("steeply", 60), ("downwards", -60)])
    def test_scores_that_climb_along_the_keys(self, _, rise):
        """The running maximum then moves at every tile, a little or a lot, for every other query."""
        skip_in_reference_mode(self)
        lengths = [700 if ON_GPU else 200]
        q, k, v = (states.detach() for states in self.states(lengths, lengths)[:3])
        q[::2, :, 0], q[1::2, :, 0] = self.head_dim**0.5, 0
        k[..., 0] = torch.linspace(0, rise, len(k))[:, None]
        out, lse, _ = self.varlen(lengths, lengths, return_attn_probs=True)(q, k, v)
        plain = packed_reference(q, k, v, lengths, lengths)
        exact = packed_reference(q.double(), k.double(), v.double(), lengths, lengths)
        assert_as_accurate(out, plain[0], exact[0])
        assert_as_accurate(lse, plain[1], exact[1], what="the log-sum-exp")

    def test_softmax_scale(self):
        self.check([50], [50], causal=True, softmax_scale=0.37)

    def test_random_problems(self):
        draw = random.Random(0)
        for _ in range(40 if ON_GPU else 6):
            q_lengths, k_lengths = (
                [draw.choice([0, 1, 64, draw.randrange(200)]) for _ in range(3)] + [9] for _ in "qk"
            )
            window = draw.choice([-1, draw.randrange(100)]), draw.choice([-1, 0, draw.randrange(100)])
            self.check(q_lengths, k_lengths, window_size=window)

    @parameterized.expand(
        [(f"{name}_{q}_{k}", q, k, options) for name, options in MASKS[:4] for q, k in ((113, 113), (1, 90), (70, 20))]
    )
    def test_odd_dense(self, _, q_length, k_length, options):
        if "window_size" in options:
            skip_in_reference_mode(self)
        states = self.states([2, q_length], [2, k_length])

        def reference(*qkv):
            return torch.stack([reference_attention(*row, **options)[0] for row in zip(*qkv, strict=True)])

        function = functools.partial(flash_attn_func, backend=self.backend, **options)
        assert_matches(with_gradients(function, *states), reference, *states)

    def test_log_sum_exp(self):
        skip_in_reference_mode(self)
        q_lengths, k_lengths = [30, 9], [41, 4]
        q, k, v, _ = self.states([39], [45])
        out, lse, probabilities = self.varlen(q_lengths, k_lengths, causal=True, return_attn_probs=True)(q, k, v)
        exact = packed_reference(q.double(), k.double(), v.double(), q_lengths, k_lengths, causal=True)[1]
        plain = packed_reference(q, k, v, q_lengths, k_lengths, causal=True)[1]
        self.assertEqual((out.shape, lse.dtype, probabilities.numel()), (q.shape, torch.float32, 0))
        self.assertTrue(torch.equal(lse == torch.inf, exact == torch.inf))
        assert_as_accurate(*(tensor[exact.isfinite()] for tensor in (lse, plain, exact)))

        q, k, v, _ = self.states([2, 7], [2, 11])
        lse = flash_attn_func(q, k, v, return_attn_probs=True, backend=self.backend)[1]
        plain, exact = (
            torch.stack(
                [reference_attention(*row)[1] for row in zip(q.to(dtype), k.to(dtype), v.to(dtype), strict=True)]
            )
            for dtype in (self.dtype, torch.float64)
        )
        assert_as_accurate(lse, plain, exact)

    def test_odd_nan_in_neighbours_and_past_the_last_offset(self):
        lengths = [21, 70, 30]
        states = self.states([160], [160])
        clean = [tensor[21:91].clone() for tensor in states]
        for tensor in states:
            tensor[:21] = tensor[91:] = torch.nan
        results = with_gradients(self.varlen(lengths, lengths, causal=True), *states)
        middle = [result[21:91] for result in results]
        assert_matches(middle, lambda *qkv: reference_attention(*qkv, causal=True)[0], *clean)
        for result in results:
            self.assertTrue((result[121:] == 0).all())

    @parameterized.expand([("no_sequences", [], 4, 4), ("no_queries", [0], 0, 0), ("no_keys", [4], 4, 0)])
    def test_empty(self, _, lengths, q_tokens, k_tokens):
        states = self.states([q_tokens], [k_tokens])
        layout = offsets(lengths), offsets([0] * len(lengths)), q_tokens, 0
        results = with_gradients(lambda *qkv: flash_attn_varlen_func(*qkv, *layout, backend=self.backend), *states)
        for result, like in zip(results, (states[0], *states[:3]), strict=True):
            self.assertTrue(torch.equal(result, torch.zeros_like(like)))

    @parameterized.expand(
        [
            (view, grad, packed)
            for view, grad in (("fused", "transposed"), ("heads_first", "expanded"), ("unaligned", "transposed"))
            for packed in (True, False)
        ]
    )
    def test_odd_strides(self, view, grad_layout, packed):
        q, k, v, grad = self.states([45], [45], heads=2, kv_heads=2)
        views = {
            "fused": torch.stack((q, k, v), dim=2).unbind(2),
            "heads_first": [tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (q, k, v)],
            "unaligned": [torch.nn.functional.pad(tensor, (1, 2))[..., 1:-2] for tensor in (q, k, v)],
        }[view]
        grad = grad.mT.contiguous().mT if grad_layout == "transposed" else grad[:1, :1, :1].expand_as(grad)

        def dense(*qkv):
            return flash_attn_func(*(tensor[None] for tensor in qkv), causal=True, backend=self.backend).squeeze(0)

        results = with_gradients(self.varlen([45], [45], causal=True) if packed else dense, *views, grad)
        assert_matches(results, lambda *qkv: reference_attention(*qkv, causal=True)[0], q, k, v, grad)

    @parameterized.expand(
        [(switch, packed) for switch in ("argument", "environment", "torch") for packed in (True, False)]
    )
    def test_deterministic_backward(self, switch, packed):
        length = 2000 if ON_GPU else 70
        states = self.states([length], [length], heads=4, head_dim=64)
        options = {"causal": True, "deterministic": switch == "argument"}
        function = self.varlen([length], [length], **options)
        if not packed:
            states = [tensor[None] for tensor in states]
            function = functools.partial(flash_attn_func, backend=self.backend, **options)
        self.addCleanup(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(switch == "torch")
        with mock.patch.dict(os.environ, {"FLASH_ATTENTION_DETERMINISTIC": str(int(switch == "environment"))}):
            first, *others = (with_gradients(function, *states) for _ in range(5 if ON_GPU else 2))
        for other in others:
            self.assertTrue(all(map(torch.equal, first, other)))

    def test_compiles_to_one_graph(self):
        if self.backend == "flash_attn":
            self.skipTest("the flash_attn back end reads its offsets on the host")
        torch.compiler.reset()
        states = self.states([40], [40])
        function = self.varlen([13, 27], [13, 27], causal=True)
        results = with_gradients(torch.compile(function, fullgraph=True, backend="aot_eager"), *states)
        assert_matches(results, lambda *qkv: packed_reference(*qkv, [13, 27], [13, 27], causal=True)[0], *states)


@on_every_backend
class AttentionTest(AttentionTesterMixin, unittest.TestCase):
    pass


@require_hopper
class HopperAttentionTest(AttentionTesterMixin, unittest.TestCase):
    """The same tests, with enough heads that the Hopper kernels take them."""

    backend, dtype, head_dim = "triton", torch.float16, 128

    def states(self, q_tokens, k_tokens, heads=2, kv_heads=1, head_dim=None):
        head_dim = head_dim or self.head_dim
        elements = max(min(math.prod(q_tokens), math.prod(k_tokens)), 1) * kv_heads * head_dim
        factor = -(-triton.HOPPER_MIN_ELEMENTS // elements)
        return super().states(q_tokens, k_tokens, heads * factor, kv_heads * factor, head_dim)

    def test_these_sizes_run_on_the_hopper_kernels(self):
        with hopper_passes() as passes:
            self.check([113, 30], [113, 70], causal=True)
        self.assertEqual(passes, {"forward", "backward"})

    @parameterized.expand(
        [(1, 512, False, False), (32, 512, False, True), (32, 512, True, False), (8, 1024, True, True)]
    )
    def test_auto_leaves_small_batches_and_short_training_rows_to_sdpa(self, rows, length, training, is_ours):
        q = torch.randn(rows, length, 32, 128, dtype=self.dtype, device=DEVICE, requires_grad=training)
        with hopper_passes() as passes:
            flash_attn_func(q, q, q, causal=True)
        self.assertEqual("forward" in passes, is_ours)

    @parameterized.expand([(64,), (128,)])
    def test_200_forward_passes_are_bit_identical(self, head_dim):
        lengths = [1500, 1, 700, 2049]
        q, k, v, _ = self.states([sum(lengths)], [sum(lengths)], 32, 16, head_dim)
        function = self.varlen(lengths, lengths, causal=True)
        first = function(q, k, v)
        self.assertTrue(torch.stack([(function(q, k, v) == first).all() for _ in range(200)]).all())

    @parameterized.expand([(64, (-1, -1)), (128, (-1, -1)), (128, (700, 0))])
    def test_odd_many_tiles_for_each_block(self, head_dim, window_size):
        """Long enough to be folded, with odd and even numbers of tiles, dense and packed."""
        options = {"causal": True, "window_size": window_size}
        self.check([3100, 50, 3300], [3100, 70, 3300], 16, 8, head_dim, **options)
        states = self.states([5, 850], [5, 850], 16, 8, head_dim)

        def reference(*qkv):
            return torch.stack([reference_attention(*row, **options)[0] for row in zip(*qkv, strict=True)])

        function = functools.partial(flash_attn_func, backend="triton", **options)
        assert_matches(with_gradients(function, *states), reference, *states)
