import unittest

import torch
import torch.nn.functional as F
from parameterized import parameterized

from tests.mixins.checks import DETAILS, ChecksMixin
from tests.model_tester import ModelTester, random_ids, tensor
from tests.test_modeling_common import FullLoadingTesterMixin, ModelTesterMixin, SlowWindowTesterMixin
from tests.testing_utils import on_every_backend, skip_when_interpreted
from transformers_fa2 import Phi3FlashAttention2
from transformers_fa2.compat import CACHE
from transformers_fa2.runtime.cuda_graphs import graphs_of


class Phi3ModelTester(ModelTester):
    model_type = "phi3"
    attention_class = Phi3FlashAttention2
    settings = {"num_key_value_heads": 1, "sliding_window": None}
    variants = {
        "phi_4_mini_heads": {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "partial_rotary_factor": 0.75,
            "sliding_window": 2,
        }
    }
    lora_targets = ["qkv_proj"]


@on_every_backend
class Phi3ModelTest(ModelTesterMixin, SlowWindowTesterMixin, unittest.TestCase):
    tester = Phi3ModelTester()


class Phi3LoadingTest(FullLoadingTesterMixin, unittest.TestCase):
    tester = Phi3ModelTester()


@on_every_backend
class Phi3LongRopeTest(ChecksMixin, unittest.TestCase):
    """RoPE changes its frequencies beyond 6 positions, and every cached key is then out of date."""

    tester = Phi3ModelTester()

    @parameterized.expand([("crossing", 5, None), ("long_from_the_start", 7, None), ("stock_cache", 5, "dynamic")])
    def test_generate(self, name, length, cache_implementation):
        if name != "crossing":
            skip_when_interpreted(self)
        rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
        models = self.models(rope_parameters=rope, original_max_position_embeddings=6)
        input_ids, mask = random_ids(2, length), tensor([[1] * length, [0] + [1] * (length - 1)])
        output = models.ours.generate(
            input_ids, attention_mask=mask, max_new_tokens=4, cache_implementation=cache_implementation, **DETAILS
        )

        def without_a_cache(model):
            """The frequencies follow the longest row, so the whole batch is the oracle."""
            real = F.pad(mask, (0, 3), value=1)
            inputs = output.sequences, real, (real.cumsum(1) - 1).clamp(min=0)
            steps = (model(*(it[:, :end] for it in inputs)).logits[:, -1] for end in range(length, length + 4))
            return torch.stack(list(steps))

        models.assert_matches(torch.stack(output.logits), without_a_cache)
        if cache_implementation is None:
            self.assertEqual(output[CACHE].lengths, [length + 3, length + 2])
            graphs = 2 if name == "crossing" else 1  # reading the text again repeats the bucket of the prefill
            self.assertEqual(len(graphs_of(models.ours.model)), graphs * self.has_graphs)
