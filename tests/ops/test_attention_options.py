"""The soft cap, sinks, and the route for GPUs that have no flash kernel."""

import random
import sys
import unittest
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from parameterized import parameterized

from tests.ops.reference import (
    assert_matches,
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
    require_gpu,
    skip_in_reference_mode,
)
from transformers_fa2 import BackendUnavailableError, flash_attn_varlen_func, flash_attn_with_kvcache
from transformers_fa2.ops import availability
from transformers_fa2.ops.attention import dispatch
from transformers_fa2.ops.attention.backends import flash_attn, sdpa

Q_LENGTHS, K_LENGTHS = [5, 0, 9, 3], [7, 2, 9, 1]


def varlen(*qkv, lengths=(Q_LENGTHS, K_LENGTHS), **options):
    return flash_attn_varlen_func(*qkv, *map(offsets, lengths), *map(max, lengths), **options)


@on_every_backend
class ScoreOptionsTest(unittest.TestCase):
    def test_soft_cap(self):
        skip_in_reference_mode(self)
        states, options = random_states([17], [19], self.dtype), {"causal": True, "softcap": 0.7}
        if self.backend == "triton":
            with self.assertRaisesRegex(BackendUnavailableError, "no soft cap"):
                varlen(*states[:3], **options, backend=self.backend)
            return
        results = with_gradients(lambda *qkv: varlen(*qkv, **options, backend=self.backend), *states)
        assert_matches(results, lambda *qkv: packed_reference(*qkv, Q_LENGTHS, K_LENGTHS, **options)[0], *states)

    @parameterized.expand([(1,), *[(150,)] * ON_GPU])  # the second is large enough for the Hopper kernels
    def test_sinks(self, scale):
        skip_in_reference_mode(self)
        lengths = [[length * scale for length in side] for side in (Q_LENGTHS, K_LENGTHS)]
        *qkv, grad = random_states([17 * scale], [19 * scale], self.dtype, head_dim=64)

        def results(function, dtype):
            inputs = [it.to(dtype).detach().requires_grad_() for it in (*qkv, torch.tensor([2.0, -1.0], device=DEVICE))]
            out = function(*inputs[:3], causal=True, sinks=inputs[3])
            return out, *torch.autograd.grad(out, inputs, grad.to(dtype))

        def reference(*qkv, **options):
            return packed_reference(*qkv, *lengths, **options)[0]

        ours = results(
            lambda *qkv, **options: varlen(*qkv, lengths=lengths, **options, backend=self.backend), self.dtype
        )
        for triple in zip(ours, results(reference, self.dtype), results(reference, torch.float64), strict=True):
            assert_as_accurate(*triple, factor=3)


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
            self.assertIsNone(obstacle(torch.device("cuda", 7), torch.float16, 128))
            self.assertIn("float16", obstacle(torch.device("cuda", 7), torch.float32, 128))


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
