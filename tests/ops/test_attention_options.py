"""The soft cap, sinks, ALiBi, large heads, another value size, and the route for GPUs that have no flash kernel."""

import contextlib
import random
import sys
import unittest
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from parameterized import parameterized

from tests.ops.reference import (
    SCORE_OPTIONS,
    assert_finite_part_matches,
    assert_gradients_match,
    assert_matches,
    hopper_passes,
    offsets,
    packed_reference,
    random_states,
    reference_attention,
    score_options,
    skip_what_flash_attn_lacks,
    with_gradients,
)
from tests.testing_utils import (
    DEVICE,
    on_every_backend,
    require_gpu,
    require_hopper,
)
from transformers_fa2 import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from transformers_fa2.ops import availability
from transformers_fa2.ops.attention import dispatch
from transformers_fa2.ops.attention.backends import flash_attn, sdpa

Q_LENGTHS, K_LENGTHS = [5, 0, 9, 3], [7, 2, 9, 1]


def varlen(*qkv, lengths=(Q_LENGTHS, K_LENGTHS), **options):
    return flash_attn_varlen_func(*qkv, *map(offsets, lengths), *map(max, lengths), **options)


class OptionsTesterMixin:
    """The packed rows include one with no query, one with no key, and one with more queries than keys."""

    heads, kv_heads, head_dim = 4, 2, 32
    packed_lengths = [37, 0, 9, 2], [70, 2, 4, 0]
    dense_lengths = [21] * 2, [35] * 2

    def watching(self, names, head_dim):
        return contextlib.nullcontext()

    def states(self, lengths, head_dim=None, value_dim=None):
        tokens = [[sum(side)] for side in lengths]
        return random_states(*tokens, self.dtype, self.heads, self.kv_heads, head_dim or self.head_dim, value_dim)

    def check(self, names=(), dense=False, head_dim=None, value_dim=None, shares_slopes=False, **options):
        lengths = q_lengths, k_lengths = self.dense_lengths if dense else self.packed_lengths
        states = self.states(lengths, head_dim, value_dim)
        largest = max(tensor.shape[-1] for tensor in states)
        skip_what_flash_attn_lacks(self, names, largest)
        sequences = None if shares_slopes else len(q_lengths)
        options = score_options(names, self.dtype, self.heads, max(k_lengths), sequences) | options

        def attend(*qkv, **options):
            if not dense:
                return varlen(*qkv, lengths=lengths, backend=self.backend, **options)
            batches = (tensor.unflatten(0, (len(q_lengths), -1)) for tensor in qkv)
            return flash_attn_func(*batches, backend=self.backend, **options).flatten(0, 1)

        def reference(*qkv, **options):
            return packed_reference(*qkv, *lengths, **options)[0]

        with self.watching(names, largest):
            assert_gradients_match(attend, reference, states, **options)

    @parameterized.expand(SCORE_OPTIONS)
    def test_odd_one_option(self, name):
        self.check([name], causal=True)

    @parameterized.expand([("packed", False), ("dense", True)])
    def test_odd_soft_cap_and_sinks(self, _, dense):
        self.check(["softcap", "sinks"], dense, window_size=(19, 5), softmax_scale=0.2)

    @parameterized.expand([("packed", False), ("dense", True)])
    def test_odd_every_option(self, _, dense):
        """With no mask, ALiBi also meets the keys after a query."""
        self.check(SCORE_OPTIONS, dense)

    def test_slopes_that_all_sequences_share(self):
        self.check(["alibi_slopes"], shares_slopes=True, causal=True)

    @parameterized.expand([("far_below_the_scores", 0.05), ("far_above_the_scores", 50.0)])
    def test_soft_cap(self, _, softcap):
        self.check(softcap=softcap, causal=True)

    def test_sinks_far_from_the_scores(self):
        sinks = torch.tensor([-200.0, 200.0, 8.0, 0.0], dtype=self.dtype, device=DEVICE)
        self.check(["sinks"], sinks=sinks, causal=True)

    @parameterized.expand([(64, 128), (128, 64), (192, 128), (20, 7)])
    def test_odd_value_size(self, head_dim, value_dim):
        self.check(head_dim=head_dim, value_dim=value_dim, causal=True)

    def test_odd_value_size_in_a_dense_batch(self):
        self.check(dense=True, head_dim=128, value_dim=64)

    def test_log_sum_exp(self):
        names, lengths = ["softcap", "sinks"], self.packed_lengths
        skip_what_flash_attn_lacks(self, names)
        qkv = self.states(lengths)[:3]
        options = {"window_size": (19, 5), **score_options(names, self.dtype, self.heads, max(lengths[1]))}
        lse = varlen(*qkv, lengths=lengths, return_attn_probs=True, backend=self.backend, **options)[1]
        plain = packed_reference(*qkv, *lengths, **options)[1]
        exact = packed_reference(*(tensor.double() for tensor in qkv), *lengths, **options)[1]
        assert_finite_part_matches(lse, plain, exact)


