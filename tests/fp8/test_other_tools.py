"""Checkpoints from AutoFP8 and ModelOpt, checkpoints that lack their scales, and PEFT over FP8 weights."""

import json
import tempfile
import unittest
from pathlib import Path

import peft
import torch
from parameterized import parameterized
from safetensors.torch import save_file

from tests.mixins.fp8 import FP8, distance, simulated
from tests.model_tester import random_ids
from tests.models.phi3 import test_modeling_phi3
from tests.testing_utils import DEVICE, load_model, require_compressed_tensors
from tests.training.common import TESTERS
from transformers_fa2 import describe, fp8, patch

FLASH = "flash_attention_2"
AUTO_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}
MODELOPT_CACHE = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
OLD_MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
ON_PROJECTIONS = {"k_scale": "k_proj.k_scale", "v_scale": "v_proj.v_scale"}


class Tensors(dict):
    """What `simulated` needs of a quantized model."""

    def state_dict(self):
        return self


class OtherCheckpointsTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.eager = TESTERS["llama"].eager_model()

    def quantized_tensors(self, static_inputs=True, cache=False):
        """One scale a tensor, with no dimensions, as those tools write it."""
        tensors = Tensors(self.eager.state_dict())
        for name, module in self.eager.model.layers.named_modules(prefix="model.layers"):
            if isinstance(module, torch.nn.Linear):
                scale = module.weight.detach().abs().max() / 448
                tensors.update(
                    {f"{name}.weight": (module.weight.detach() / scale).to(FP8), f"{name}.weight_scale": scale}
                )
                if static_inputs:
                    tensors[f"{name}.input_scale"] = torch.tensor(0.11, device=DEVICE)
            elif name.endswith("self_attn") and cache:
                tensors.update({f"{name}.{part}_scale": torch.tensor(0.03, device=DEVICE) for part in "kv"})
        return tensors

    def save(self, tensors, settings, renamed=None):
        self.eager.config.save_pretrained(self.folder)
        if "producer" in settings:
            (self.folder / "hf_quant_config.json").write_text(json.dumps(settings))
        elif settings:
            config = json.loads((self.folder / "config.json").read_text())
            (self.folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        names = {name: name.rpartition(".") for name in tensors}
        stored = {
            f"{owner}.{(renamed or {}).get(last, last)}": tensors[name] for name, (owner, _, last) in names.items()
        }
        save_file(stored, self.folder / "model.safetensors", {"format": "pt"})

    @parameterized.expand(
        [
            ("auto_fp8", AUTO_FP8, True, False, {}),
            ("auto_fp8_dynamic", AUTO_FP8 | {"activation_scheme": "dynamic"}, False, False, {}),
            ("auto_fp8_cache", AUTO_FP8 | {"kv_cache_scheme": "static"}, True, True, {}),
            (
                "one_cache_scale",
                AUTO_FP8 | {"kv_cache_scheme": "static"},
                True,
                True,
                dict.fromkeys(ON_PROJECTIONS, "kv_scale"),
            ),
            (
                "stock_names",
                AUTO_FP8 | {"weight_block_size": None},
                True,
                False,
                {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"},
            ),
            ("modelopt", MODELOPT, True, False, {}),
            ("modelopt_by_token", MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, False, False, {}),
            ("modelopt_cache", MODELOPT | MODELOPT_CACHE, True, True, ON_PROJECTIONS),
            ("old_modelopt", OLD_MODELOPT, True, True, ON_PROJECTIONS),
        ]
    )
    def test_it_loads_into_fp8_and_saves_in_our_format(self, _, settings, static_inputs, cache, renamed):
        self.check_loading(settings, static_inputs, cache, renamed)

    def test_joined_projections_hold_both_cache_scales(self):
        self.eager = test_modeling_phi3.Phi3ModelTester().eager_model()
        self.check_loading(MODELOPT | MODELOPT_CACHE, True, True, {name: f"qkv_proj.{name}" for name in ON_PROJECTIONS})

    @require_compressed_tensors
    def test_a_pickled_checkpoint_takes_the_stock_route(self):
        model, input_ids = fp8.quantize(patch(self.eager), kv_cache=False), random_ids(2, 8)
        model.save_pretrained(self.folder)
        (self.folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), self.folder / "pytorch_model.bin")
        loaded = load_model(self.folder, FLASH).to(DEVICE)
        self.assertFalse(fp8.is_quantized(loaded))
        self.assertLess((loaded(input_ids).logits - model(input_ids).logits).abs().median(), 1e-4)

    @torch.no_grad()
    def check_loading(self, settings, static_inputs, cache, renamed):
        tensors, input_ids = self.quantized_tensors(static_inputs, cache), random_ids(4, 16)
        self.save(tensors, settings, renamed)
        model, info = load_model(self.folder, FLASH, output_loading_info=True, dtype=torch.float32)
        self.assertFalse(any(info.values()), info)
        self.assertEqual(set(model.state_dict()), set(tensors))
        self.assertEqual("FP8 cache: static scales" in describe(model), cache)
        logits = model.to(DEVICE)(input_ids).logits
        expected = simulated(self.eager, tensors, torch.float32, cache)(input_ids).logits
        self.assertLess(distance(logits, expected), distance(self.eager(input_ids).logits, expected) / 5)
        model.save_pretrained(self.folder / "again")
        self.assertTrue(torch.equal(load_model(self.folder / "again", FLASH).to(DEVICE)(input_ids).logits, logits))

    @parameterized.expand(
        [
            ("no_config", {}, "quantization_config is missing"),
            ("unknown_method", {"quant_method": "unheard-of"}, "names a format that neither"),
            ("unknown_algorithm", MODELOPT | {"quant_algo": "NVFP4"}, "names a format that neither"),
            ("blocks", AUTO_FP8 | {"weight_block_size": [128, 128]}, r"lacks .*weight_scale_inv"),
        ]
    )
    def test_an_8_bit_weight_whose_scale_would_be_ignored_raises(self, _, settings, message):
        self.save(self.quantized_tensors(), settings)
        with self.assertRaisesRegex(ValueError, f"weight is stored in torch.float8_e4m3fn.*{message}"):
            load_model(self.folder, FLASH)

    def test_a_missing_scale_raises(self):
        tensors = self.quantized_tensors()
        del tensors["model.layers.1.mlp.up_proj.weight_scale"]
        self.save(tensors, AUTO_FP8)
        with self.assertRaisesRegex(ValueError, r"layers\.1\.mlp\.up_proj.*weight_scale"):
            load_model(self.folder, FLASH)


class AdaptersTest(unittest.TestCase):
    def setUp(self):
        self.model = fp8.quantize(patch(TESTERS["llama"].eager_model()), kv_cache=False)
        self.before = self.logits(self.model)

    @torch.no_grad()
    def logits(self, model):
        return model(input_ids=random_ids(2, 8)).logits

    @parameterized.expand([(True,), ("gaussian",), ("orthogonal",)])
    def test_a_new_adapter_changes_nothing(self, initialisation):
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=initialisation)
        self.assertLess((self.logits(peft.get_peft_model(self.model, config)) - self.before).abs().median(), 1e-5)

    @parameterized.expand(
        [
            ("use_dora", peft.LoraConfig(use_dora=True)),
            ("pissa", peft.LoraConfig(init_lora_weights="pissa")),
            ("olora", peft.LoraConfig(init_lora_weights="olora")),
            ("OFTConfig", peft.OFTConfig(target_modules=["q_proj"])),
        ]
    )
    def test_what_reads_the_weights_is_refused_and_changes_nothing(self, cause, config):
        with self.assertRaisesRegex(ValueError, f"{cause}.* is not supported over FP8 weights"):
            peft.get_peft_model(self.model, config)
        self.assertTrue(torch.equal(self.logits(peft.get_peft_model(self.model, peft.LoraConfig())), self.before))

    @parameterized.expand([(False,), (True,)])
    def test_merging_is_refused_and_changes_nothing(self, safe_merge):
        model = peft.get_peft_model(self.model, peft.LoraConfig(init_lora_weights=False))
        adapted = self.logits(model)
        with self.assertRaisesRegex(ValueError, "cannot be merged into FP8 weights"):
            model.merge_and_unload(safe_merge=safe_merge)
        self.assertTrue(torch.equal(self.logits(model), adapted))
