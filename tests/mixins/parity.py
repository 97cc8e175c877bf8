"""What can differ between families: each path through a model once, against stock eager attention."""

import tempfile

import peft
import torch
import transformers
from parameterized import parameterized
from transformers import BitsAndBytesConfig

from tests.mixins.checks import ChecksMixin, graph_nodes, packed_inputs
from tests.mixins.fp8 import Fp8ChecksMixin
from tests.model_tester import LEFT, RIGHT, Models, in_type, random_ids, tensor
from tests.testing_utils import DEVICE, load_model, require_bitsandbytes, skip_in_reference_mode, skip_when_interpreted
from transformers_fa2 import describe, patch, unpatch
from transformers_fa2.runtime.cuda_graphs import graphs_of


def keep_first_head(model):
    """Prune the second layer to its first query head and KV head, and leave `out_features` as it is."""
    attention = model.model.layers[1].self_attn
    *inputs, output = (child for child in attention.children() if isinstance(child, torch.nn.Linear))
    norms = [child for child in attention.children() if getattr(child, "weight", output.weight).shape == (64,)]
    for module in (*inputs, *norms):
        for name, parameter in list(module.named_parameters()):
            setattr(module, name, torch.nn.Parameter(parameter.data.chunk(2)[0].clone()))
    output.weight = torch.nn.Parameter(output.weight.data.chunk(2, dim=1)[0].clone())
    attention.num_heads = 1


class ParityTesterMixin(ChecksMixin, Fp8ChecksMixin):
    def test_loss_and_gradients_of_a_padded_and_packed_batch(self):
        self.check_training(self.models(), *packed_inputs())

    def test_the_fused_loss_treats_the_logits_as_the_head_does(self):
        skip_when_interpreted(self)
        models = self.models()
        patch(models.ours, backend=self.backend, fused_loss=True)
        self.check_training(models, *packed_inputs())

    @parameterized.expand([("dynamic",), ("flash",)])
    def test_a_cache_is_continued(self, kind):
        skip_when_interpreted(self)
        models = self.models()
        self.check_steps(models, [[0, 1, 1, 1], [1, 1, 0, 1]], [3, 1], self.cache(kind, models.ours.config))

    def test_generate_with_lora(self):
        targets = self.tester.lora_targets if self.tester.routings else "all-linear"  # that would adapt the experts
        models = Models.of(self.lora_model(target_modules=targets), self.backend, self.dtype)
        self.check_generation(models, [[1, 1, 0], [1, 1, 1]], 2 + self.has_graphs)
        self.assertEqual(len(graphs_of(models.ours.get_decoder())), self.has_graphs)

    def test_config_variants(self):
        for name, changes in self.tester.variants.items():
            with self.subTest(name):
                if changes.get("sliding_window"):
                    skip_in_reference_mode(self)
                self.check_generation(self.models(**changes), [[0, 1, 1], [1, 1, 1]], 2)
                self.check_batch(self.models(**changes), [[0, 1, 1, 1, 2, 2]], {"attention_mask": [[0, 1, 1, 1, 2, 2]]})

    def test_every_head(self):
        skip_when_interpreted(self)
        input_ids, mask = random_ids(3, 6), tensor(RIGHT)
        for name in self.tester.heads:
            with self.subTest(name):
                models = self.models(getattr(transformers, name), num_labels=16)
                self.assertIsInstance(models.ours.base_model.layers[0].self_attn, self.tester.attention_class)
                kept = slice(None) if "Sequence" in name else mask > 0
                models.assert_same_as_stock(lambda m, kept=kept: m(input_ids * mask, mask)[0][kept])

    def test_the_kernels_run_in_training_until_unpatch(self):
        model, inputs = self.models().ours.train(), packed_inputs()[0]
        is_fused = self.backend in ("triton", "auto")
        norms = sum(name.endswith("norm") for name, _ in model.named_modules())
        layers = model.model.layers
        expected = {
            "_NormBackward": norms,
            "_ActivationBackward": sum(not hasattr(layer.mlp, "experts") for layer in layers),
            "_RotateBackward": 2 * sum(getattr(layer.self_attn, "use_rope", True) for layer in layers),
            "_CrossEntropyBackward": 1,
        }
        nodes = graph_nodes(model(**inputs).loss)
        self.assertEqual({name: nodes.count(name) for name in expected}, {k: v * is_fused for k, v in expected.items()})
        self.assertEqual("fused Triton kernels" in describe(model), is_fused)
        stock = self.tester.eager_model()
        self.assertEqual([type(it) for it in unpatch(model).modules()], [type(it) for it in stock.modules()])

    def test_generate_batch(self):
        if self.tester.model_type != "llama":
            skip_when_interpreted(self)
        self.check_generate_batch(self.models())

    def test_fp8(self):
        eager, ours = self.quantized()
        self.check_fp8_generation(eager, ours, [[1, 1, 0], [1, 1, 1]], new_tokens=2)


