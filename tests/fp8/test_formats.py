"""What users store. Every later release must read exactly this, so these literals never change."""

import json
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.mixins.fp8 import FP8, calibration
from tests.models.persimmon import test_modeling_persimmon
from transformers_fa2 import fp8

LINEARS = {
    "self_attn.query_key_value": (192, 64),
    "self_attn.dense": (64, 64),
    "mlp.dense_h_to_4h": (96, 64),
    "mlp.dense_4h_to_h": (64, 96),
}
E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
STATIC = E4M3 | {"strategy": "tensor", "dynamic": False}
CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": E4M3 | {"strategy": "channel", "dynamic": False},
            "input_activations": STATIC,
        }
    },
    "kv_cache_scheme": STATIC,
    "ignore": ["lm_head"],
}


class FormatTest(unittest.TestCase):
    def setUp(self):
        self.model = test_modeling_persimmon.PersimmonModelTester().eager_model(num_hidden_layers=1)
        self.scales = fp8.measure(self.model, calibration())

    def test_scales(self):
        names = {f"{linear}.{part}" for linear in LINEARS for part in ("input", "weight")}
        names |= {"self_attn.keys", "self_attn.values"}
        self.assertEqual(set(self.scales), {f"layers.0.{name}" for name in names})
        largest = self.model.model.layers[0].self_attn.dense.weight.abs().max().item()
        self.assertEqual(self.scales["layers.0.self_attn.dense.weight"], largest)

    def test_checkpoint(self):
        folder, weights = Path(self.enterContext(tempfile.TemporaryDirectory())), dict(self.model.named_parameters())
        fp8.quantize(self.model, self.scales, activations="static").save_pretrained(folder)
        self.assertEqual(json.loads((folder / "config.json").read_text())["quantization_config"], CONFIG)
        tensors = load_file(folder / "model.safetensors")
        for linear, shape in LINEARS.items():
            name = f"model.layers.0.{linear}"
            codes, scale, input_scale = (
                tensors[f"{name}.{part}"] for part in ("weight", "weight_scale", "input_scale")
            )
            self.assertEqual(
                (codes.dtype, codes.shape, scale.shape, input_scale.shape), (FP8, shape, (shape[0], 1), (1,))
            )
            torch.testing.assert_close(codes.float() * scale, weights[f"{name}.weight"].cpu(), rtol=2**-4, atol=1e-5)
            self.assertAlmostEqual(input_scale.item() * 448 / self.scales[f"layers.0.{linear}.input"], 1, delta=2**-8)
        for scale, part in (("k_scale", "keys"), ("v_scale", "values")):
            largest = tensors[f"model.layers.0.self_attn.{scale}"].item() * 448
            self.assertAlmostEqual(largest / self.scales[f"layers.0.self_attn.{part}"], 1, delta=2**-8)
        loaded = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="flash_attention_2").state_dict()
        self.assertTrue(all(torch.equal(loaded[name].float(), value.float()) for name, value in tensors.items()))
