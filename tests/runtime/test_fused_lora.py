"""PEFT's LoRA layers on the fused decoder's kernels, against their own forward."""

import itertools
import unittest
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from parameterized import parameterized
from torch import nn

from tests.model_tester import in_type
from tests.testing_utils import DEVICE, HAS_TRITON, assert_as_accurate, require_fp8_kernels, require_gpu, require_triton
from transformers_fa2.fp8 import Fp8Linear
from transformers_fa2.ops.fp8 import to_fp8

if HAS_TRITON:
    from transformers_fa2.ops.norm import Norm
    from transformers_fa2.ops.projection import Input
    from transformers_fa2.runtime import fused_modules
    from transformers_fa2.runtime.fused_modules import (
        DropoutMasks,
        calls_torch_dropout,
        project,
        project_and_activate,
        project_and_add,
    )

# One token, a few whose weights are streamed, and enough for a GEMM.
TOKENS = [(1,), (5,), (67,)]


def linears(inputs, dtype=torch.float16, bias=True, **outputs):
    torch.manual_seed(0)
    return nn.ModuleDict({name: nn.Linear(inputs, size, bias, DEVICE, dtype) for name, size in outputs.items()})


def adapt(layers, targets, name="default", **settings):
    config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, **{"r": 4} | settings)
    return peft.inject_adapter_in_model(config, layers, name).eval()


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape).to(DEVICE, dtype)


def seeded(seed):
    return DropoutMasks(torch.tensor([seed], device=DEVICE))


def transpose_in_memory(layer):
    weight = layer.lora_B["default"].weight
    weight.data = weight.data.T.contiguous().T


def keep_in_fp32(layer):
    for name, parameter in layer.named_parameters():
        parameter.data = parameter.data.float() if "lora_" in name else parameter.data