class UnusualModelsTesterMixin(ChecksMixin):
    """Models with mixed types, large scores, pruned heads or no pad token. The layout of the attention matters here."""

    def test_generate_with_no_pad_or_eos_token(self):
        models = self.models(pad_token_id=None)
        only_zero = [
            lambda tokens, scores: scores.where(torch.arange(scores.shape[1], device=scores.device) == 0, -torch.inf)
        ]
        output = self.check_generation(models, RIGHT, logits_processor=only_zero)
        self.assertEqual(output.sequences[:, -3:].tolist(), [[0] * 3] * 3)

    def test_generate_with_one_layer_pruned(self):
        if "qkv_proj" in self.tester.lora_targets:
            self.skipTest("stock reads the number of heads from the config")
        models = self.models(num_key_value_heads=2)
        for model in models:
            keep_first_head(model)
        self.check_generation(models, LEFT)
        self.assertEqual(len(graphs_of(models.ours.model)), self.has_graphs)

    def test_fp32_rotary_and_head_norms(self):
        eager = self.tester.eager_model()
        ours = in_type(eager, self.half)
        for name, module in ours.named_modules():
            if name.endswith(("q_layernorm", "k_layernorm", "q_norm", "k_norm")):
                module.float()
        ours.model.rotary_emb.register_forward_hook(lambda module, args, output: tuple(t.float() for t in output))
        self.check_runs_in_half(ours, in_type(eager, self.half), eager)

    @parameterized.expand([("load_in_4bit",), ("load_in_8bit",)])
    @require_bitsandbytes
    def test_fp32_norms_over_a_quantized_base(self, option):
        # On a CPU with AVX-512 BF16, bitsandbytes needs each row of a 4-bit weight to be whole blocks of 64.
        eager = self.tester.eager_model(intermediate_size=128)
        with tempfile.TemporaryDirectory() as folder:
            eager.save_pretrained(folder)
            settings = {"quantization_config": BitsAndBytesConfig(**{option: True}), "device_map": DEVICE}
            ours, plain = (
                load_model(folder, name, dtype=self.half, **settings) for name in ("flash_attention_2", "eager")
            )
        ours = peft.prepare_model_for_kbit_training(ours, use_gradient_checkpointing=False)
        self.assertIn("real tokens only: on", describe(ours))
        self.check_runs_in_half(ours, plain, eager)

    @parameterized.expand([(False,), (True,)])
    def test_scores_past_the_range_of_fp16(self, output_attentions):
        model = self.tester.models(self.backend, torch.float16).ours
        attention = model.model.layers[0].self_attn
        for module in attention.qk_norms or [getattr(attention, name) for name in self.tester.lora_targets[:2]]:
            module.weight.data *= 400
        self.assertTrue(
            model(random_ids(3, 6), tensor(LEFT), output_attentions=output_attentions).logits.isfinite().all()
        )
