"""Measuring, quantizing, and FP8 checkpoints to and from the compressed-tensors package."""

import copy
import json
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from parameterized import parameterized
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedModel

from tests.mixins.checks import DETAILS
from tests.mixins.fp8 import FP8, SCHEMES, calibration, distance, fake_round
from tests.model_tester import LEFT, random_ids, tensor
from tests.testing_utils import DEVICE, ON_GPU, require_compressed_tensors, skip_with_experts
from transformers_fa2 import describe, fp8, patch, unpatch
from transformers_fa2.compat import CACHE


class Fp8CheckpointChecksMixin:
    def fp8_folder(self, calibrated=True, **options):
        model = patch(self.tester.eager_model())
        fp8.quantize(model, fp8.measure(model, calibration()) if calibrated else None, **options)
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        model.save_pretrained(folder)
        return model, folder

    def load_fp8(self, folder, auto_class=AutoModelForCausalLM, **kwargs):
        model = auto_class.from_pretrained(folder, attn_implementation="flash_attention_2", **kwargs)
        return model if "device_map" in kwargs else model.to(DEVICE)

    @torch.no_grad()
    def assert_same_fp8_logits(self, model, other):
        input_ids = random_ids(4, 16)
        logits, others, unquantized = (it(input_ids).logits for it in (model, other, self.tester.eager_model()))
        self.assertLess(distance(logits, others), distance(others, unquantized) / 5)


class Fp8CheckpointParityMixin(Fp8CheckpointChecksMixin):
    """Once for each way to name and join the modules, in fp32."""

    def test_fp8_measure_leaves_out_padding(self):
        model, mask, input_ids = self.tester.eager_model().train(), tensor([[1, 1, 1, 0, 0], [1] * 5]), random_ids(2, 5)
        embeds = model.get_input_embeddings()(input_ids).detach()
        embeds[0, 3:] = torch.eye(64, device=DEVICE)[:2] * 1000
        expected = fp8.measure(model, [{"input_ids": input_ids[:1, :3].cpu()}, {"input_ids": input_ids[1:]}])
        self.assertTrue(model.training)
        padded = [{"inputs_embeds": embeds, "attention_mask": mask, "labels": input_ids}]
        for switch in (lambda model: model, patch, lambda model: patch(model, keep_padding=False)):
            torch.testing.assert_close(fp8.measure(switch(model), padded), expected, rtol=1e-4, atol=0)
        self.assertIn("generate, prefill in chunks: on", describe(model.eval()))
        with torch.no_grad():
            keys = [
                model(ids[None])[CACHE].layers[1].keys.abs().max().item() for ids in (input_ids[0, :3], input_ids[1])
            ]
        self.assertAlmostEqual(expected["layers.1.self_attn.keys"], max(keys), delta=1e-3)

    @parameterized.expand(SCHEMES)
    def test_fp8_save_and_load(self, _, calibrated, options):
        model, folder = self.fp8_folder(calibrated, **options)
        loaded, info = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="flash_attention_2", output_loading_info=True
        )
        self.assertFalse(any(info.values()), info)
        loaded.to(DEVICE).save_pretrained(folder / "again")
        self.assertEqual(*(json.loads((it / "config.json").read_text()) for it in (folder, folder / "again")))
        input_ids = random_ids(2, 7)
        for other in (
            loaded,
            self.load_fp8(folder / "again"),
            pickle.loads(pickle.dumps(loaded)),
            copy.deepcopy(model),
        ):
            self.assertTrue(torch.equal(other(input_ids).logits, model(input_ids).logits))
            linears = [it for it in other.model.layers.modules() if isinstance(it, torch.nn.Linear)]
            self.assertEqual({linear.weight.dtype for linear in linears}, {FP8})

    @parameterized.expand(SCHEMES)
    @require_compressed_tensors
    def test_fp8_checkpoint_loads_in_stock(self, _, calibrated, options):
        model, folder = self.fp8_folder(calibrated, **options)
        stock, info = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        if not self.tester.stock_rounds_cache:
            self.assertEqual(
                set(info.pop("unexpected_keys")),
                {name for name in model.state_dict() if name.endswith((".k_scale", ".v_scale"))},
            )
        if not (self.tester.stock_rounds_cache and calibrated):  # stock is told only of a cache with static scales
            model, _ = self.fp8_folder(calibrated, **options | {"kv_cache": False})
        self.assertFalse(any(info.values()), info)
        self.assertFalse(any(isinstance(module, fp8.Fp8Linear) for module in stock.modules()))
        self.assert_same_fp8_logits(model, stock.to(DEVICE))

    def foreign_folder(self, preset, kv_cache=False, ignore=(), **more_groups):
        """Written by the compressed-tensors package itself, with scales of a plausible size."""
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        model = self.tester.eager_model().cpu()
        cache = {"num_bits": 8, "type": "float", "strategy": "tensor"} if kv_cache else None
        groups = {preset: ["Linear"], **more_groups}
        config = QuantizationConfig(config_groups=groups, kv_cache_scheme=cache, ignore=["lm_head", *ignore])
        apply_quantization_config(model, config)
        for name, parameter in model.named_parameters():
            if name.endswith("weight_scale"):
                largest = model.get_parameter(name.removesuffix("_scale")).abs().amax(1, keepdim=True)
                parameter.data.copy_(
                    (largest if parameter.numel() > 1 else largest.max()) / (127 if "W8" in preset else 448)
                )
            elif name.endswith("_scale"):
                parameter.data.fill_(0.11)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        folder = self.enterContext(tempfile.TemporaryDirectory())
        model.save_pretrained(folder)
        compressor.update_config(folder)
        return folder

    @parameterized.expand(
        [("FP8", True, ()), ("FP8_DYNAMIC", False, ()), ("FP8_DYNAMIC", True, ("re:.*1.self_attn.(o_proj|dense)",))]
    )
    @require_compressed_tensors
    def test_fp8_checkpoint_of_others(self, preset, kv_cache, ignore):
        folder = self.foreign_folder(preset, kv_cache, ignore)
        ours, stock = self.load_fp8(folder), AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        linears = ([it for it in layer.modules() if isinstance(it, torch.nn.Linear)] for layer in ours.model.layers)
        in_fp8 = [all(isinstance(it, fp8.Fp8Linear) for it in layer) for layer in linears]
        self.assertEqual(in_fp8, [True, not ignore])
        self.assert_same_fp8_logits(ours, stock.to(DEVICE))
        ours.save_pretrained(again := Path(folder, "again"))
        self.assert_same_fp8_logits(ours, AutoModelForCausalLM.from_pretrained(again).to(DEVICE))


