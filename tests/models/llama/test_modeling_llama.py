import unittest

from tests.mixins.loading import LoadingBehaviourMixin
from tests.model_tester import ModelTester
from tests.test_modeling_common import BehaviourTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import LlamaFlashAttention2


class LlamaModelTester(ModelTester):
    model_type = "llama"
    attention_class = LlamaFlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    settings = {"num_key_value_heads": 1}
    variants = {
        "biases": {"attention_bias": True, "mlp_bias": True},
        "no_groups": {"num_key_value_heads": 2},
        "two_groups": {"num_attention_heads": 4, "num_key_value_heads": 2},
        "own_head_size": {"head_dim": 80},
    }


@on_every_backend
class LlamaModelTest(BehaviourTesterMixin, unittest.TestCase):
    tester = LlamaModelTester()


class LlamaLoadingTest(LoadingBehaviourMixin, unittest.TestCase):
    tester = LlamaModelTester()
