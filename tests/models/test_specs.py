"""A spec that is wrong, or that does not cover a model, must never give a wrong result in silence."""

import ast
import importlib
import subprocess
import sys
import unittest
from pathlib import Path
from unittest import mock

import torch
from parameterized import parameterized

import transformers_fa2
from tests.mixins.checks import ChecksMixin
from tests.model_tester import LEFT, RIGHT, ModelTester, random_ids, tensor
from tests.testing_utils import require_triton
from transformers_fa2 import describe
from transformers_fa2.layers.spec import BlockNorms, Window
from transformers_fa2.models import FAMILIES, load_spec

# The parity suite leaves these at their defaults. Stock's own modules read them, or other tests set them.
UNVARIED_OPTIONS = {
    *("resid_pdrop", "embd_pdrop", "hidden_dropout", "layer_norm_eps", "router_jitter_noise"),
    *("output_router_logits", "original_max_position_embeddings", "layer_types"),
}
IMPORTED_FAMILIES = """
import sys, transformers_fa2
print([name for name in sys.modules if name.startswith("transformers_fa2.models.")])
print([name.rpartition(".modeling_")[2] for name in sys.modules if name.startswith("transformers.models.")])
"""


def find_tester(family):
    module = importlib.import_module(f"tests.models.{family}.test_modeling_{family}")
    return next(it for it in vars(module).values() if isinstance(it, type) and ModelTester in it.__bases__)()


class EveryFamilyTest(unittest.TestCase):
    @parameterized.expand(FAMILIES)
    def test_it_is_public_documented_and_tested_with_each_of_its_options(self, family):
        spec, tester = load_spec(family), find_tester(family)
        self.assertIn(FAMILIES[family], transformers_fa2.__all__)
        self.assertIs(getattr(transformers_fa2, FAMILIES[family]), tester.attention_class)
        page = Path(__file__).parents[2] / f"docs/source/model_doc/{family}.md"
        self.assertIn(f"`{FAMILIES[family]}`", page.read_text("utf-8"))
        varied = set(tester.settings).union(*tester.variants.values(), *tester.routings)
        self.assertEqual(set(spec.config_options) - varied - UNVARIED_OPTIONS, set())
        self.assertIsNone(spec.uncovered_option(tester.config()))

    def test_the_import_loads_no_family(self):
        result = subprocess.run([sys.executable, "-c", IMPORTED_FAMILIES], capture_output=True, text=True)
        ours, stock = map(ast.literal_eval, result.stdout.splitlines())
        self.assertEqual((ours, set(stock) & set(FAMILIES) - {"llama"}), ([], set()))


class UncoveredModelTest(ChecksMixin, unittest.TestCase):
    backend, dtype = "torch", torch.float32

    def test_an_option_that_the_spec_lacks_takes_the_stock_layers(self):
        self.tester, spec = find_tester("gemma3_text"), load_spec("gemma3_text")
        models = self.models(use_bidirectional_attention=True, sliding_window=4)
        input_ids, mask = random_ids(3, 6), tensor(RIGHT)
        models.assert_same_as_stock(lambda m: m(input_ids, mask).logits[mask > 0])
        self.assertIs(type(models.ours.model.layers[0].self_attn), spec.attention.stock_class)
        self.assertIn("off, because the config sets use_bidirectional_attention", describe(models.ours))

    def test_an_option_that_is_set_later_is_noticed(self):
        self.tester, spec = find_tester("granite"), load_spec("granite")
        models = self.models(residual_multiplier=1.0)
        forgetful = {"residual_multiplier": 1.0}
        with mock.patch.dict(spec._other_options, forgetful):
            self.assertIn("real tokens only: on", describe(models.ours))
            models.ours.config.residual_multiplier = 0.5
            self.check_generation(models, LEFT)
            self.assertIs(type(models.ours.model.layers[0].self_attn), spec.attention.stock_class)

    def test_a_module_that_the_spec_does_not_name_keeps_the_fused_decoder_off(self):
        self.tester = find_tester("llama")
        model = self.models().ours
        model.model.layers[1].self_attn.q_norm = torch.nn.RMSNorm(32)
        self.assertIn("a layer has a module q_norm, which the family's spec does not name", describe(model))


@require_triton
class WrongSpecTest(ChecksMixin, unittest.TestCase):
    """Each mistake in a spec changes the logits of its tester's model by more than the tolerance."""

    backend, dtype = "triton", torch.float16

    @parameterized.expand(
        [
            ("granite", "embedding_multiplier", None),
            ("granite", "residual_multiplier", None),
            ("gemma2", "mlp_norms", BlockNorms("post_feedforward_layernorm", "pre_feedforward_layernorm")),
            ("olmo2", "qk_norms", ("k_norm", "q_norm")),
            ("mixtral", "window", Window.NO_LAYER),
        ]
    )
    def test_the_parity_suite_fails(self, family, field, wrong):
        self.tester, spec = find_tester(family), load_spec(family)
        self.addCleanup(object.__setattr__, spec, field, getattr(spec, field))
        object.__setattr__(spec, field, wrong)
        with self.assertRaisesRegex(AssertionError, "is off by"):
            self.check_generation(self.models(**self.tester.window(2)), [[1, 1, 1]], 1)
