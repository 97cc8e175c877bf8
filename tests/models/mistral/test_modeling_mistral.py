import unittest

from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, WindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import MistralFlashAttention2


class MistralModelTester(ModelTester):
    model_type = "mistral"
    attention_class = MistralFlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    settings = {"num_key_value_heads": 1, "sliding_window": None}
    variants = {"own_head_size": {"head_dim": 96}, "window_wider_than_the_text": {"sliding_window": 4096}}


@on_every_backend
class MistralModelTest(ModelTesterMixin, WindowTesterMixin, unittest.TestCase):
    tester = MistralModelTester()


class MistralLoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = MistralModelTester()
