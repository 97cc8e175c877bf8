import unittest

from tests.model_tester import SLIDING_THEN_FULL, ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Qwen2FlashAttention2


class Qwen2ModelTester(ModelTester):
    model_type = "qwen2"
    attention_class = Qwen2FlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    settings = {"num_key_value_heads": 1, "use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 1}
    variants = {"window_in_the_first_layer": {"sliding_window": 2, "layer_types": SLIDING_THEN_FULL}}


@on_every_backend
class Qwen2ModelTest(ModelTesterMixin, SlowWindowTesterMixin, unittest.TestCase):
    tester = Qwen2ModelTester()


class Qwen2LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Qwen2ModelTester()
