import unittest

from tests.model_tester import SLIDING_THEN_FULL, ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Qwen3FlashAttention2


class Qwen3ModelTester(ModelTester):
    model_type = "qwen3"
    attention_class = Qwen3FlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    settings = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "use_sliding_window": True,
        "sliding_window": 4096,
        "max_window_layers": 1,
    }
    variants = {
        "biases_and_a_window": {
            "attention_bias": True,
            "head_dim": 48,
            "sliding_window": 2,
            "layer_types": SLIDING_THEN_FULL,
        }
    }


@on_every_backend
class Qwen3ModelTest(ModelTesterMixin, SlowWindowTesterMixin, unittest.TestCase):
    tester = Qwen3ModelTester()


class Qwen3LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Qwen3ModelTester()
