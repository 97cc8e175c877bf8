"""FP8 for models with parts that it leaves alone, and the checkpoints of such models that other tools write."""

import copy
import json
import re
import tempfile
import unittest
from pathlib import Path

import peft
import torch
from parameterized import parameterized
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils import logging

from tests.mixins.fp8 import FP8, calibration, distance
from tests.model_tester import random_ids, randomized
from tests.models.gemma3_text import test_modeling_gemma3_text
from tests.models.mixtral import test_modeling_mixtral
from tests.models.qwen3_moe import test_modeling_qwen3_moe
from tests.testing_utils import DEVICE, load_model, require_compressed_tensors
from transformers_fa2 import describe, fp8, patch

FLASH = "flash_attention_2"
IMAGE_TOKEN = 2
E4M3 = {"num_bits": 8, "type": "float"}
BY_TOKEN = E4M3 | {"strategy": "token", "dynamic": True}
MODELS = {
    "mixtral": test_modeling_mixtral.MixtralModelTester().eager_model,
    "qwen3_moe": lambda: test_modeling_qwen3_moe.Qwen3MoeModelTester().eager_model(mlp_only_layers=[0]),
}


def multimodal_gemma():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=test_modeling_gemma3_text.Gemma3ModelTester().config().to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE_TOKEN,
    )
    torch.manual_seed(0)
    return randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def with_images():
    input_ids = random_ids(4, 16)
    input_ids[:, 3:7] = IMAGE_TOKEN
    pixels = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return {"input_ids": input_ids, "pixel_values": pixels, "token_type_ids": (input_ids == IMAGE_TOKEN).long()}


class Checkpoints:
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(torch.no_grad())

    def load(self, implementation=FLASH, auto_class=AutoModelForCausalLM, folder=None):
        model, info = auto_class.from_pretrained(
            folder or self.folder, attn_implementation=implementation, output_loading_info=True
        )
        self.assertFalse(any(info.values()), info)
        return model.to(DEVICE)

    def assert_close_to(self, model, reference, unquantized, batch):
        logits, expected, exact = (it(**batch).logits for it in (model, reference, unquantized))
        self.assertLess(distance(logits, expected), distance(exact, expected) / 5)

    def assert_ignores_just_what_is_not_in_fp8(self, *other_names):
        """vLLM takes a layer for FP8 unless an entry equals its name, or is a pattern that matches it."""
        ignore = json.loads((self.folder / "config.json").read_text())["quantization_config"]["ignore"]
        tensors = load_file(self.folder / "model.safetensors")
        in_fp8 = {
            name.removesuffix(".weight"): value.dtype == FP8
            for name, value in tensors.items()
            if value.ndim == 2 and name.endswith(".weight") and "embed" not in name
        }
        for name, is_fp8 in (in_fp8 | dict.fromkeys(other_names, False)).items():
            is_ignored = any(re.match(it[3:], name) if it.startswith("re:") else it == name for it in ignore)
            self.assertEqual(is_ignored, not is_fp8, name)

    def save_as_another_tool(self, model, quantized, ignore):
        """In llm-compressor's layout, with the weights in FP8 whose names in the file match `quantized`."""
        model.save_pretrained(self.folder)
        tensors = {name: value.clone() for name, value in load_file(self.folder / "model.safetensors").items()}
        for name, weight in list(tensors.items()):
            if weight.ndim == 2 and re.search(quantized, name):
                scale = weight.abs().amax(1, keepdim=True) / 448
                tensors |= {name: (weight / scale).to(FP8), f"{name}_scale": scale}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        group = {"targets": ["Linear"], "weights": E4M3 | {"strategy": "channel"}, "input_activations": BY_TOKEN}
        config = copy.deepcopy(model.config)
        config.quantization_config = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", *ignore],
        }
        config.save_pretrained(self.folder)


