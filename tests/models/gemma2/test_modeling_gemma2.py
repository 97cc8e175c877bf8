import unittest

from tests.model_tester import SLIDING_THEN_FULL, ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Gemma2FlashAttention2


class Gemma2ModelTester(ModelTester):
    model_type = "gemma2"
    attention_class = Gemma2FlashAttention2
    settings = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 20,
        "sliding_window": 4096,
        "layer_types": SLIDING_THEN_FULL,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    }
    variants = {
        "window_and_no_caps": {"sliding_window": 2, "attn_logit_softcapping": None, "final_logit_softcapping": None}
    }


@on_every_backend
class Gemma2ModelTest(ModelTesterMixin, SlowWindowTesterMixin, unittest.TestCase):
    tester = Gemma2ModelTester()


class Gemma2LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Gemma2ModelTester()
