"""The FP8 kernels against `ops.fp8` on the CPU."""

import itertools
import unittest
from unittest import mock

import torch
import torch.nn.functional as F
from parameterized import parameterized

from tests.kernels.test_fused import randn
from tests.testing_utils import DEVICE, HAS_TRITON, ON_GPU, assert_as_accurate, require_fp8_kernels, require_gpu
from transformers_fa2.cache import PAGE_SIZE, Fp8Pool
from transformers_fa2.kernels import Norm
from transformers_fa2.ops import fp8 as fp8_ops
from transformers_fa2.ops.attention import Options
from transformers_fa2.ops.fp8 import FP8, from_fp8, to_fp8
from transformers_fa2.ops.fp8_linear import fp8_linear

if HAS_TRITON:
    from transformers_fa2.kernels.append import Fp8Cache, rotate_append
    from transformers_fa2.kernels.configs import streams_weights
    from transformers_fa2.kernels.fp8.pointwise import add_scaled, expand, quantize
    from transformers_fa2.kernels.linear import Scales, streamed_linear
    from transformers_fa2.ops.kvcache.fused import decode_pages


def static_scale(value):
    return None if value is None else torch.tensor([value], device=DEVICE)


def held(x, static=None):
    """As the CPU rounds it, in fp64."""
    return from_fp8(*to_fp8(x.cpu(), static), torch.float64).to(DEVICE)


