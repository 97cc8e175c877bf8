"""The norms, RoPE, activations and loss, forward and backward, against plain torch."""

import functools
import itertools
import unittest

import torch
import torch.nn.functional as F
from parameterized import parameterized
from transformers.activations import ACT2FN

from tests.testing_utils import DEVICE, ON_GPU, assert_as_accurate, require_gpu, require_triton
from transformers_fa2.kernels import Norm
from transformers_fa2.layers.mlp import ACTIVATIONS
from transformers_fa2.ops import activation
from transformers_fa2.ops.loss import cross_entropy, head_cross_entropy
from transformers_fa2.ops.norm import fused_norm
from transformers_fa2.ops.rotary import apply_rotary

TYPES = [torch.float16, *[torch.bfloat16] * ON_GPU]
STOCK_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2")
fused_activation = functools.partial(activation.fused_activation, consume=True)


def randn(*shape, dtype=torch.float16, scale=1.0):
    return (torch.randn(*shape) * scale).to(DEVICE, dtype)


def assert_matches(ours, reference, *tensors, frozen=()):
    """The outputs, and the gradients of all but the `frozen` inputs."""
    results, grad_out = [], None
    for function, widen in ((ours, False), (reference, False), (reference, True)):
        inputs = [(tensor.double() if widen else tensor).detach() for tensor in tensors]
        trained = [tensor.requires_grad_() for index, tensor in enumerate(inputs) if index not in frozen]
        out = function(*inputs)
        if grad_out is None:
            grad_out = torch.randn_like(out).transpose(0, -1).contiguous().transpose(0, -1)
        results.append([out.detach(), *torch.autograd.grad(out, trained, grad_out.to(out.dtype))])
    for index, values in enumerate(zip(*results, strict=True)):
        assert values[0].dtype == values[1].dtype
        assert_as_accurate(*values, factor=3 if index else 2, what=f"result {index}")


