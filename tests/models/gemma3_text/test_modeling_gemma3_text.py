import unittest

from tests.model_tester import SLIDING_THEN_FULL, ModelTester
from tests.test_modeling_common import FullLoadingTesterMixin, ModelTesterMixin, WindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Gemma3FlashAttention2


class Gemma3ModelTester(ModelTester):
    model_type = "gemma3_text"
    attention_class = Gemma3FlashAttention2
    heads = ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"]
    settings = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 20,
        "sliding_window": 4096,
        "layer_types": SLIDING_THEN_FULL,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    }
    variants = {"window_and_no_cap": {"sliding_window": 2, "final_logit_softcapping": None}}


@on_every_backend
class Gemma3ModelTest(ModelTesterMixin, WindowTesterMixin, unittest.TestCase):
    tester = Gemma3ModelTester()


class Gemma3LoadingTest(FullLoadingTesterMixin, unittest.TestCase):
    tester = Gemma3ModelTester()
