import unittest

from tests.model_tester import SLIDING_THEN_FULL, ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Olmo3FlashAttention2


class Olmo3ModelTester(ModelTester):
    model_type = "olmo3"
    attention_class = Olmo3FlashAttention2
    heads = ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"]
    settings = {
        "num_key_value_heads": 2,
        "sliding_window": 4096,
        "layer_types": SLIDING_THEN_FULL,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
            "full_attention": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 2.0,
                "original_max_position_embeddings": 128,
            },
        },
    }
    variants = {"window": {"sliding_window": 2}}


@on_every_backend
class Olmo3ModelTest(ModelTesterMixin, SlowWindowTesterMixin, unittest.TestCase):
    tester = Olmo3ModelTester()


class Olmo3LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Olmo3ModelTester()
