"""Getting a model onto flash attention, off it, and to disk."""

import copy
import inspect
import json
import pickle
import tempfile
from pathlib import Path

import torch
import transformers
from parameterized import parameterized
from transformers import AutoModelForCausalLM

from tests.mixins.fp8_checkpoints import Fp8CheckpointChecksMixin, Fp8CheckpointParityMixin, Fp8CheckpointTesterMixin
from tests.model_tester import random_ids, tensor
from tests.testing_utils import DEVICE, load_model
from transformers_fa2 import BackendUnavailableError, describe, patch, unpatch

FLASH = {"attn_implementation": "flash_attention_2"}


class LoadingBasicsMixin(Fp8CheckpointChecksMixin):
    def setUp(self):
        self.eager = self.tester.eager_model()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def attention_classes(self, model):
        return {type(layer.self_attn) for layer in model.base_model.layers}

    def assert_flash(self, model):
        """Only flash attention keeps these two documents apart."""
        input_ids = random_ids(1, 6)
        logits = model(input_ids, tensor([[0, 1, 1, 2, 2, 2]])).logits
        expected = self.eager(input_ids[:, 3:], position_ids=tensor([[3, 4, 5]])).logits
        torch.testing.assert_close(logits[:, 3:], expected, atol=1e-4, rtol=0)
        self.assertEqual(self.attention_classes(model), {self.tester.attention_class})

    def assert_stock(self, model):
        inputs = random_ids(1, 6), tensor([[1, 1, 1, 2, 2, 2]])
        torch.testing.assert_close(model(*inputs).logits, self.eager(*inputs).logits, atol=1e-4, rtol=0)

    def test_from_pretrained(self):
        self.eager.save_pretrained(self.folder)
        self.assert_flash(AutoModelForCausalLM.from_pretrained(self.folder, **FLASH).to(DEVICE))
        for name in self.tester.heads:
            model = getattr(transformers, name).from_pretrained(self.folder, **FLASH)
            self.assertEqual(self.attention_classes(model), {self.tester.attention_class})

    def test_switching(self):
        model, stock_classes = copy.deepcopy(self.eager), self.attention_classes(self.eager)
        model.set_attn_implementation("flash_attention_2")
        self.assert_flash(model)
        self.assertEqual(unpatch(model).config._attn_implementation, "sdpa" if model._supports_sdpa else "eager")
        model.set_attn_implementation("eager")
        self.assertIs(patch(patch(model), backend="torch"), model)
        self.assert_flash(model)
        self.assertIn("backend='torch'", describe(model))
        self.assertEqual(unpatch(model).config._attn_implementation, "eager")
        self.assertEqual(self.attention_classes(model), stock_classes)
        self.assertEqual(set(vars(model.model.layers[0].self_attn)), set(vars(self.eager.model.layers[0].self_attn)))
        self.assert_stock(model)
        self.assertIn("stock eager", describe(model))

    def test_class_keeps_the_stock_parameters_and_signatures(self):
        stock = self.eager.model.layers[0].self_attn
        ours = self.tester.attention_class(self.eager.config, 0)
        self.assertIsInstance(ours, type(stock))
        self.assertEqual(list(ours.state_dict()), list(stock.state_dict()))
        self.assertEqual(inspect.signature(ours.forward), inspect.signature(stock.forward))
        self.assertIn("labels", inspect.signature(self.eager.forward).parameters)

    def test_an_fp8_checkpoint_loads_again(self):
        (model, folder), input_ids = self.fp8_folder(), random_ids(2, 7)
        self.assertTrue(torch.equal(self.load_fp8(folder)(input_ids).logits, model(input_ids).logits))


class LoadingParityMixin(LoadingBasicsMixin, Fp8CheckpointParityMixin):
    @parameterized.expand([("pickle", lambda model: pickle.loads(pickle.dumps(model))), ("deepcopy", copy.deepcopy)])
    def test_copy(self, _, duplicate):
        model = patch(copy.deepcopy(self.eager), backend="torch", keep_padding=True)
        self.assert_flash(model)
        self.assert_flash(duplicate(model))
        self.assertEqual(describe(duplicate(model)), describe(model))

    def test_save_pretrained_writes_the_stock_checkpoint(self):
        self.eager.save_pretrained(self.folder / "stock")
        patch(copy.deepcopy(self.eager), backend="torch").save_pretrained(self.folder / "ours")
        stock, ours = ({f.name: f.read_bytes() for f in (self.folder / name).iterdir()} for name in ("stock", "ours"))
        self.assertEqual(ours, stock)
        self.assertEqual(json.loads(ours["config.json"])["architectures"], [type(self.eager).__name__])

    def test_compile(self):
        torch.compiler.reset()
        model, input_ids = patch(copy.deepcopy(self.eager)), random_ids(2, 5)
        logits = torch.compile(model, fullgraph=True, backend="eager")(input_ids).logits
        torch.testing.assert_close(logits, self.eager(input_ids).logits, atol=1e-4, rtol=0)
        self.assert_flash(torch.compile(model, backend="eager"))


class LoadingBehaviourMixin(LoadingParityMixin, Fp8CheckpointTesterMixin):
    def test_from_config_and_a_shared_config(self):
        config = self.tester.config()
        first = AutoModelForCausalLM.from_config(config, **FLASH).to(DEVICE)
        first.load_state_dict(self.eager.state_dict())
        self.assert_flash(first)
        second = AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE)
        second.load_state_dict(self.eager.state_dict())
        self.assert_stock(first)
        first.set_attn_implementation("flash_attention_2")
        self.assert_flash(second)

    @parameterized.expand([("flash_attention_2",), ("eager",)])
    def test_offload(self, loaded_with):
        self.eager.save_pretrained(self.folder)
        here = DEVICE.index if DEVICE.type == "cuda" else "cpu"
        names = [f"model.{name}" for name, _ in self.eager.model.named_children() if name != "layers"]
        device_map = dict.fromkeys([*names, "lm_head", "model.layers.0"], here) | {"model.layers.1": "disk"}
        model = load_model(self.folder, loaded_with, device_map=device_map, offload_folder=self.folder / "offload")
        self.assert_flash(patch(model))
        self.assertIn("real tokens only: on", describe(model))
        prompt = random_ids(2, 4)
        self.assertTrue(torch.equal(*(m.generate(prompt, max_new_tokens=3) for m in (model, self.eager))))
        self.assert_stock(unpatch(model))

    def test_a_named_back_end_that_cannot_run_raises(self):
        model = patch(copy.deepcopy(self.eager).double(), backend="triton")
        self.assertIn("raises: The triton back end cannot run", describe(model))
        with self.assertRaisesRegex(BackendUnavailableError, "triton"):
            model(random_ids(1, 3))
        with self.assertRaisesRegex(ValueError, "backend must be one of"):
            patch(model, backend="fast")
