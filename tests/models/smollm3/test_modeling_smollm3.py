import unittest

from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import SmolLM3FlashAttention2


class SmolLM3ModelTester(ModelTester):
    model_type = "smollm3"
    attention_class = SmolLM3FlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    settings = {
        "num_key_value_heads": 1,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 4096,
    }
    variants = {"no_rope_and_a_window_in_the_first_layer": {"no_rope_layers": [0, 1], "sliding_window": 2}}


@on_every_backend
class SmolLM3ModelTest(ModelTesterMixin, SlowWindowTesterMixin, unittest.TestCase):
    tester = SmolLM3ModelTester()


class SmolLM3LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = SmolLM3ModelTester()
