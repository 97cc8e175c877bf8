"""The kernels of the fused decoder layer against plain torch."""

import itertools
import unittest

import torch
import torch.nn.functional as F
from parameterized import parameterized

from tests.testing_utils import DEVICE, HAS_TRITON, assert_as_accurate, require_gpu, require_triton
from transformers_fa2.ops.rotary import apply_rotary

if HAS_TRITON:
    from transformers_fa2.kernels import Norm
    from transformers_fa2.kernels.append import Fp8Cache, rotate_append
    from transformers_fa2.kernels.configs import streams_weights
    from transformers_fa2.kernels.linear import streamed_linear


def randn(*shape, scale=1.0):
    return (torch.randn(*shape) * scale).to(DEVICE, torch.float16)


def assert_matches(actual, reference, *tensors):
    assert_as_accurate(actual, reference(*tensors), reference(*(tensor.double() for tensor in tensors)))


@require_triton
class FusedKernelTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    @parameterized.expand(itertools.product((1, 5, 33), (False, True)))
    def test_odd_linear(self, tokens, has_bias):
        if not streams_weights(DEVICE, tokens, [70, 70]):
            self.skipTest("needs a Hopper GPU")
        x, residual = randn(tokens, 600), randn(tokens, 70)
        weights = [randn(size, 600, scale=0.05) for size in (70, 70, 9)]
        biases = [randn(len(weight)) * has_bias for weight in weights]

        def ours(count, **options):
            return streamed_linear(x, weights[:count], biases[:count] if has_bias else [None] * count, **options)

        def outputs(x, *parameters):
            return [F.linear(x, weight, bias) for weight, bias in zip(parameters[:3], parameters[3:], strict=True)]

        operands = x, *weights, *biases
        assert_matches(ours(3), lambda *args: torch.cat(outputs(*args), dim=1), *operands)
        assert_matches(
            ours(2, activation="silu"), lambda *args: F.silu(outputs(*args)[0]) * outputs(*args)[1], *operands
        )
        assert_matches(ours(1, add_to=residual.clone()), lambda r, *args: r + outputs(*args)[0], residual, *operands)
        if tokens == 1:
            scale = randn(600)
            assert_matches(
                ours(1, rms_norm=Norm(scale, None, 1e-5, False), activation="relu"),
                lambda scale, x, *rest: outputs(F.rms_norm(x, (600,), scale, 1e-5), *rest)[0].relu(),
                scale,
                *operands,
            )

    @parameterized.expand(itertools.product((1, 32), (4096, 11008)))
    @require_gpu
    def test_linear_at_a_real_width(self, tokens, inputs):
        if not streams_weights(DEVICE, tokens, [4096]):
            self.skipTest("needs a Hopper GPU")
        x, weights = randn(tokens, inputs), [randn(4096, inputs, scale=0.02) for _ in range(2)]
        assert_matches(streamed_linear(x, weights[:1], [None]), F.linear, x, weights[0])
        gated = streamed_linear(x, weights, [None] * 2, activation="silu")
        assert_matches(gated, lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T), x, *weights)

    @parameterized.expand([(6, 2, 64, 64, False), (3, 3, 80, 32, True), (14, 2, 32, 16, True), (10, 10, 16, 16, False)])
    def test_odd_rotate_append(self, heads, kv_heads, head_dim, rotary_dim, normed):
        q, k, v = randn(3, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=1)
        cos, sin = randn(3, rotary_dim), randn(3, rotary_dim)
        norms = [(randn(head_dim), randn(head_dim)) if normed else (None, None) for _ in "qk"]
        pools = torch.zeros(2, 5, kv_heads, head_dim, dtype=torch.float16, device=DEVICE)
        slots = torch.tensor([4, -1, 0], device=DEVICE)
        rotated = rotate_append((q, k, v), (cos, sin), norms, 1e-5, pools.unbind(), slots, Fp8Cache())[:2]

        def reference(states, cos, sin, *norm):
            return apply_rotary([F.layer_norm(states, (head_dim,), *norm) if norm else states], cos, sin)[0]

        for result, states, head_norm in zip(rotated, (q, k), norms, strict=True):
            assert_matches(result, reference, states, cos, sin, *head_norm[: 2 * normed])
        self.assertTrue(torch.equal(pools[:, [4, 0]], torch.stack((rotated[1], v))[:, [0, 2]]))
        self.assertEqual(pools[:, 1:4].count_nonzero(), 0)