def attention(q, k, v, left=-1):
    """Causal, for one row: `(queries, heads, head_dim)` and `(keys, kv_heads, head_dim)`."""
    distance = torch.arange(len(k), device=DEVICE) - torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
    seen = (distance <= 0) & ((distance >= -left) | (left < 0))
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q * q.shape[-1] ** -0.5, k).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@require_fp8_kernels
class Fp8KernelTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def assert_rounds_like_torch(self, actual, exact, static):
        """Each value is no further from the exact one than torch's choice is, which leaves a tie open."""
        expected = held(exact.float(), static)
        self.assertTrue(((actual - exact).abs() <= (expected - exact).abs() + 1e-3 * exact.abs() + 1e-7).all())
        self.assertLess((~actual.double().isclose(expected, rtol=1e-3)).float().mean(), 0.01)

    @parameterized.expand([(None,), (0.0037,)])
    def test_odd_quantize(self, static):
        """The static scale is too small for these values."""
        x, up, weight, bias, static = (
            randn(3, 1100, scale=3),
            randn(3, 1100),
            randn(1100),
            randn(1100),
            static_scale(static),
        )
        x[1] = 0
        wide = x.double()
        for options, exact in (
            ({}, wide),
            ({"activation": "silu", "up": up}, F.silu(wide) * up),
            ({"norm": Norm(weight, None, 1e-5, False)}, F.rms_norm(wide, (1100,), weight.double(), 1e-5)),
            ({"norm": Norm(weight, bias, 1e-5, True)}, F.layer_norm(wide, (1100,), weight.double(), bias.double())),
        ):
            self.assert_rounds_like_torch(from_fp8(*quantize(x, static, **options), torch.float64), exact, static)

    def assert_product_matches(self, actual, reference, *operands):
        """The FP8 tensor cores add up in fewer bits than fp32, so plain torch is bf16 here."""
        plain, exact = (reference(*(it.to(dtype) for it in operands)) for dtype in (torch.bfloat16, torch.float64))
        assert_as_accurate(actual, plain, exact)

    @parameterized.expand([(1,), (5,), (100,)])
    def test_odd_linear(self, tokens):
        if not streams_weights(DEVICE, tokens, [70, 70], True):
            self.skipTest("needs a Hopper GPU")
        x, residual = randn(tokens, 600), randn(tokens, 70)
        weights = [to_fp8(randn(size, 600, scale=0.05) * (size > 9)) for size in (70, 70, 9)]
        biases = [randn(len(codes)) for codes, _ in weights]
        codes, scales = quantize(x, None)

        def ours(count, **options):
            matrices, weight_scales = zip(*weights[:count], strict=True)
            in_fp8 = Scales(weight_scales, scales, torch.float16)
            return streamed_linear(codes, matrices, biases[:count], scales=in_fp8, **options)

        def outputs(x, *parameters):
            return [F.linear(x, weight, bias) for weight, bias in zip(parameters[:3], parameters[3:], strict=True)]

        x_held, *rest = (
            from_fp8(codes, scales, torch.float64),
            *(from_fp8(*it, torch.float64) for it in weights),
            *biases,
        )
        self.assert_product_matches(ours(3), lambda *it: torch.cat(outputs(*it), dim=1), x_held, *rest)
        gated = ours(2, activation="silu")
        self.assert_product_matches(gated, lambda *it: F.silu(outputs(*it)[0]) * outputs(*it)[1], x_held, *rest)
        added = ours(1, add_to=residual.clone())
        self.assert_product_matches(added, lambda r, *it: r + outputs(*it)[0], residual, x_held, *rest)
        added = add_scaled(residual.clone(), codes.float() @ weights[0][0].float().T, scales, weights[0][1], biases[0])
        self.assert_product_matches(added, lambda r, *it: r + outputs(*it)[0], residual, x_held, *rest)

    @parameterized.expand(itertools.product((1, 20, 300), (4096, 8192, 14336)))
    @require_gpu
    def test_linear_at_a_real_width_is_the_cpus(self, tokens, inputs):
        x, (codes, scales) = randn(tokens, inputs), to_fp8(randn(4096, inputs, scale=0.02))
        static, operands = static_scale(2**-6), (held(x, static_scale(2**-6)), from_fp8(codes, scales, torch.float64))
        on_cpu = fp8_linear(x.cpu().float(), codes.cpu(), scales.cpu(), None, static.cpu())
        torch.testing.assert_close(on_cpu.double(), F.linear(*operands).cpu(), atol=1e-4, rtol=0)
        self.assert_product_matches(fp8_linear(x, codes, scales, None, static), F.linear, *operands)
        if streams_weights(DEVICE, tokens, [4096], True):
            x, x_scales = quantize(x, static)
            streamed = streamed_linear(x, [codes], [None], scales=Scales([scales], x_scales, torch.float16))
            self.assert_product_matches(streamed, F.linear, *operands)

    @parameterized.expand(itertools.product((torch.float16, torch.bfloat16), (64, 2048)))
    @require_gpu
    def test_long_sums_with_a_bias_at_any_token_count(self, dtype, outputs):
        weight, bias = to_fp8(randn(outputs, 8192, scale=0.02)), randn(outputs).to(dtype)
        threshold = fp8_ops.FAST_SUM_BIASED_OUTPUTS // outputs
        for tokens in (1, 40, threshold - 1, threshold):
            x = to_fp8(randn(tokens, 8192))
            exact = F.linear(*(from_fp8(*it, torch.float64) for it in (x, weight)), bias.double())
            error = fp8_ops.multiply(x, *weight, bias, dtype) - exact
            self.assertLess(error.norm() / exact.norm(), 2**-7)

    @parameterized.expand([(6, 2, 64, None), (3, 3, 80, 0.004)])
    def test_odd_append(self, heads, kv_heads, head_dim, static):
        q, k, v = randn(4, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=1)
        v[3, 0, 5] = torch.nan
        pool, static = Fp8Pool(2, (kv_heads, head_dim), torch.float16, DEVICE), static_scale(static)
        slots, unturned = torch.tensor([70, -1, 0, 127], device=DEVICE), (q.new_ones(4, 16), q.new_zeros(4, 16))
        pools, fp8 = pool.pages.view(FP8).unbind(), Fp8Cache(PAGE_SIZE, True, (static, static))
        _, *passed_on = rotate_append((q, k, v), unturned, None, pools, slots, fp8)
        for part, states in enumerate((k, v)):
            self.assert_rounds_like_torch(passed_on[part][:3], states[:3].double(), static)
            stored = pool.read(part, slots[[0, 2, 3]])
            torch.testing.assert_close(stored, passed_on[part][[0, 2, 3]], atol=0, rtol=0, equal_nan=True)
            self.assertEqual(pool.read(part, torch.arange(1, 70, device=DEVICE)).count_nonzero(), 0)
        self.assertTrue(passed_on[1][3, 0].isnan().all())

    def test_odd_expand(self):
        codes, scales = to_fp8(randn(3, 1100))
        self.assertTrue(torch.equal(expand(codes, scales, torch.float16), from_fp8(codes, scales, torch.float16)))

    def check_decode(self, q, rows, splits, left=-1):
        """`rows` holds each row's `(2, keys, kv_heads, head_dim)`. Pages are shuffled, and unused slots hold NaN."""
        heads, width = rows[0].shape[2:], max(-(-row.shape[1] // PAGE_SIZE) for row in rows)
        pool, no_scales = Fp8Pool(len(rows) * width, heads, q.dtype, DEVICE), (None, None)
        everywhere = torch.arange(len(rows) * width * PAGE_SIZE, device=DEVICE)
        pool.write(everywhere, q.new_full((2, len(everywhere), *heads), torch.nan), no_scales)
        table = torch.randperm(len(rows) * width, dtype=torch.int32).view(len(rows), width).to(DEVICE)
        slots = (table[..., None].long() * PAGE_SIZE + torch.arange(PAGE_SIZE, device=DEVICE)).flatten(1)
        for row, own in zip(rows, slots, strict=True):
            pool.write(own[: row.shape[1]], row, no_scales)
        addresses = torch.tensor([table.data_ptr(), width, *(part.data_ptr() for part in pool.pages)], device=DEVICE)
        lengths = torch.tensor([row.shape[1] for row in rows], device=DEVICE)
        pages, options = ((addresses[2], addresses[3]), addresses[:2], lengths), Options(heads[1] ** -0.5, left)
        out = decode_pages(q, *pages, options, kv_heads=heads[0], page_size=PAGE_SIZE, is_fp8=True, splits=splits)

        def reference(dtype):
            pairs = zip(q.to(dtype), rows, strict=True)
            return torch.stack([attention(own, *held(row).to(dtype), left) for own, row in pairs])

        assert_as_accurate(out, reference(torch.bfloat16), reference(torch.float64), factor=3)
        return out

    @parameterized.expand(
        [
            (4, 2, 128, 1, 1, -1),
            (7, 1, 80, 3, 3, -1),
            (2, 2, 16, 2, 2, 70),
            (24, 1, 256, 1, 9, 3),
            (1, 1, 24, 1, 1, -1),
            (8, 1, 59, 3, 2, -1),
            (8, 1, 120, 1, 2, -1),
        ]
    )
    def test_odd_decode(self, heads, kv_heads, head_dim, queries, splits, left):
        rows = [randn(2, length, kv_heads, head_dim) for length in (queries, 113, 203)]
        self.check_decode(randn(3, queries, heads, head_dim), rows, splits, left)

    @parameterized.expand([(1000.0,), (0.001,)])
    def test_decode_far_from_unit_size(self, size):
        states = randn(2, 150, 1, 64, scale=size)
        states[1, :70] *= 0.05
        states[1, 70:80] = 0
        self.check_decode(randn(1, 1, 2, 64, scale=1 / size), [states], 2)

    @parameterized.expand(itertools.product(("needle", "half", "flat"), (1, 64) if ON_GPU else (1,)))
    def test_decode_among_very_many_keys(self, kind, splits):
        """With "half", the first key outweighs each other one by more than e4m3's range, but not all together."""
        length = 2**17 if ON_GPU else 2**12
        q, states = randn(1, 1, 1, 64).sign(), randn(2, length, 1, 64, scale=0.01)
        states[1] = randn(length, 1, 64, scale=0.3) + 1
        if kind != "flat":
            place, height = (length // 3, 3.0) if kind == "needle" else (0, 1.6)
            states[0, place], states[1, place] = q[0, 0] * height, -2.0
        out = self.check_decode(q, [states], splits)
        if kind != "half":
            self.assertAlmostEqual(out.mean().item(), -2.0 if kind == "needle" else 1.0, delta=0.01)


def cutlass_scaled_mm(a, b, a_scales, b_scales, bias, out_dtype, use_fast_accum):
    """What torch's CUTLASS kernel does: it takes the type that it writes from the bias, and is bf16 without one."""
    product = (a.float() * a_scales) @ (b.float() * b_scales)
    return product.bfloat16().view(out_dtype) if bias is None else (product + bias).to(bias.dtype).view(out_dtype)


class CutlassProductTest(unittest.TestCase):
    @parameterized.expand([(torch.float16,), (torch.bfloat16,)])
    def test_a_layer_without_a_bias(self, dtype):
        torch.manual_seed(0)
        x, weight = to_fp8(randn(5, 32)), to_fp8(randn(16, 32))
        with (
            mock.patch.object(fp8_ops, "has_fp8_tensor_cores", return_value=True),
            mock.patch.object(torch, "_scaled_mm", cutlass_scaled_mm),
        ):
            out = fp8_ops.multiply(x, *weight, None, dtype)
        torch.testing.assert_close(out, F.linear(*(from_fp8(*it, torch.float32) for it in (x, weight))).to(dtype))