@require_triton
class FusedOpsTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    @parameterized.expand(itertools.product(TYPES, ((3, 7, 40), (1, 200), (37, 1100)), (False, True)))
    def test_odd_norms(self, dtype, shape, is_frozen):
        size = shape[-1]
        x, weight, bias = randn(*shape, dtype=dtype) + 1, randn(size, dtype=dtype), randn(size, dtype=dtype)
        frozen = (1, 2) * is_frozen
        assert_matches(
            lambda x, w: fused_norm(x, Norm(w, None, 1e-5, False), dtype),
            lambda x, w: F.rms_norm(x, (size,), w, 1e-5),
            *(x, weight),
            frozen=frozen,
        )
        assert_matches(
            lambda x, w: fused_norm(x, Norm(w, None, 1e-5, False, unit_offset=True), dtype),
            lambda x, w: F.rms_norm(x, (size,), 1 + w, 1e-5),
            *(x, weight),
            frozen=frozen,
        )
        assert_matches(
            lambda x, w, b: fused_norm(x, Norm(w, b, 1e-5, True), dtype),
            lambda x, w, b: F.layer_norm(x, (size,), w, b),
            *(x, weight, bias),
            frozen=frozen,
        )

    @require_gpu
    def test_a_norms_weight_gradient_sums_many_rows_and_repeats(self):
        x, weight, grad = randn(9001, 5120), randn(5120).float().requires_grad_(), randn(9001, 5120).float()
        first, second = (
            torch.autograd.grad(fused_norm(x, Norm(weight, None, 1e-5, False), torch.float32), weight, grad)[0]
            for _ in range(2)
        )
        self.assertTrue(torch.equal(first, second))
        plain, exact = ((F.rms_norm(it, (5120,), eps=1e-5) * grad).sum(0) for it in (x.float(), x.double()))
        assert_as_accurate(first, plain, exact, factor=3)

    @parameterized.expand(itertools.product(TYPES, STOCK_ACTIVATIONS))
    def test_odd_activations(self, dtype, stock_name):
        stock = ACT2FN[stock_name]
        name = ACTIVATIONS[type(stock).__name__]
        x, up = randn(1, 3, 500, dtype=dtype, scale=3), randn(1, 3, 500, dtype=dtype)
        x[0, 0, :3] = torch.tensor([0.0, 30, -30])
        assert_matches(lambda x: fused_activation(name, x.clone()), stock, x)
        assert_matches(lambda x, up: fused_activation(name, x.clone(), up.clone()), lambda x, up: stock(x) * up, x, up)
        assert_as_accurate(fused_activation(name, x.clone(), up), stock(x) * up, stock(x.double()) * up)

    def test_odd_joined_activation(self):
        def stock(joined):
            gate, up = joined.chunk(2, dim=-1)
            return F.silu(gate) * up

        joined = randn(2, 3, 2 * 520, scale=3)
        assert_matches(lambda it: fused_activation("silu", it.clone(), joined=True), stock, joined)
        assert_as_accurate(fused_activation("silu", joined.clone(), joined=True), stock(joined), stock(joined.double()))

    def test_a_retained_graph_keeps_the_activations_inputs(self):
        inputs = [randn(2, 40).requires_grad_() for _ in range(2)]
        out = fused_activation("silu", *(tensor.clone() for tensor in inputs)).sum()
        first = [grad.clone() for grad in torch.autograd.grad(out, inputs, retain_graph=True)]
        torch.testing.assert_close(list(torch.autograd.grad(out, inputs)), first, rtol=0, atol=0)

    @parameterized.expand(itertools.product(TYPES, ((128, 128), (80, 32), (64, 32), (20, 6)), (1, 3)))
    def test_odd_rotary(self, dtype, sizes, table_rows):
        head_dim, rotary_dim = sizes
        cos, sin = (randn(table_rows, 5, rotary_dim, dtype=dtype) for _ in range(2))  # with two unlike halves

        def rotated(backend):
            return lambda fused, *tables: apply_rotary((fused[..., 1, :],), *tables, backend)[0]

        assert_matches(
            rotated("triton"), rotated("torch"), randn(3, 5, 3, 3, head_dim, dtype=dtype), cos, sin, frozen=(1, 2)
        )

    def test_trained_rotary_tables_get_gradients(self):
        cos, sin = (randn(1, 5, 16).requires_grad_() for _ in range(2))
        states = randn(1, 5, 1, 16)
        apply_rotary((states,), cos, sin, "triton")[0].sum().backward()
        self.assertTrue(torch.equal(cos.grad, states[:, :, 0]))

    def test_a_second_derivative_raises(self):
        x, targets = randn(2, 16).requires_grad_(), torch.tensor([1, 2], device=DEVICE)
        for out in (
            fused_norm(x, Norm(x[0], None, 1e-5, False), x.dtype),
            fused_activation("silu", x.clone()),
            cross_entropy(x, targets, -100, "triton"),
        ):
            with self.assertRaisesRegex(RuntimeError, "second derivative"):
                torch.autograd.grad(out.sum(), x, create_graph=True)

    @require_gpu
    def test_more_than_two_billion_elements(self):
        x = torch.ones(2**31 // 4096 + 3, 4096, device=DEVICE, dtype=torch.bfloat16)
        x[-2:] = randn(2, 4096)
        targets, tables = torch.full((len(x),), 7, device=DEVICE), x[None, :, :128].contiguous()
        for function in (
            lambda x: fused_norm(x, Norm(tables.new_ones(4096), None, 1e-5, True), x.dtype),
            lambda x: fused_activation("silu", x.clone()),
            lambda x: apply_rotary((x.view(1, -1, 32, 128),), *[tables[:, -len(x) :]] * 2, "triton")[0].view_as(x),
            lambda x: cross_entropy(x, targets[: len(x)], -100, "triton"),
        ):
            results = []
            for rows in (x.detach().requires_grad_(), x[-2:].detach().requires_grad_()):
                out = function(rows)
                grad = torch.autograd.grad(out, rows, rows.detach() if out.ndim else None)[0][-2:].clone()
                results.append([grad, out[-2:].detach().clone()] if out.ndim else [grad])
                del out
            torch.testing.assert_close(*results, rtol=0, atol=0)


class LossTest(unittest.TestCase):
    backend = "torch"

    def setUp(self):
        torch.manual_seed(0)

    def targets(self, tokens, vocabulary):
        targets = torch.randint(vocabulary, (tokens,), device=DEVICE)
        targets[1::3], targets[0] = -100, vocabulary - 1
        return targets

    def stock(self, logits, targets):
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="sum")

    @parameterized.expand(itertools.product(TYPES, ((1, 97), (11, 8199))))
    def test_odd_cross_entropy(self, dtype, shape):
        logits, targets = randn(*shape, dtype=dtype, scale=4), self.targets(*shape)
        logits[0, : shape[1] // 2] = -torch.inf
        assert_matches(
            lambda x: cross_entropy(x, targets, -100, self.backend) / 16, lambda x: self.stock(x, targets) / 16, logits
        )

    @parameterized.expand([(3,), (21,)])
    def test_odd_head(self, tokens):
        targets = self.targets(tokens, 97)
        assert_matches(
            lambda x, w, b: head_cross_entropy(lambda part: F.linear(part, w, b), x, targets, -100, self.backend) / 16,
            lambda x, w, b: self.stock(F.linear(x, w, b), targets) / 16,
            *(randn(tokens, 32), randn(97, 32, scale=0.3), randn(97)),
        )

    def test_nothing_wide_is_kept_in_fp32(self):
        saved, logits = [], randn(16, 97).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda it: it):
            cross_entropy(logits, self.targets(16, 97), -100, self.backend)
        self.assertEqual({tensor.dtype for tensor in saved if tensor.ndim == 2}, {torch.float16})

    def test_a_scaled_fp16_loss_keeps_small_gradients(self):
        logits, targets = torch.zeros(2, 4096, device=DEVICE).half().requires_grad_(), self.targets(2, 4096)
        (cross_entropy(logits, targets, -100, self.backend) / 2**16 * 2**14).backward()
        self.assertEqual(logits.grad[0, 0].item(), 2**-14)

    @parameterized.expand([(97,), (-1,)])
    def test_a_target_outside_the_vocabulary_raises(self, target):
        with self.assertRaisesRegex((IndexError, RuntimeError), "out of bounds"):
            cross_entropy(torch.zeros(1, 97), torch.tensor([target]), -100, "torch" if ON_GPU else self.backend)


@require_triton
class LossKernelTest(LossTest):
    backend = "triton"
