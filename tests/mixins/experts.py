"""What is particular to a mixture of experts. A tester's `routings` have more experts than are chosen."""

import sys
from unittest import mock

import torch
from parameterized import parameterized

from tests.mixins.checks import DETAILS, logits_alone, packed_inputs
from tests.model_tester import LEFT, Models, random_ids, tensor
from tests.testing_utils import assert_as_accurate, require_gpu, skip_when_interpreted
from transformers_fa2 import describe, patch
from transformers_fa2.runtime.cuda_graphs import graphs_of


class ExpertsTesterMixin:
    def routed_models(self, routing):
        """bf16 would round so coarsely that a near tie between two experts went either way."""
        dtype = torch.float16 if self.dtype == torch.bfloat16 else self.dtype
        return self.tester.models(self.backend, dtype, num_experts_per_tok=2, **routing)

    def test_the_best_experts_are_chosen(self):
        for routing in self.tester.routings:
            with self.subTest(str(routing)):
                models = self.routed_models(routing)
                with mock.patch.object(torch, "topk", wraps=torch.topk) as stock_choice:
                    models.ours.generate(random_ids(1, 1), max_new_tokens=1)
                self.assertEqual(stock_choice.called, self.backend not in ("auto", "triton"))
                models = self.routed_models(routing)
                self.check_generation(models, [[1, 1, 1]], 2 + self.has_graphs)
                self.assertEqual(len(graphs_of(models.ours.model)), self.has_graphs)

    @parameterized.expand([(False,), (True,)])
    def test_the_router_loss_ignores_padding(self, fused_loss):
        skip_when_interpreted(self)
        models, (inputs, input_ids, documents) = self.models(), packed_inputs()
        model = patch(models.ours, backend=self.backend, fused_loss=fused_loss).train()
        output, real = model(**inputs, output_router_logits=True), tensor(documents) > 0
        self.assertEqual([logits.shape[0] for logits in output.router_logits], [real.numel()] * 2)
        torch.testing.assert_close(output.loss, model(**inputs).loss + 0.3 * output.aux_loss.to(output.loss.dtype))

        # Stock keeps the documents apart under a 4-D mask, but its loss function then needs the padding by itself.
        same = tensor(documents)[:, None, :, None] == tensor(documents)[:, None, None, :]
        seen = same.tril()

        def router_logits(stock):
            mask = torch.zeros_like(seen, dtype=stock.dtype).masked_fill(~seen, -1e4)
            return stock.model(input_ids, mask, output_router_logits=True).router_logits

        models.assert_matches(
            torch.stack(output.router_logits)[:, real.flatten()],
            lambda stock: torch.stack(router_logits(stock))[:, real.flatten()],
        )
        balance = vars(sys.modules[type(model).__module__])["load_balancing_loss_func"]
        expected = balance(output.router_logits, model.num_experts, model.num_experts_per_tok, real)
        torch.testing.assert_close(output.aux_loss, expected)

    def test_the_router_loss_and_its_gradient_are_stocks(self):
        if self.dtype != torch.float32:
            self.skipTest("rounding may change which experts are chosen")
        models, input_ids, mask = self.routed_models(self.tester.routings[0]), random_ids(3, 6), tensor(LEFT)
        losses = [model(input_ids, mask, output_router_logits=True).aux_loss for model in models]
        gradients = [
            torch.autograd.grad(loss, model.model.layers[0].mlp.gate.weight)[0]
            for loss, model in zip(losses, models, strict=True)
        ]
        assert_as_accurate(*losses)
        assert_as_accurate(*gradients, factor=3)

    def test_generate_with_a_config_that_asks_for_router_logits(self):
        models = self.models()
        models.ours.config.output_router_logits = True
        self.check_generation(models, [[0, 1, 1], [1, 1, 1]], 2 + self.has_graphs)
        self.assertEqual(len(graphs_of(models.ours.model)), self.has_graphs)

    def test_lora_on_the_experts(self):
        skip_when_interpreted(self)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        models = Models.of(self.lora_model(target_parameters=targets), self.backend, self.dtype)
        self.assertIn("real tokens only: on", describe(models.ours))
        self.check_generation(models, [[1, 1, 0], [1, 1, 1]], 3)
        self.assertEqual(len(graphs_of(models.ours.get_decoder())), 0)
        self.check_training(models, *packed_inputs())

    @require_gpu
    def test_a_large_batch_is_a_graph_too(self):
        models = self.models()
        input_ids = random_ids(2, 3).repeat(70, 1)
        output = models.ours.generate(input_ids, max_new_tokens=4, **DETAILS)
        models.assert_matches(
            torch.stack(output.logits, 1)[-2:],
            lambda m: logits_alone(m, output.sequences[-2:], torch.ones_like(input_ids[-2:]), 4),
        )
        self.assertEqual(len(graphs_of(models.ours.model)), self.has_graphs)
