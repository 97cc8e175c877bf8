import unittest

from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Olmo2FlashAttention2


class Olmo2ModelTester(ModelTester):
    model_type = "olmo2"
    attention_class = Olmo2FlashAttention2
    heads = ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"]
    settings = {"num_key_value_heads": 2}
    variants = {
        "grouped_with_biases": {
            "hidden_size": 96,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "attention_bias": True,
        }
    }


@on_every_backend
class Olmo2ModelTest(ModelTesterMixin, unittest.TestCase):
    tester = Olmo2ModelTester()


class Olmo2LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Olmo2ModelTester()
