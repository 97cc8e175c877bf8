"""What the import must leave alone, and the supported models inside others."""

import copy
import subprocess
import sys
import tempfile
import unittest

import torch
from transformers import LlavaConfig, LlavaForConditionalGeneration

from tests.model_tester import random_ids, randomized, tensor
from tests.models.llama import test_modeling_llama
from tests.testing_utils import DEVICE
from transformers_fa2 import LlamaFlashAttention2, fp8, patch

BEFORE_AND_AFTER = """
import torch
from transformers import AutoConfig, AutoModelForCausalLM

def results():
    for model_type in ("llama", "mistral", "phi", "persimmon", "exaone4"):
        for attention in ("sdpa", "eager"):
            torch.manual_seed(0)
            sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
            config = AutoConfig.for_model(model_type, **sizes, vocab_size=50, num_key_value_heads=2, pad_token_id=0)
            model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
            ids, mask = torch.randint(2, 50, (2, 4)), torch.tensor([[0, 1, 1, 1], [1, 1, 2, 0]])
            output = model(ids, mask, labels=ids)
            yield str(model), output.loss.item(), output.logits.tolist()
            for cache in ("dynamic", "static"):
                yield model.generate(ids, attention_mask=mask, max_new_tokens=3, cache_implementation=cache).tolist()

before = list(results())
import transformers_fa2
print(before == list(results()))
"""


class OtherModelsTest(unittest.TestCase):
    def test_the_import_changes_no_stock_result(self):
        result = subprocess.run([sys.executable, "-c", BEFORE_AND_AFTER], capture_output=True, text=True)
        self.assertEqual(result.stdout, "True\n", result.stderr)

    def test_llama_inside_llava(self):
        vision = {
            "model_type": "clip_vision_model",
            "hidden_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        vision |= {"image_size": 8, "patch_size": 4, "intermediate_size": 16}
        text = test_modeling_llama.LlamaModelTester().config()
        config = LlavaConfig(vision_config=vision, text_config=text, image_token_id=2, image_seq_length=4)
        stock = randomized(
            LlavaForConditionalGeneration._from_config(copy.deepcopy(config), attn_implementation="eager")
        )
        built = LlavaForConditionalGeneration._from_config(
            config, attn_implementation={"text_config": "flash_attention_2"}
        )
        built.load_state_dict(stock.state_dict())
        switched = copy.deepcopy(stock)
        switched.set_attn_implementation({"text_config": "flash_attention_2"})

        input_ids, mask = random_ids(2, 8), tensor([[1] * 8, [0, 0] + [1] * 6])
        input_ids[:, 3:7] = 2
        inputs = {
            "input_ids": input_ids,
            "attention_mask": mask,
            "pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE),
        }
        for model in (built.to(DEVICE).eval(), switched, patch(copy.deepcopy(stock))):
            self.assertIsInstance(model.model.language_model.layers[0].self_attn, LlamaFlashAttention2)
            torch.testing.assert_close(*(m(**inputs).logits[mask > 0] for m in (model, stock)), atol=1e-4, rtol=0)
            self.assertTrue(torch.equal(*(m.generate(**inputs, max_new_tokens=4) for m in (model, stock))))
        fp8.quantize(built.model.language_model)
        with tempfile.TemporaryDirectory() as folder, self.assertRaisesRegex(ValueError, "only be saved by itself"):
            built.save_pretrained(folder)
