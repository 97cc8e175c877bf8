import unittest

from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, WindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Phi3FlashAttention2


class Phi3ModelTester(ModelTester):
    model_type = "phi3"
    attention_class = Phi3FlashAttention2
    settings = {"num_key_value_heads": 1, "sliding_window": None}
    variants = {
        "phi_4_mini_heads": {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "partial_rotary_factor": 0.75,
            "sliding_window": 2,
        }
    }
    lora_targets = ["qkv_proj"]


@on_every_backend
class Phi3ModelTest(ModelTesterMixin, WindowTesterMixin, unittest.TestCase):
    tester = Phi3ModelTester()


class Phi3LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Phi3ModelTester()
