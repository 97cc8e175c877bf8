"""Models that bitsandbytes or compressed-tensors has quantized stay on the fast paths that their kernels allow."""

import tempfile
import unittest

import torch
from parameterized import parameterized
from transformers import BitsAndBytesConfig

from tests.mixins.checks import DETAILS, logits_alone
from tests.model_tester import in_type, random_ids
from tests.testing_utils import (
    DEVICE,
    assert_as_accurate,
    load_model,
    require_bitsandbytes,
    require_compressed_tensors,
    require_gpu,
)
from tests.training.common import TESTERS
from transformers_fa2 import describe
from transformers_fa2.compat import CACHE
from transformers_fa2.models import spec_of
from transformers_fa2.runtime.cuda_graphs import graphs_of
from transformers_fa2.runtime.inspection import inspection_of

FLASH = "flash_attention_2"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}


class OtherQuantizersTest(unittest.TestCase):
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())
        self.eager = TESTERS["llama"].eager_model(hidden_size=128, intermediate_size=128)

    def with_bitsandbytes(self, attention, settings, dtype=torch.bfloat16):
        self.eager.save_pretrained(self.folder)
        quantization = BitsAndBytesConfig(**settings)
        return load_model(self.folder, attention, dtype=dtype, quantization_config=quantization, device_map=DEVICE)

    @parameterized.expand(
        [
            ("nf4", NF4, 1),
            ("nested", NF4 | {"bnb_4bit_use_double_quant": True}, 1),
            ("8_bit", {"load_in_8bit": True, "llm_int8_threshold": 0.0}, 1),
            ("8_bit_with_outliers", {"load_in_8bit": True}, 0),
        ]
    )
    @require_gpu
    @require_bitsandbytes
    def test_generate_over_bitsandbytes(self, _, settings, graphs):
        ours, stock = (self.with_bitsandbytes(name, settings) for name in (FLASH, "eager"))
        input_ids = random_ids(2, 5)
        output = ours.generate(input_ids, max_new_tokens=8, **DETAILS)
        self.assertEqual(len(graphs_of(ours.model)), graphs)
        with torch.no_grad():
            plain, exact = (
                logits_alone(model, output.sequences, torch.ones_like(input_ids), 8)
                for model in (stock, self.with_bitsandbytes("eager", settings, torch.float32))
            )
        assert_as_accurate(torch.stack(output.logits, 1), plain, exact, factor=3)

    @require_bitsandbytes
    def test_new_scales_of_a_4_bit_weight_are_noticed(self):
        decoder = self.with_bitsandbytes(FLASH, NF4).model
        before = inspection_of(decoder, spec_of(decoder))
        key, state = before.graph_key(decoder), decoder.layers[1].mlp.up_proj.weight.quant_state
        self.assertEqual((key.obstacle, inspection_of(decoder, spec_of(decoder))), (None, before))
        state.absmax = state.absmax * 2
        self.assertNotEqual(inspection_of(decoder, spec_of(decoder)).graph_key(decoder).facts, key.facts)

    @require_compressed_tensors
    def test_w4a16_gives_the_logits_of_stock_and_skips_padding(self):
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        model = in_type(self.eager, torch.float32)
        apply_quantization_config(model, QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"]))
        for module in model.modules():
            if hasattr(module, "weight_scale"):
                module.weight_scale.data = module.weight.abs().amax(1, keepdim=True) / 7.5
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(self.folder)
        compressor.update_config(self.folder)

        ours, stock = (load_model(self.folder, name, device_map=DEVICE) for name in (FLASH, "eager"))
        torch.testing.assert_close(*(it(random_ids(2, 5)).logits for it in (ours, stock)), atol=1e-4, rtol=0)
        if CACHE == "cache":  # 5.17 leaves the library's wrappers on the layers even so
            self.assertRegex(describe(ours), "(?s)real tokens only: on.*prefill in chunks: on")
