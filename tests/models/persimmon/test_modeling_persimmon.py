import unittest

from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import PersimmonFlashAttention2


class PersimmonModelTester(ModelTester):
    model_type = "persimmon"
    attention_class = PersimmonFlashAttention2
    variants = {"no_head_norms": {"qk_layernorm": False}, "quarter_rotary": {"partial_rotary_factor": 0.25}}
    lora_targets = ["query_key_value"]


@on_every_backend
class PersimmonModelTest(ModelTesterMixin, unittest.TestCase):
    tester = PersimmonModelTester()


class PersimmonLoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = PersimmonModelTester()