@on_every_backend
class OptionsTest(OptionsTesterMixin, unittest.TestCase):
    @parameterized.expand([(300,), (512,)])
    def test_odd_large_heads(self, head_dim):
        self.check(head_dim=head_dim, causal=True)

    def test_odd_large_heads_with_every_option(self):
        self.check(SCORE_OPTIONS, dense=True, head_dim=512, value_dim=256, causal=True)

    def test_slopes_get_no_gradient(self):
        skip_what_flash_attn_lacks(self)
        q, k, v, grad = self.states(self.packed_lengths)
        slopes = torch.ones(self.heads, device=DEVICE, requires_grad=True)
        options = {"causal": True, "alibi_slopes": slopes, "backend": self.backend}
        varlen(q.requires_grad_(), k, v, lengths=self.packed_lengths, **options).backward(grad)
        self.assertIsNotNone(q.grad)
        self.assertIsNone(slopes.grad)

    def test_sinks_that_alone_need_a_gradient(self):
        skip_what_flash_attn_lacks(self, ["sinks"])
        *qkv, grad = self.states(self.packed_lengths)
        sinks = score_options(["sinks"], self.dtype, self.heads, 1)["sinks"]

        def attend(q, k, v, sinks):
            return varlen(q, k, v, lengths=self.packed_lengths, causal=True, sinks=sinks, backend=self.backend)

        alone = with_gradients(lambda sinks: attend(*qkv, sinks), sinks, grad)[-1]
        torch.testing.assert_close(alone, with_gradients(attend, *qkv, sinks, grad)[-1])


@require_hopper
class HopperOptionsTest(OptionsTesterMixin, unittest.TestCase):
    """The same tests, on sizes that the Hopper kernels take. They have no ALiBi, which must find the portable ones."""

    backend, dtype, head_dim = "triton", torch.float16, 128
    packed_lengths = [413, 0, 130, 2, 1], [700, 2, 70, 0, 129]
    dense_lengths = [301] * 2, [413] * 2

    @contextlib.contextmanager
    def watching(self, names, head_dim):
        with hopper_passes() as passes:
            yield
        if "alibi_slopes" not in names and head_dim <= 128 and head_dim % 16 == 0:
            self.assertEqual(passes, {"forward", "backward"})

    @parameterized.expand([(16,), (48,), (112,)])
    def test_odd_head_size(self, head_dim):
        # Small heads reach the Hopper kernels only if there are many.
        self.heads, self.kv_heads = 16, 8
        self.check(head_dim=head_dim, causal=True)


