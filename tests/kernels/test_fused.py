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
    from transformers_fa2.kernels.lora import Adapter
    from transformers_fa2.kernels.lora.expand import expand
    from transformers_fa2.kernels.lora.shrink import shrink
    from transformers_fa2.kernels.norm import normalize
    from transformers_fa2.ops.experts import add_experts, route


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
        added = ours(1, add_to=residual.clone(), multiplier=0.3)
        assert_matches(added, lambda r, *args: r + 0.3 * outputs(*args)[0], residual, *operands)
        if tokens == 1:
            scale = randn(600)
            assert_matches(
                ours(1, rms_norm=Norm(scale, None, 1e-5, False, has_bias), activation="relu"),
                lambda scale, x, *rest: outputs(F.rms_norm(x, (600,), scale + has_bias, 1e-5), *rest)[0].relu(),
                scale,
                *operands,
            )

    @parameterized.expand([(1, 4200), (3, 1100)])
    def test_fp32_adapter_whose_sum_has_several_splits(self, tokens, inputs):
        x, weight = randn(tokens, inputs), randn(9, inputs, scale=0.02)
        a, b = torch.randn(5, inputs, device=DEVICE) * 0.02, torch.randn(9, 5, device=DEVICE)
        updates = shrink(x, [[Adapter(a, b, 0.5)]])
        self.assertGreater(updates.SPLITS, 1)
        results = [expand([F.linear(x, weight)], updates)[0]]
        if tokens == 1:
            results.append(streamed_linear(x, [weight], [None], updates=updates))
        for result in results:
            assert_matches(result, lambda x, w, a, b: x @ w.T + x @ a.to(x).T @ b.to(x).T * 0.5, x, weight, a, b)

    @parameterized.expand(itertools.product((1, 32), (4096, 11008)))
    @require_gpu
    def test_linear_at_a_real_width(self, tokens, inputs):
        if not streams_weights(DEVICE, tokens, [4096]):
            self.skipTest("needs a Hopper GPU")
        x, weights = randn(tokens, inputs), [randn(4096, inputs, scale=0.02) for _ in range(2)]
        assert_matches(streamed_linear(x, weights[:1], [None]), F.linear, x, weights[0])
        gated = streamed_linear(x, weights, [None] * 2, activation="silu")
        assert_matches(gated, lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T), x, *weights)

    @parameterized.expand(
        [
            (6, 2, 64, 64, None),
            (3, 3, 80, 32, "layer norm"),
            (14, 2, 32, 16, "layer norm"),
            (10, 10, 16, 0, None),
            (6, 2, 48, 48, "gemma"),
            (18, 9, 24, 24, "across heads"),
            (3, 1, 16, 0, "across heads"),
        ]
    )
    def test_odd_rotate_append(self, heads, kv_heads, head_dim, rotary_dim, kind):
        q, k, v = randn(3, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=1)
        cos, sin = randn(3, rotary_dim), randn(3, rotary_dim)
        sizes = [head_dim * (count if kind == "across heads" else 1) for count in (heads, kv_heads)]
        centered = kind == "layer norm"
        norms = [
            Norm(randn(size), randn(size) if centered else None, 1e-5, centered, kind == "gemma") for size in sizes
        ]
        pools = torch.zeros(2, 5, kv_heads, head_dim, dtype=torch.float16, device=DEVICE)
        slots = torch.tensor([4, -1, 0], device=DEVICE)
        rotary = (cos, sin) if rotary_dim else None
        rotated = rotate_append((q, k, v), rotary, kind and norms, pools.unbind(), slots, Fp8Cache())[:2]

        def reference(states, cos, sin, weight, *bias):
            spans = states.reshape(-1, len(weight))
            if centered:
                spans = F.layer_norm(spans, weight.shape, weight, *bias)
            elif kind:
                spans = F.rms_norm(spans, weight.shape, weight + (kind == "gemma"), 1e-5)
            return apply_rotary([spans.view(states.shape)], cos, sin)[0] if rotary_dim else spans.view(states.shape)

        for result, states, norm in zip(rotated, (q, k), norms, strict=True):
            assert_matches(result, reference, states, cos, sin, *norm[: 1 + centered])
        self.assertTrue(torch.equal(pools[:, [4, 0]], torch.stack((rotated[1], v))[:, [0, 2]]))
        self.assertEqual(pools[:, 1:4].count_nonzero(), 0)

    def test_odd_norm_added_to_a_residual(self):
        x, weight, residual = randn(5, 600), randn(600), randn(5, 600)
        added = normalize(x, Norm(weight, None, 1e-5, False, True), x.dtype, add_to=residual.clone())
        assert_matches(added, lambda x, w, r: r + F.rms_norm(x, (600,), 1 + w, 1e-5), x, weight, residual)

    @parameterized.expand([(1, 11, 3, True), (5, 11, 3, False), (70, 3, 1, False)])
    def test_odd_experts(self, tokens, experts, top_k, normalizes):
        x, residual = randn(tokens, 152), randn(tokens, 152)
        gate_up, down = randn(experts, 2 * 72, 152, scale=0.1), randn(experts, 152, 72, scale=0.1)
        logits = (torch.rand(tokens, experts).argsort(1) * 0.25).to(x)  # without ties
        shares, chosen = logits.float().softmax(1).topk(top_k)
        shares = shares / shares.sum(1, keepdim=True) if normalizes else shares
        choices = route(logits, top_k, normalizes)
        torch.testing.assert_close(choices, (chosen.int(), shares))

        def reference(x, residual, gate_up, down):
            gate, up = (gate_up[chosen] @ x[:, None, :, None]).chunk(2, dim=2)
            return residual + ((down[chosen] @ (F.silu(gate) * up))[..., 0] * shares[..., None].to(x)).sum(1)

        # What no token has chosen must not be read.
        is_chosen = torch.isin(torch.arange(experts, device=DEVICE), chosen)[:, None, None]
        ours = residual.clone()
        add_experts(x, choices, gate_up.where(is_chosen, torch.nan), "silu", down.where(is_chosen, torch.nan), ours)
        assert_matches(ours, reference, x, residual, gate_up, down)

    def test_odd_router_logits_still_choose_distinct_experts(self):
        logits = torch.tensor([[1.0] * 5, [torch.nan] * 5, [-torch.inf] * 4 + [0], [torch.inf, 0, 1, torch.nan, 2]])
        chosen, shares = route(logits.to(DEVICE), 3, True)
        self.assertEqual(chosen.tolist(), [[0, 1, 2], [0, 1, 2], [4, 0, 1], [0, 4, 2]])
        self.assertEqual(shares.isnan().all(1).tolist(), [False, True, False, True])
