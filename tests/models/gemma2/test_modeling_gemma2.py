import unittest

from transformers.masking_utils import create_bidirectional_mask

from tests.model_tester import LEFT, SLIDING_THEN_FULL, ModelTester, random_ids, tensor
from tests.test_modeling_common import LoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend, skip_in_reference_mode, skip_when_interpreted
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

    def setUp(self):
        skip_in_reference_mode(self)  # it has no soft cap

    def test_a_bidirectional_mask_from_an_outer_model(self):
        skip_when_interpreted(self)
        models, input_ids, mask = self.models(), random_ids(3, 6), tensor(LEFT)

        def states(model):
            embeds = model.model.embed_tokens(input_ids)
            bidirectional = create_bidirectional_mask(model.config, embeds, mask)
            return model.model(inputs_embeds=embeds, attention_mask=bidirectional, use_cache=False)[0][mask > 0]

        models.assert_same_as_stock(states)


class Gemma2LoadingTest(LoadingTesterMixin, unittest.TestCase):
    tester = Gemma2ModelTester()
