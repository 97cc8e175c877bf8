"""One attention layer at Llama-2's dimensions, patched against stock."""

import functools
import itertools
import unittest

import torch
from parameterized import parameterized
from transformers import AutoModel, LlamaConfig

from tests.model_tester import Models, tensor
from tests.testing_utils import DEVICE, ON_GPU, on_every_backend

# Hidden size, heads and KV heads.
GEOMETRIES = {"7b": (4096, 32, 32), "70b": (8192, 64, 8)}
LENGTH = 300 if ON_GPU else 6


@functools.lru_cache(maxsize=1)
def one_layer_models(geometry, backend, dtype):
    hidden_size, heads, kv_heads = GEOMETRIES[geometry]
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": 8, "vocab_size": 8}
    torch.manual_seed(0)
    with DEVICE:
        config = LlamaConfig(hidden_size=hidden_size, num_hidden_layers=1, **sizes)
        return Models.of(AutoModel.from_config(config, attn_implementation="eager").eval(), backend, dtype)


@on_every_backend
class Llama2GeometryTest(unittest.TestCase):
    @classmethod
    def tearDownClass(cls):
        one_layer_models.cache_clear()

    @parameterized.expand(itertools.product(GEOMETRIES, ("no_mask", "padding_mask", "4d_mask")))
    @torch.no_grad()
    def test_attention_layer(self, geometry, mask_kind):
        models = one_layer_models(geometry, self.backend, self.dtype)
        torch.manual_seed(1)
        hidden = torch.randn(1, LENGTH, GEOMETRIES[geometry][0], device=DEVICE).to(self.dtype)
        real = tensor([[mask_kind == "no_mask" or column > 1 for column in range(LENGTH)]])
        seen = real.expand(1, 1, LENGTH, LENGTH).tril()

        def attend(model, mask=None):
            states = hidden.to(model.dtype)
            rotary = model.rotary_emb(states, tensor([range(LENGTH)]))
            return model.layers[0].self_attn(states, position_embeddings=rotary, attention_mask=mask)[0][real]

        def additive(model):
            return (~seen).to(model.dtype) * torch.finfo(torch.float16).min

        mask = {"no_mask": None, "padding_mask": real, "4d_mask": additive(models.ours)}[mask_kind]
        models.assert_matches(attend(models.ours, mask), lambda model: attend(model, additive(model)), factor=2)
