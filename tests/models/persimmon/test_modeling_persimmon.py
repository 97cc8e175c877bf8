import unittest

from tests.mixins.parity import UnusualModelsTesterMixin
from tests.model_tester import ModelTester
from tests.test_modeling_common import FullLoadingTesterMixin, ModelTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import PersimmonFlashAttention2


class PersimmonModelTester(ModelTester):
    model_type = "persimmon"
    attention_class = PersimmonFlashAttention2
    variants = {"no_head_norms": {"qk_layernorm": False}, "quarter_rotary": {"partial_rotary_factor": 0.25}}
    lora_targets = ["query_key_value"]
    stock_rounds_cache = False


@on_every_backend
class PersimmonModelTest(ModelTesterMixin, UnusualModelsTesterMixin, unittest.TestCase):
    tester = PersimmonModelTester()

    def test_generate_padded_by_its_own_tokenizer(self):
        """`test_generate_with_no_pad_or_eos_token` is the same test with an explicit mask."""
        self.skipTest("Persimmon's tokenizer has no pad or eos token")


class PersimmonLoadingTest(FullLoadingTesterMixin, unittest.TestCase):
    tester = PersimmonModelTester()