class Fp8CheckpointTesterMixin:
    @require_compressed_tensors
    def test_padding_on_the_stock_route_whose_wrappers_rebuild_the_keywords(self):
        folder, input_ids, mask = self.fp8_folder(True)[1], random_ids(3, 6), tensor(LEFT)
        ours, stock = (
            AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).to(DEVICE)
            for _ in range(2)
        )
        ours, stock = (model(input_ids, mask).logits[mask > 0] for model in (patch(ours), stock))
        self.assertLess((ours - stock).abs().median(), 1e-4)  # a value near a tie may round either way

    @require_compressed_tensors
    def test_other_compressed_checkpoints_keep_their_cache_scales_on_the_stock_route(self):
        skip_with_experts(self)
        folder = self.foreign_folder("W8A8", kv_cache=True)
        ours, stock = self.load_fp8(folder), AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
        self.assert_same_fp8_logits(ours, stock)
        keys = ours.generate(random_ids(1, 5), max_new_tokens=2, **DETAILS)[CACHE].layers[1].keys
        self.assertEqual(torch.allclose(keys, fake_round(keys, 0.11)), self.tester.stock_rounds_cache)

    def test_fp8_checkpoint_with_other_heads_and_offloading(self):
        (model, folder), input_ids = self.fp8_folder(), random_ids(2, 7)
        expected = model.model(input_ids)[0]
        names = [
            "lm_head",
            "model.layers.0",
            *(f"model.{name}" for name, _ in model.model.named_children() if name != "layers"),
        ]
        places = dict.fromkeys(names, 0 if ON_GPU else "cpu") | {"model.layers.1": "disk"}
        self.load_fp8(folder, AutoModel).save_pretrained(folder / "headless")
        for other in (
            self.load_fp8(folder, getattr(transformers, self.tester.heads[:3][-1])),  # a classifier, if there is one
            self.load_fp8(folder / "headless"),
            self.load_fp8(folder, device_map=places, offload_folder=folder / "offload"),
        ):
            self.assertTrue(torch.equal(other.model(input_ids)[0], expected))

    def test_fp8_survives_casts_and_unpatch(self):
        model, _ = self.fp8_folder(kv_cache=False, activations="static")
        before = copy.deepcopy(model)
        model.to(torch.float16).double().float()
        for name, value in before.state_dict().items():
            self.assertEqual(model.state_dict()[name].dtype, value.dtype, name)
        self.assertIn("in torch.bfloat16", describe(copy.deepcopy(model).to(torch.bfloat16)))
        self.assert_same_fp8_logits(unpatch(model), before)

    @parameterized.expand([("decoder", lambda model: model.model), ("compiled", torch.compile)])
    def test_fp8_saves_rightly_whatever_was_quantized_and_leaves_a_shared_config_alone(self, _, part):
        model, folder = patch(self.tester.eager_model()), self.enterContext(tempfile.TemporaryDirectory())
        fp8.quantize(part(model))
        model.save_pretrained(folder)
        self.assertFalse(hasattr(model.config, "quantization_config"))
        self.assertTrue(torch.equal(self.load_fp8(folder)(random_ids(1, 5)).logits, model(random_ids(1, 5)).logits))

    def test_fp8_adapters_are_not_in_fp8(self):
        model, _ = self.fp8_folder()
        before = model(random_ids(1, 5)).logits
        model.add_adapter(peft.LoraConfig(r=4, target_modules=self.tester.lora_targets))
        self.assertEqual({p.dtype for name, p in model.named_parameters() if "lora" in name}, {torch.float32})
        self.assertTrue(torch.equal(model(random_ids(1, 5)).logits, before))

    @require_compressed_tensors
    def test_fp8_checkpoint_that_stock_expanded_and_saved(self):
        skip_with_experts(self)
        _, folder = self.fp8_folder(kv_cache=False)
        stock = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
        stock(random_ids(1, 3))
        stock.save_pretrained(folder / "again")
        self.assert_same_fp8_logits(self.load_fp8(folder / "again"), stock)

    def test_fp8_refuses_bad_scales_and_changes_nothing(self):
        skip_with_experts(self)
        model, other = self.tester.eager_model(), self.tester.eager_model(num_hidden_layers=3)
        scales, before = json.loads(json.dumps(fp8.measure(model, calibration()))), copy.deepcopy(model.state_dict())
        retrained = copy.deepcopy(model)
        next(p for p in retrained.model.layers[1].mlp.parameters()).data *= 1.1
        for bad, message in (
            (fp8.measure(other, calibration()), "another model: this one has no layers.2"),
            (fp8.measure(retrained, calibration()), "another model: the largest weight of layers.1.mlp"),
            ({}, "they lack layers.0"),
            (scales | {"layers.1.self_attn.keys": float("nan")}, "layers.1.self_attn.keys is nan"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                fp8.quantize(model, bad)
        with self.assertRaisesRegex(ValueError, "needs the scales"):
            fp8.quantize(model, activations="static")
        for empty in ([], [{"input_ids": random_ids(1, 3), "attention_mask": tensor([[0, 0, 0]])}]):
            with self.assertRaisesRegex(ValueError, "no real token"):
                fp8.measure(model, empty)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        with self.assertRaisesRegex(ValueError, "quantized already"):
            fp8.quantize(fp8.quantize(model, scales))
        with self.assertRaisesRegex(ValueError, "Load it before quantizing"):
            model.load_state_dict(before, strict=False)
        with self.assertRaisesRegex(TypeError, "return_tensors"):
            fp8.measure(other, [{"input_ids": [[3, 4]]}])

    def test_fp8_refuses_a_damaged_checkpoint(self):
        skip_with_experts(self)
        _, folder = self.fp8_folder(activations="static")
        file = folder / "model.safetensors"
        data, tensors = file.read_bytes(), {name: value.clone() for name, value in load_file(file).items()}
        file.write_bytes(data[: len(data) // 2])
        with self.assertRaisesRegex(ValueError, "model.safetensors is truncated"):
            self.load_fp8(folder)
        for part in ("weight", "weight_scale", "input_scale", "k_scale"):
            name = next(
                name for name in tensors if "1.self_attn" in name and name.endswith(f".{part}") and "norm" not in name
            )
            save_file({key: value for key, value in tensors.items() if key != name}, file, {"format": "pt"})
            with self.assertRaisesRegex(ValueError, f"layers.1.self_attn.*{part}"):
                self.load_fp8(folder)
        file.write_bytes(data)
        with self.assertRaisesRegex(ValueError, "but its config says"):
            self.load_fp8(folder, intermediate_size=32)
        with (
            mock.patch.object(PreTrainedModel, "tp_size", 2),
            self.assertRaisesRegex(ValueError, "tensor parallelism"),
        ):
            self.load_fp8(folder)

    @require_compressed_tensors
    def test_fp8_checkpoint_with_quantized_queries_is_refused(self):
        _, folder = self.fp8_folder(False)
        settings = json.loads((folder / "config.json").read_text())
        groups = settings["quantization_config"]["config_groups"]
        inputs = groups["group_0"]["input_activations"]
        groups["queries"] = {"targets": ["re:.*self_attn$"], "input_activations": inputs}
        (folder / "config.json").write_text(json.dumps(settings))
        with self.assertRaisesRegex(ValueError, "q_scale"):
            self.load_fp8(folder)

    @require_compressed_tensors
    def test_fp8_checkpoint_with_only_its_inputs_quantized_takes_the_stock_route(self):
        skip_with_experts(self)
        model, folder = self.tester.eager_model(), self.enterContext(tempfile.TemporaryDirectory())
        inputs = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
        model.config.quantization_config = {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "quantization_status": "frozen",
            "config_groups": {"group_0": {"targets": ["Linear"], "input_activations": inputs}},
            "ignore": ["lm_head"],
        }
        model.save_pretrained(folder)
        self.assert_same_fp8_logits(self.load_fp8(folder), AutoModelForCausalLM.from_pretrained(folder).to(DEVICE))

    def test_fp8_checkpoint_with_a_group_size_of_minus_one(self):
        model, folder = self.fp8_folder(False)
        settings = json.loads((folder / "config.json").read_text())
        settings["quantization_config"]["config_groups"]["group_0"]["weights"] |= {"strategy": None, "group_size": -1}
        (folder / "config.json").write_text(json.dumps(settings))
        self.assertTrue(torch.equal(self.load_fp8(folder)(random_ids(1, 4)).logits, model(random_ids(1, 4)).logits))
