import unittest

from tests.model_tester import SLIDING_THEN_FULL, ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import MinistralFlashAttention2


class MinistralModelTester(ModelTester):
    model_type = "ministral"
    attention_class = MinistralFlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    settings = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "sliding_window": 4096,
        "layer_types": SLIDING_THEN_FULL[::-1],
    }
    variants = {"window": {"sliding_window": 2}}


@on_every_backend
class MinistralModelTest(ModelTesterMixin, SlowWindowTesterMixin, unittest.TestCase):
    tester = MinistralModelTester()


class MinistralLoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = MinistralModelTester()