class ExpertsTest(Checkpoints, unittest.TestCase):
    @parameterized.expand([("mixtral", "block_sparse_moe"), ("qwen3_moe", "mlp")])
    def test_experts_stay_as_they_are_and_everything_says_so(self, family, block):
        model = patch(MODELS[family]())
        before = copy.deepcopy(model.model.layers[1].mlp.state_dict())
        logging.warning_once.cache_clear()
        with self.assertLogs("transformers_fa2.fp8.conversion") as logs:
            fp8.quantize(model, fp8.measure(model, calibration()))
            fp8.quantize(MODELS[family]())
        self.assertEqual(["experts and their routers in 16 bits" in line for line in logs.output], [True])
        model.save_pretrained(self.folder)
        # vLLM asks about the experts under this name in every architecture.
        self.assert_ignores_just_what_is_not_in_fp8(f"model.layers.1.{block}.experts.0.gate_proj")
        loaded, input_ids = self.load(), random_ids(2, 7)
        self.assertRegex(describe(loaded), "FP8 weights: .*; experts and routers stay in 16 bits")
        torch.testing.assert_close(loaded.model.layers[1].mlp.state_dict(), before, rtol=0, atol=0)
        self.assertTrue(torch.equal(loaded(input_ids).logits, model(input_ids).logits))

    @parameterized.expand(list(MODELS))
    @require_compressed_tensors
    def test_a_checkpoint_with_fp8_experts_takes_the_stock_route(self, family):
        eager = MODELS[family]()
        self.save_as_another_tool(eager, r"_proj\.|experts", ["re:.*gate$"])
        model = self.load()
        self.assertFalse(fp8.is_quantized(model))
        self.assert_close_to(model, self.load("eager"), eager, {"input_ids": random_ids(4, 16)})

    @parameterized.expand([("named", {"weight_block_size": [16, 16]}, 16), ("by_default", {}, 128)])
    def test_a_checkpoint_with_scales_in_blocks_takes_the_stock_route(self, _, settings, size):
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "mlp_only_layers": [0]}
        eager = test_modeling_qwen3_moe.Qwen3MoeModelTester().eager_model(num_key_value_heads=2, **sizes)
        tensors = eager.state_dict()
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scale = torch.full([length // size for length in tensors[name].shape], 2**-8)
            tensors |= {name: (tensors[name] * 2**8).to(FP8), f"{name}_scale_inv": scale}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        eager.config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic", **settings}
        eager.config.save_pretrained(self.folder)
        model, stock = (load_model(self.folder, it) for it in (FLASH, "eager"))
        self.assertFalse(fp8.is_quantized(model))
        torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)

    def test_lora_may_target_the_experts_parameters_but_no_fp8_weight(self):
        model, input_ids = fp8.quantize(patch(MODELS["mixtral"]())), random_ids(2, 7)
        before = model(input_ids).logits
        with self.assertRaisesRegex(ValueError, "target_parameters is not supported over FP8"):
            peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]))
        config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
        model = peft.get_peft_model(model, config)
        self.assertTrue(any("experts.lora_A" in name for name, _ in model.named_parameters()))
        self.assertLess((model(input_ids).logits - before).abs().median(), 1e-5)

    def test_an_adapters_folder_loads_with_its_fp8_base(self):
        fp8.quantize(patch(MODELS["mixtral"]())).save_pretrained(self.folder)
        model = self.load()
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
        model.save_pretrained(self.folder / "adapter")
        self.assertTrue(fp8.is_quantized(self.load(auto_class=type(model), folder=self.folder / "adapter")))


class MultimodalTest(Checkpoints, unittest.TestCase):
    def test_measure_sees_the_images_and_leaves_out_padding(self):
        eager, batch = multimodal_gemma(), with_images()
        expected = fp8.measure(eager, [batch])
        self.assertEqual(set(expected), set(fp8.measure(eager.model.language_model, calibration())))
        self.assertNotEqual(expected, fp8.measure(eager, [batch | {"pixel_values": -batch["pixel_values"]}]))
        rows = {name: batch[name] for name in ("input_ids", "token_type_ids")}
        rows["attention_mask"] = torch.ones_like(batch["input_ids"])
        padded = batch | {name: torch.nn.functional.pad(value, (0, 3)) for name, value in rows.items()}
        torch.testing.assert_close(fp8.measure(patch(eager), [padded]), expected, rtol=1e-4, atol=0)

    def test_the_decoder_alone_is_quantized_and_loads_under_every_head(self):
        model, batch = patch(multimodal_gemma()), with_images()
        fp8.quantize(model, fp8.measure(model, [batch]), activations="static").save_pretrained(self.folder)
        self.assertEqual(
            [name for name, it in model.model.named_children() if fp8.is_quantized(it)], ["language_model"]
        )
        self.assert_ignores_just_what_is_not_in_fp8("vision_tower.vision_model.encoder.layers.0.mlp.fc1")
        loaded, expected = self.load(), model.model(**batch)[0]
        self.assertIn("FP8 cache: static scales", describe(loaded))
        loaded.save_pretrained(self.folder / "again")
        classifier = AutoModelForSequenceClassification.from_pretrained(self.folder, attn_implementation=FLASH)
        decoder_on_flash = self.load({"text_config": FLASH, "vision_config": "sdpa", "": "sdpa"})
        self.assertTrue(fp8.is_quantized(decoder_on_flash))
        for other in (self.load(folder=self.folder / "again"), self.load(auto_class=AutoModel), classifier.to(DEVICE)):
            self.assertTrue(torch.equal(other.base_model(**batch)[0], expected))
        generated = loaded.generate(**batch, max_new_tokens=3, do_sample=False)
        types = (generated == IMAGE_TOKEN).long()
        logits = model(generated[:, :-1], batch["pixel_values"], token_type_ids=types[:, :-1]).logits
        self.assertEqual(generated[:, -3:].tolist(), logits[:, -3:].argmax(-1).tolist())

    @require_compressed_tensors
    def test_the_checkpoint_loads_in_stock(self):
        model, batch = patch(multimodal_gemma()), with_images()
        fp8.quantize(model, fp8.measure(model, [batch])).save_pretrained(self.folder)
        self.assert_close_to(model, self.load("eager"), multimodal_gemma(), batch)

    @require_compressed_tensors
    def test_a_checkpoint_with_an_fp8_vision_tower_loads_into_fp8(self):
        eager = multimodal_gemma()
        self.save_as_another_tool(eager, r"layers\.", [])
        model = self.load()
        self.assertTrue(fp8.is_quantized(model.model.vision_tower))
        self.assert_close_to(model, self.load("eager"), eager, with_images())
        model.save_pretrained(self.folder)
        self.assert_ignores_just_what_is_not_in_fp8()