class CaptureTest(unittest.TestCase):
    @require_gpu
    def test_a_cuda_graph_can_hold_sinks(self):
        """Continuous batching captures such calls."""
        q, k, v, _ = random_states([17], [19], torch.bfloat16)
        layout, sinks = (offsets(Q_LENGTHS), offsets(K_LENGTHS), 9, 9), torch.ones(2, device=DEVICE)
        expected, graph = flash_attn_varlen_func(q, k, v, *layout, causal=True, sinks=sinks), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = flash_attn_varlen_func(q, k, v, *layout, causal=True, sinks=sinks)
        graph.replay()
        self.assertTrue(torch.equal(out, expected))


class NoFlashKernelTest(unittest.TestCase):
    """This machine's device poses as a GPU that has no flash kernel, such as a T4."""

    def setUp(self):
        self.enterContext(mock.patch.object(dispatch, "_lacks_flash_kernel", return_value=True))

    @parameterized.expand([(seed,) for seed in range(12)])
    def test_buckets_match_the_reference(self, seed):
        draw = random.Random(seed)
        q_lengths = [9, *draw.choices([0, 1, 2, 3, 7, 40], k=5)]
        k_lengths = q_lengths if seed % 2 else [9, *draw.choices([0, 1, 4, 8, 50], k=5)]
        options = [{"causal": True}, {}, {"window_size": (2, 1)}][seed % 3]
        states = random_states([sum(q_lengths)], [sum(k_lengths)], torch.float32)
        with mock.patch.object(sdpa, "attend_in_buckets", wraps=sdpa.attend_in_buckets) as in_buckets:
            results = with_gradients(lambda *qkv: varlen(*qkv, lengths=(q_lengths, k_lengths), **options), *states)
        in_buckets.assert_called_once()
        assert_matches(results, lambda *qkv: packed_reference(*qkv, q_lengths, k_lengths, **options)[0], *states)

    def test_the_work_follows_the_real_tokens_in_few_calls(self):
        lengths = [500, *range(1, 41), *[2] * 200]
        with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as calls:
            varlen(*random_states([sum(lengths)], [sum(lengths)], torch.float32)[:3], lengths=[lengths] * 2)
        self.assertIn(calls.call_count, range(1, 5))
        self.assertLessEqual(sum(call.args[0][:, 0, :, 0].numel() for call in calls.call_args_list), 2 * sum(lengths))

    def test_auto_takes_flash_attn_where_that_works(self):
        states = random_states([17], [19], torch.float32)[:3]
        with (
            mock.patch.object(flash_attn, "obstacle", return_value=None),
            mock.patch.object(flash_attn, "attend", return_value=(states[0][None], None)) as attend,
        ):
            varlen(*states)
            varlen(*states, backend="torch")
        attend.assert_called_once()

    def test_the_rocm_build_of_flash_attn_is_accepted(self):
        modules = dict.fromkeys(("flash_attn", "flash_attn.flash_attn_interface"), SimpleNamespace())
        with mock.patch.dict(sys.modules, modules), mock.patch.object(torch.version, "hip", "7.0"):
            obstacle = availability.flash_attn_obstacle.__wrapped__
            self.assertIsNone(obstacle(torch.device("cuda", 7), torch.float16))
            self.assertIn("float16", obstacle(torch.device("cuda", 7), torch.float32))


class SkewedCacheTest(unittest.TestCase):
    @parameterized.expand([((-1, -1),), ((300, 0),)])
    def test_torch_gathers_about_as_many_keys_as_the_rows_have(self, window_size):
        lengths = [2, 0, 900, *[2] * 30, 40]
        q, k, v, _ = random_states([len(lengths), 1], [len(lengths), 900], torch.float32)
        with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as calls:
            out = flash_attn_with_kvcache(
                q, k, v, cache_seqlens=torch.tensor(lengths), window_size=window_size, backend="torch"
            )
        self.assertLessEqual(sum(call.args[1][:, 0, :, 0].numel() for call in calls.call_args_list), 2 * sum(lengths))
        rows = [
            reference_attention(q[row], k[row, :end], v[row, :end], window_size=window_size)[0]
            for row, end in enumerate(lengths)
        ]
        torch.testing.assert_close(out, torch.stack(rows))
