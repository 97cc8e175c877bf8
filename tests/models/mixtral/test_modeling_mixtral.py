import unittest

from tests.mixins.experts import ExpertsTesterMixin
from tests.model_tester import ModelTester
from tests.test_modeling_common import FullLoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import MixtralFlashAttention2


class MixtralModelTester(ModelTester):
    model_type = "mixtral"
    attention_class = MixtralFlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    # Every expert is chosen, so that no rounding changes the choice. `ExpertsTesterMixin` tests the choosing.
    settings = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "sliding_window": None,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.3,
    }
    variants = {"window": {"sliding_window": 2}}
    routings = [{"num_local_experts": 5}]


@on_every_backend
class MixtralModelTest(ModelTesterMixin, SlowWindowTesterMixin, ExpertsTesterMixin, unittest.TestCase):
    tester = MixtralModelTester()


class MixtralLoadingTest(FullLoadingTesterMixin, unittest.TestCase):
    tester = MixtralModelTester()
