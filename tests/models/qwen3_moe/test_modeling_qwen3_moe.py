import unittest

from tests.mixins.experts import ExpertsTesterMixin
from tests.model_tester import ModelTester
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend
from transformers_fa2 import Qwen3MoeFlashAttention2


class Qwen3MoeModelTester(ModelTester):
    model_type = "qwen3_moe"
    attention_class = Qwen3MoeFlashAttention2
    heads = [*ModelTester.heads, "AutoModelForQuestionAnswering"]
    # Every expert is chosen, so that no rounding changes the choice. `ExpertsTesterMixin` tests the choosing.
    settings = {
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 4096,
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "router_aux_loss_coef": 0.3,
    }
    variants = {"dense_first_layer_and_a_window": {"decoder_sparse_step": 2, "sliding_window": 2}}
    routings = [{"num_experts": 5, "norm_topk_prob": True}, {"num_experts": 5, "mlp_only_layers": [1]}]


@on_every_backend
class Qwen3MoeModelTest(ModelTesterMixin, SlowWindowTesterMixin, ExpertsTesterMixin, unittest.TestCase):
    tester = Qwen3MoeModelTester()


class Qwen3MoeLoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Qwen3MoeModelTester()
