import unittest

from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import GraniteFlashAttention2


class GraniteModelTester(ModelTester):
    model_type = "granite"
    attention_class = GraniteFlashAttention2
    heads = ["AutoModel", "AutoModelForCausalLM"]
    settings = {
        "num_key_value_heads": 1,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.5,
    }
    variants = {"biases": {"attention_bias": True, "mlp_bias": True}}


@on_every_backend
class GraniteModelTest(ModelTesterMixin, unittest.TestCase):
    tester = GraniteModelTester()


class GraniteLoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = GraniteModelTester()
