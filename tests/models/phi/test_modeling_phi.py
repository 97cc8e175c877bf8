import unittest

from tests.mixins.parity import UnusualModelsTesterMixin
from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import PhiFlashAttention2


class PhiModelTester(ModelTester):
    model_type = "phi"
    attention_class = PhiFlashAttention2
    settings = {"num_key_value_heads": 2, "partial_rotary_factor": 0.5}
    variants = {
        "head_norms": {"qk_layernorm": True},
        "grouped": {"num_key_value_heads": 1},
        "phi_2_heads": {"hidden_size": 160, "partial_rotary_factor": 0.4},
    }


@on_every_backend
class PhiModelTest(ModelTesterMixin, UnusualModelsTesterMixin, unittest.TestCase):
    tester = PhiModelTester()


class PhiLoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = PhiModelTester()
