"""`apply_rotary_emb`, against a product of complex numbers."""

import itertools
import unittest

import torch
from parameterized import parameterized

from tests.testing_utils import DEVICE, HAS_TRITON, assert_as_accurate
from transformers_fa2.ops.rotary import apply_rotary_emb

BACKENDS = ["torch", *["triton"] * HAS_TRITON]
HEAD_DIM, TABLE_ROWS = 12, 9


def make_tables(rotary_dim=8, dtype=torch.float16):
    angles = torch.rand(TABLE_ROWS, rotary_dim // 2, device=DEVICE) * 6
    return angles.cos().to(dtype), angles.sin().to(dtype)


def randn(*shape):
    return torch.randn(*shape, 3, HEAD_DIM, device=DEVICE, dtype=torch.float16)


def integers(*values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def reference(x, cos, sin, positions, interleaved):
    """`positions` has one entry for each token, and None for a token that passes through."""
    half = cos.shape[1]
    pair = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    tokens = x.double().flatten(0, -3)
    out = tokens.clone()
    for index, position in enumerate(positions):
        if position is not None:
            turn = torch.complex(cos[position].double(), sin[position].double())
            turned = torch.complex(tokens[index, :, pair[0]], tokens[index, :, pair[1]]) * turn
            out[index, :, pair[0]], out[index, :, pair[1]] = turned.real, turned.imag
    return out.view(x.shape)


class RotaryEmbTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def assert_rotates(self, x, tables, positions, interleaved, **options):
        wide, x = x.double().requires_grad_(), x.clone().requires_grad_()
        expected = reference(wide, *tables, positions, interleaved)
        out = apply_rotary_emb(x, *tables, interleaved, **options)
        grad_out = torch.randn_like(out)
        out.backward(grad_out)
        expected.backward(grad_out.double())
        self.assertEqual(out.dtype, x.dtype)
        assert_as_accurate(out, expected.half(), expected)
        assert_as_accurate(x.grad, wide.grad.half(), wide.grad, factor=3, what="the gradient")

    @parameterized.expand(itertools.product(BACKENDS, (False, True), (6, HEAD_DIM)))
    def test_odd_batches(self, backend, interleaved, rotary_dim):
        dense, packed, cu_seqlens = randn(2, 3), randn(7), integers(0, 2, 2, 6)
        for x, positions, options in (
            (dense, [0, 1, 2, 0, 1, 2], {}),
            (dense, [6, 7, 8, 6, 7, 8], {"seqlen_offsets": 6}),
            (dense, [1, 2, 3, 7, 8, None], {"seqlen_offsets": integers(1, 7)}),
            (packed, [2, 3, 2, 3, 4, 5, None], {"seqlen_offsets": 2, "cu_seqlens": cu_seqlens, "max_seqlen": 4}),
            (packed, [5, 6, 1, 2, 3, 4, None], {"seqlen_offsets": integers(5, 3, 1), "cu_seqlens": cu_seqlens}),
            (packed, range(7), {"cu_seqlens": integers(0, 7)}),
        ):
            self.assert_rotates(x, make_tables(rotary_dim), positions, interleaved, backend=backend, **options)

    @parameterized.expand(BACKENDS)
    def test_tables_in_fp32_keep_the_type_of_x(self, backend):
        self.assert_rotates(randn(1, 2), make_tables(dtype=torch.float32), [0, 1], False, backend=backend)

    def test_in_place(self):
        x, tables = randn(2, 3), make_tables()
        expected = apply_rotary_emb(x, *tables)
        self.assertIs(apply_rotary_emb(x, *tables, inplace=True), x)
        self.assertTrue(torch.equal(x, expected))

    def test_training_in_place_on_the_views_of_one_projection(self):
        weights, tables, grad_out, results = randn(2, 2, 3).requires_grad_(), make_tables(), randn(2, 2, 3), []
        for inplace in (False, True):
            projected = weights * 2
            out = torch.stack([apply_rotary_emb(view, *tables, inplace=inplace) for view in projected.unbind()])
            self.assertEqual(torch.equal(projected, out), inplace)
            results.append((out, *torch.autograd.grad(out, weights, grad_out)))
        torch.testing.assert_close(*results, rtol=0, atol=0)

    def test_no_value_is_read_on_the_host(self):
        """A tensor on the meta device has no values, so any read would raise."""
        x, cos, sin, offsets, cu_seqlens = (
            tensor.to("meta") for tensor in (randn(2, 3), *make_tables(), integers(1, 2), integers(0, 1, 3))
        )
        self.assertEqual(apply_rotary_emb(x, cos, sin, True, True, offsets).shape, x.shape)
        self.assertEqual(apply_rotary_emb(x[0], cos, sin, False, False, offsets, cu_seqlens, 2).shape, x[0].shape)

    def test_bad_input(self):
        cos, sin = make_tables()
        for message, changes in (
            ("cu_seqlens is not given", {"x": randn(5)}),
            ("cu_seqlens is given", {"cu_seqlens": integers(0, 3)}),
            ("must both have shape", {"sin": sin[1:]}),
            ("rotate 16 channels, but a head has only 12", {"cos": cos.repeat(1, 2), "sin": sin.repeat(1, 2)}),
            ("they are on meta", {"cos": cos.to("meta")}),
            ("have 9 positions, but 3 tokens from position 7 need 10", {"seqlen_offsets": 7}),
            ("must not be negative", {"seqlen_offsets": -1}),
            (r"of shape \(2,\), not torch.int32 of shape \(1,\)", {"seqlen_offsets": integers(1)}),
            ("cu_seqlens must be int32", {"x": randn(5), "cu_seqlens": integers(0, 5).float()}),
            ("10 tokens from position 0", {"x": randn(10), "cu_seqlens": integers(0, 10), "max_seqlen": 10}),
            ("backend must be", {"backend": "cuda"}),
        ):
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                apply_rotary_emb(**{"x": randn(2, 3), "cos": cos, "sin": sin, **changes})
