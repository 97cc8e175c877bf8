"""Sizes, streams and devices that only a GPU has."""

import unittest

import torch
from parameterized import parameterized

from tests.ops.reference import assert_matches, offsets, packed_reference, random_states, with_gradients
from tests.ops.test_kvcache import assert_rows_match
from tests.ops.test_paged import assert_paged_matches, paged_inputs
from tests.testing_utils import DEVICE, require_gpu, require_two_gpus, slow
from transformers_fa2 import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from transformers_fa2.integers import cdiv
from transformers_fa2.ops.attention.backends.triton import HOPPER_MIN_ELEMENTS

BACKENDS = [("triton",), ("torch",)]


def causal(lengths, backend, device=DEVICE):
    layout = [offsets(lengths).to(device)] * 2 + [max(lengths)] * 2
    return lambda *qkv: flash_attn_varlen_func(*qkv, *layout, causal=True, backend=backend)


def causal_reference(lengths):
    return lambda *qkv: packed_reference(*qkv, lengths, lengths, causal=True)[0]


@require_gpu
class GpuAttentionTest(unittest.TestCase):
    def test_more_than_two_to_the_31_elements(self):
        # One test for both back ends, so that two workers never hold these tensors at once.
        lengths = [256] * 2050 + [113]
        k, v = (torch.randn(sum(lengths), 1, 128, dtype=torch.bfloat16, device=DEVICE) for _ in "kv")
        q = torch.randn(sum(lengths), 32, 128, dtype=torch.bfloat16, device=DEVICE)
        self.assertGreater(q.numel(), 2**31)
        last = [tensor[-113:] for tensor in (q, k, v, q)]
        results = [result[-113:].clone() for result in with_gradients(causal(lengths, "triton"), q, k, v, q)]
        assert_matches(results, causal_reference([113]), *last)
        torch.testing.assert_close(causal(lengths, "torch")(q, k, v)[-113:], results[0], atol=0.04, rtol=0)

    @parameterized.expand(BACKENDS)
    def test_80000_sequences(self, backend):
        lengths = [3, 5] * 40_000
        states = random_states([sum(lengths)], [sum(lengths)], torch.float16)
        last = [tensor[-80:] for tensor in states]
        results = with_gradients(causal(lengths, backend), *states)
        assert_matches([result[-80:] for result in results], causal_reference(lengths[:20]), *last)

        dense = [tensor.view(80_000, 4, -1, 32) for tensor in states]
        results = with_gradients(lambda *qkv: flash_attn_func(*qkv, causal=True, backend=backend), *dense)
        assert_matches([result[-20:].flatten(0, 1) for result in results], causal_reference([4] * 20), *last)

    @parameterized.expand([(size,) for size in (64, 80, 128, 256)])
    def test_bfloat16_at_length(self, head_dim):
        lengths = [2049, 1023, 511]
        states = random_states([sum(lengths)], [sum(lengths)], torch.bfloat16, 4, 2, head_dim)
        assert_matches(with_gradients(causal(lengths, "triton"), *states), causal_reference(lengths), *states)

    @parameterized.expand(BACKENDS)
    def test_side_stream(self, backend):
        states = random_states([300], [300], torch.float16)
        function = causal([100, 200], backend)
        with_gradients(function, *states)
        late = [torch.full_like(tensor, torch.nan) for tensor in states]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            for tensor, source in zip(late, states, strict=True):
                tensor.copy_(source)
            results = with_gradients(function, *late)
        torch.cuda.synchronize()
        assert_matches(results, causal_reference([100, 200]), *states)

    @parameterized.expand(BACKENDS)
    @require_two_gpus
    def test_device_that_is_not_current(self, backend):
        states = [tensor.to("cuda:1") for tensor in random_states([300], [300], torch.float16)]
        assert_matches(
            with_gradients(causal([100, 200], backend, "cuda:1"), *states), causal_reference([100, 200]), *states
        )

    @parameterized.expand([(1, 32), (512, 128)])
    def test_no_recompile_for_a_new_length(self, kv_heads, head_dim):
        import triton

        def run(lengths):
            states = random_states([sum(lengths)], [sum(lengths)], torch.float16, 2 * kv_heads, kv_heads, head_dim)
            with_gradients(causal(lengths, "triton"), *states)

        run([27, 19])
        compiled = []
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
            for lengths in ([17], [32], [129, 1, 64], [64] * 4):
                run(lengths)
        self.assertEqual(compiled, [])

    def test_odd_offsets_on_the_device_stay_in_bounds(self):
        q, k, v, _ = random_states([100], [100], torch.float16)
        bad = torch.tensor([0, 40, 9000], dtype=torch.int32, device=DEVICE)
        out = flash_attn_varlen_func(q, k, v, bad, bad, 9000, 9000, causal=True, backend="triton")
        self.assertTrue(torch.equal(out, causal([40, 60], "triton")(q, k, v)))


@require_gpu
class EveryHeadSizeTest(unittest.TestCase):
    """Each size compiles kernels of its own, and so has a test of its own."""

    def check(self, head_dim):
        lengths = [203, 1, 130]
        # With this many heads, a Hopper GPU runs its own kernels on every head size that they take.
        kv_heads = cdiv(HOPPER_MIN_ELEMENTS, sum(lengths) * head_dim)
        states = random_states([sum(lengths)], [sum(lengths)], torch.float16, 2 * kv_heads, kv_heads, head_dim)
        assert_matches(with_gradients(causal(lengths, "triton"), *states), causal_reference(lengths), *states)

        inputs = paged_inputs(states, lengths, lengths, page_size=64)
        out = inputs.attend(max(lengths), max(lengths), causal=True, backend="triton")
        assert_paged_matches(out, None, states, lengths, lengths, causal=True)

        q = states[0][: len(lengths), None]
        cache = {"cache_seqlens": inputs.cu_seqlens_k.diff(), "block_table": inputs.block_table}
        out = flash_attn_with_kvcache(q, inputs.k_pages, inputs.v_pages, **cache, backend="triton")
        assert_rows_match(out, q, states[1].split(lengths), states[2].split(lengths))

    @parameterized.expand([*range(8, 257, 8), 320, 512])
    @slow
    def test_head_size(self, head_dim):
        self.check(head_dim)

    @parameterized.expand([7, 33, 59, 111, 121, 129, 255, 383])
    @slow
    def test_odd_head_size(self, head_dim):
        self.check(head_dim)
