import unittest

from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import GemmaFlashAttention2


class GemmaModelTester(ModelTester):
    model_type = "gemma"
    attention_class = GemmaFlashAttention2
    settings = {"num_key_value_heads": 1, "head_dim": 32}
    variants = {"biases_and_wide_heads": {"attention_bias": True, "head_dim": 48, "num_key_value_heads": 2}}


@on_every_backend
class GemmaModelTest(ModelTesterMixin, unittest.TestCase):
    tester = GemmaModelTester()


class GemmaLoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = GemmaModelTester()