@require_triton
class FusedLoraTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(torch.no_grad())
        self.called = self.enterContext(
            mock.patch.object(fused_modules, "call_linear", wraps=fused_modules.call_linear)
        )

    def assert_matches(self, actual, layers, reference, *tensors):
        exact = reference(in_type(layers, torch.float64), *(tensor.double() for tensor in tensors))
        assert_as_accurate(actual, reference(layers, *tensors), exact)

    def check_layer(self, layers, tokens):
        """Each way to project. `q` and `v` have one even size."""
        (q, k, v), dtype = layers.values(), layers.k.weight.dtype
        x, scale, residual = (
            randn(*shape, dtype=dtype)
            for shape in ((tokens, k.in_features), (k.in_features,), (tokens, q.out_features))
        )
        source, added = Input(x, Norm(scale, None, 1e-5, False)), residual.clone()
        project_and_add(q, source, added, 0.3)

        def gated(gate, up):
            return F.silu(gate) * up

        for actual, reference in (
            (torch.cat(project([q, k, v], source), 1), lambda m, x, _: torch.cat([it(x) for it in m.values()], 1)),
            (project_and_activate([q, v], source, nn.SiLU(), False).x, lambda m, x, _: gated(m.q(x), m.v(x))),
            (project_and_activate([q], source, nn.SiLU(), True).x, lambda m, x, _: gated(*m.q(x).chunk(2, 1))),
            (project_and_activate([v], source, nn.ReLU(), False).x, lambda m, x, _: m.v(x).relu()),
            (added, lambda m, x, residual: residual + 0.3 * m.q(x)),
        ):

            def after_norm(m, x, scale, residual, reference=reference):
                return reference(m, F.rms_norm(x, scale.shape, scale, 1e-5), residual)

            self.assert_matches(actual, layers, after_norm, x, scale, residual)
        self.called.assert_not_called()

    @parameterized.expand(TOKENS)
    def test_odd_adapters_on_some_linears(self, tokens):
        layers = adapt(linears(136, q=70, k=9, v=70), "qv", r=3, rank_pattern={"v": 18}, alpha_pattern={"v": 27})
        adapt(layers, "q", "second", lora_alpha=5).q.set_adapter(["default", "second"])
        layers.v.set_adapter(["default", "second"])
        self.check_layer(layers, tokens)

    @parameterized.expand(itertools.product((1, 8, 32, 64, 256, 1500), (4096, 11008), (16, 72)))
    @require_gpu
    def test_fp32_adapters_over_bf16_at_a_real_width(self, tokens, inputs, rank):
        layers = adapt(linears(inputs, torch.bfloat16, False, q=4096, k=1024, v=4096), "qkv", r=rank, lora_alpha=rank)
        keep_in_fp32(layers)
        self.check_layer(layers, tokens)

    @parameterized.expand(TOKENS)
    @require_fp8_kernels
    def test_adapters_over_fp8_read_the_unrounded_input(self, tokens):
        layers = linears(32, q=16, v=16)
        for layer in layers.values():  # without weights, the rounding of the input could only show in the adapters
            Fp8Linear.take_over(layer, *to_fp8(layer.weight * 0), None)
        reference = adapt(linears(32, q=16, v=16), "v")
        adapt(layers, "v").half().v.lora_A.load_state_dict(reference.v.lora_A.state_dict())
        layers.v.lora_B.load_state_dict(reference.v.lora_B.state_dict())
        for layer in reference.values():
            layer.weight.zero_()
        gate, up = randn(tokens, 32), randn(tokens, 32)
        outputs = project(list(layers.values()), Input(gate.clone(), None, "relu", up))
        self.assert_matches(
            torch.cat(outputs, 1), reference, lambda m, x: torch.cat((m.q(x), m.v(x)), 1), gate.relu() * up
        )
        self.called.assert_not_called()

    @parameterized.expand(
        [
            ("disabled", {}, lambda layer: layer.enable_adapters(False), False),
            ("merged", {}, lambda layer: layer.merge(), False),
            ("inactive", {}, lambda layer: layer.set_adapter([]), False),
            ("dropout_in_eval", {"lora_dropout": 0.5}, lambda layer: None, False),
            ("merged_and_disabled", {}, lambda layer: (layer.merge(), layer.enable_adapters(False)), True),
            ("merged_with_a_hook", {}, lambda it: (it.merge(), it.register_forward_hook(lambda *a: -a[2])), True),
            ("hook", {}, lambda layer: layer.lora_A["default"].register_forward_hook(lambda *a: -a[2]), True),
            ("dora", {"use_dora": True}, lambda layer: None, True),
            ("bias", {"lora_bias": True}, lambda layer: None, True),
            ("fp32_over_fp16", {}, keep_in_fp32, True),
            ("transposed", {}, transpose_in_memory, True),
            ("no_dropout_module", {}, lambda layer: layer.lora_dropout.update({"default": nn.ReLU()}), True),
        ]
    )
    def test_which_layers_are_called(self, _, settings, change, is_called):
        layers, x = adapt(linears(16, q=16), "q", **settings), randn(1, 16)
        change(layers.q)
        self.assert_matches(project([layers.q], Input(x))[0], layers, lambda m, x: m.q(x), x)
        self.assertEqual(self.called.called, is_called)

    @parameterized.expand([("lora_A", (4, 8)), ("lora_A", (3, 16)), ("lora_B", (8, 4))])
    def test_an_adapter_that_does_not_fit_raises(self, factor, shape):
        layer = adapt(linears(16, q=16), "q").q
        getattr(layer, factor)["default"].weight.data = randn(*shape)
        with self.assertRaises(RuntimeError):
            project([layer], Input(randn(1, 16)))

    def revealing_layers(self, p):
        """Each output is one input after dropout. The two halves lie in different splits of the sum."""
        layers = adapt(linears(256, bias=False, q=16, v=16), "qv", r=16, lora_alpha=16, lora_dropout=p).train()
        for layer in layers.values():
            layer.weight.zero_()
            layer.lora_A["default"].weight.copy_(torch.eye(256)[[*range(8), *range(128, 136)]])
            layer.lora_B["default"].weight.copy_(torch.eye(16))
        return list(layers.values())

    def test_dropout_masks_are_independent_and_follow_the_seed(self):
        layers, source, masks = self.revealing_layers(0.75), Input(randn(48, 256).fill_(1)), seeded(1)
        state = torch.get_rng_state()
        q, v = project(layers, source, masks)
        (next_layer,), (next_step,) = project(layers[:1], source, masks), project(layers[:1], source, seeded(1 + 2**32))
        self.assertTrue(torch.equal(state, torch.get_rng_state()))
        self.assertEqual(q.unique().tolist(), [0, 4])
        self.assertAlmostEqual(q.mean().item(), 1, delta=0.25)  # four standard deviations, as below
        neighbours = (q.roll(*shift) for shift in ((1, 0), (16, 0), (1, 1), (2, 1), (4, 1), (8, 1)))
        for other in (v, next_layer, next_step, *neighbours):
            self.assertAlmostEqual((q == other).float().mean().item(), 0.75**2 + 0.25**2, delta=0.1)
        self.assertTrue(torch.equal(project(layers[:1], Input(source.x[:1]), seeded(1))[0], q[:1]))

    def test_the_halves_of_a_joined_projection_share_a_mask(self):
        layer, source = self.revealing_layers(0.5)[0], Input(randn(4, 256).fill_(1))
        layer.lora_B["default"].weight.copy_(torch.eye(16)[:8].repeat(2, 1))
        gate = project([layer], source, seeded(1))[0][:, :8]
        self.assertTrue(torch.equal(project_and_activate([layer], source, nn.ReLU(), True, seeded(1)).x, gate * gate))

    def test_dropout_of_everything(self):
        residual = randn(1, 16).zero_()
        project_and_add(self.revealing_layers(1.0)[0], Input(randn(1, 256)), residual, 1.0, seeded(1))
        self.assertEqual(residual.count_nonzero(), 0)
        self.called.assert_not_called()

    def test_which_dropout_torch_draws(self):
        (q, v), x = self.revealing_layers(0.5), randn(1, 256)
        keep_in_fp32(v)
        with torch.autocast(DEVICE.type, torch.float16):
            self.assertEqual([calls_torch_dropout(layer, x) for layer in (q, v)], [False, True])
        project([q, v], Input(x), seeded(1))
        project([q], Input(x))
        self.assertEqual([call.args[0] for call in self.called.call_args_list], [v, q])
        self.assertFalse(calls_torch_dropout(v.eval(), x))
