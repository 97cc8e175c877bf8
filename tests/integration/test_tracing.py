"""Under tracing, export, `torch.func` and forward-mode differentiation, the result is right for any mask, or raises."""

import copy
import io
import unittest
import warnings

import torch
from parameterized import parameterized, parameterized_class
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import other_architectures as others
from tests.model_tester import alone, random_ids, tensor
from tests.testing_utils import DEVICE
from tests.training.common import TESTERS
from transformers_fa2 import flash_attn_func, patch

BUILDERS = {
    "mistral": lambda: TESTERS["mistral"].eager_model(sliding_window=3),
    "exaone4": others.exaone4,
    "modernbert": others.modernbert,
}
SEEN_MASK, NEW_MASK = [[1] * 6] * 2, [[0, 1, 1, 1, 1, 1], [1, 1, 2, 2, 2, 0]]


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask=None):
        return self.model(input_ids, attention_mask, use_cache=False)[0]


@parameterized_class(
    [{"name": name} for name in BUILDERS], class_name_func=lambda cls, _, it: f"TracingTest_{it['name']}"
)
class TracingTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(warnings.catch_warnings(action="ignore"))
        torch.compiler.reset()
        self.eager, self.input_ids = BUILDERS[self.name](), random_ids(2, 6)
        self.ours = FirstOutput(patch(copy.deepcopy(self.eager)))

    def check_new_mask(self, function):
        output = function(self.input_ids, tensor(NEW_MASK))[tensor(NEW_MASK) > 0]
        torch.testing.assert_close(output, alone(self.eager, self.input_ids, NEW_MASK), atol=1e-4, rtol=0)

    def test_jit_trace(self):
        traced = torch.jit.trace(self.ours, (self.input_ids, tensor(SEEN_MASK)), check_trace=False)
        torch.jit.save(traced, io.BytesIO())
        self.check_new_mask(traced)

    def test_export(self):
        exported = torch.export.export(self.ours, (self.input_ids, tensor(SEEN_MASK)))
        self.assertNotIn("transformers_fa2", " ".join(str(node.target) for node in exported.graph.nodes))
        self.check_new_mask(exported.module())

    @parameterized.expand([(True,), (False,)])
    def test_compile(self, fullgraph):
        compiled = torch.compile(self.ours, backend="eager", fullgraph=fullgraph)
        torch.testing.assert_close(compiled(self.input_ids), self.eager(self.input_ids)[0], atol=1e-4, rtol=0)
        self.check_new_mask(compiled)

    def test_func_grad_for_each_row(self):
        parameters, masks = dict(self.ours.named_parameters()), tensor(NEW_MASK)

        def loss(parameters, ids, mask):
            return (
                torch.func.functional_call(self.ours, parameters, (ids[None], mask[None]))[0].sin().sum(1) * (mask > 0)
            ).sum()

        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, self.input_ids, masks)
        alone(self.eager, self.input_ids, NEW_MASK).sin().sum().backward()
        for gradient, parameter in zip(gradients.values(), self.eager.parameters(), strict=True):
            torch.testing.assert_close(gradient.sum(0), parameter.grad, atol=2e-3, rtol=1e-3)

    @parameterized.expand([("func",), ("dual",)])
    def test_forward_mode(self, how):
        embeds, mask = torch.randn(2, 6, 64, device=DEVICE), tensor([[1] * 6, [1] * 4 + [0] * 2])

        def tangent(model):
            def run(embeds):
                return model(inputs_embeds=embeds, attention_mask=mask, use_cache=False)[0][mask > 0]

            if how == "func":
                return torch.func.jvp(run, (embeds,), (embeds.flip(0),))[1]
            with torch.autograd.forward_ad.dual_level():
                return torch.autograd.forward_ad.unpack_dual(
                    run(torch.autograd.forward_ad.make_dual(embeds, embeds.flip(0)))
                )[1]

        with sdpa_kernel(SDPBackend.MATH):  # SDPA's fused kernels raise
            torch.testing.assert_close(tangent(self.ours.model), tangent(self.eager), atol=1e-3, rtol=1e-3)


class TracedLossTest(unittest.TestCase):
    def test_the_loss_rule_holds_under_torch_func(self):
        model, input_ids, mask = patch(TESTERS["llama"].eager_model()), random_ids(2, 6), tensor(NEW_MASK)
        inputs, parameters = {"attention_mask": mask, "labels": input_ids}, dict(model.named_parameters())
        gradients = torch.func.grad(lambda it: torch.func.functional_call(model, it, (input_ids,), inputs).loss)(
            parameters
        )
        model(input_ids, **inputs).loss.backward()
        for name, parameter in parameters.items():
            torch.testing.assert_close(gradients[name], parameter.grad, atol=1e-4, rtol=0)

    def test_the_functions_refuse_forward_mode(self):
        q = torch.randn(1, 4, 1, 16, device=DEVICE)
        with self.assertRaisesRegex(NotImplementedError, "forward-mode"):
            torch.func.jvp(lambda q: flash_attn_func(q, q, q, window_size=(1, 0)), (q,), (q,))
