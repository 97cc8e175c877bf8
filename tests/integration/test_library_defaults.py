"""What transformers, accelerate and PEFT install by default turns no fast path off."""

import importlib.util
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import accelerate
import peft
import torch
from parameterized import parameterized
from transformers import AutoModelForCausalLM, Exaone4Config, modeling_utils

from tests.fast_paths import assert_fast_paths_are_on
from tests.model_tester import random_ids
from tests.testing_utils import DEVICE
from tests.training.common import TESTERS
from transformers_fa2 import describe, patch

FLASH = "flash_attention_2"
INSTALLS_HUB_KERNELS = importlib.util.find_spec("kernels") and hasattr(modeling_utils, "_kernels_enabled")


class SavedModel:
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())
        TESTERS["llama"].eager_model().save_pretrained(self.folder)

    def load(self, attention=FLASH, **settings):
        settings = {"dtype": torch.bfloat16, "device_map": DEVICE} | settings
        return AutoModelForCausalLM.from_pretrained(self.folder, attn_implementation=attention, **settings)


class HubNorm(torch.nn.Module):
    """Stands in for the Hub's kernel, and is told apart by its result."""

    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


class HubRepository:
    def __init__(self):
        self.load = mock.Mock(return_value=HubNorm)


@unittest.skipUnless(INSTALLS_HUB_KERNELS, "needs a transformers that installs Hub kernels by default")
class HubKernelsTest(SavedModel, unittest.TestCase):
    def setUp(self):
        import kernels

        super().setUp()
        self.repository = HubRepository()
        mapping = {"RMSNorm": {DEVICE.type: self.repository}}
        self.enterContext(kernels.use_kernel_mapping(mapping, inherit_mapping=False))
        self.enterContext(mock.patch("transformers.integrations.hub_kernels.register_kernel_mapping_transformers"))

    def runs_hub_kernels(self, model):
        return not model(random_ids(1, 3)).logits.any()

    def test_none_are_installed_or_downloaded(self):
        model = self.load().train().eval()
        self.repository.load.assert_not_called()
        self.assertFalse(model.use_kernels or self.runs_hub_kernels(model))
        assert_fast_paths_are_on(model)

    @parameterized.expand(
        [
            ("patch", patch),
            ("set_attn_implementation", lambda model: model.set_attn_implementation(FLASH)),
            ("decoder", lambda model: patch(model.model)),
            ("peft", lambda model: patch(peft.get_peft_model(model, peft.LoraConfig()))),
        ]
    )
    def test_a_switch_removes_the_default_ones_for_good(self, _, switch):
        model = self.load("sdpa").train().eval()
        self.assertTrue(self.runs_hub_kernels(model))
        switch(model)
        for mode in (False, True, False):
            self.assertFalse(self.runs_hub_kernels(model.train(mode)))
        assert_fast_paths_are_on(model)

    @parameterized.expand([(FLASH,), ("sdpa",)])
    def test_those_that_are_asked_for_stay(self, attention):
        model = patch(self.load(attention, use_kernels=True)).train().eval()
        self.assertTrue(self.runs_hub_kernels(model))
        self.assertIn("runs a kernel from the Hub", describe(model))

    def test_another_architecture_loads_when_they_cannot_be_downloaded(self):
        self.repository.load.side_effect = OSError("The Hub cannot be reached.")
        config = Exaone4Config(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=128)
        AutoModelForCausalLM.from_config(config).save_pretrained(self.folder)
        self.assertFalse(self.runs_hub_kernels(self.load().train().eval()))
        self.repository.load.assert_called_once()

    def test_they_can_be_asked_for_after_loading(self):
        model = self.load()
        model.use_kernels = True
        self.assertTrue(self.runs_hub_kernels(model.train().eval()))


class HooksTest(SavedModel, unittest.TestCase):
    @parameterized.expand(
        [
            ("nothing", lambda model: None),
            ("checkpointing", lambda model: model.train().gradient_checkpointing_enable()),
            ("input_gradients", lambda model: model.enable_input_require_grads()),
            ("device_map", lambda model: accelerate.dispatch_model(model, {"": DEVICE}, force_hooks=True)),
        ]
    )
    def test_the_fast_paths_stay_on(self, _, prepare):
        model, input_ids = self.load(), random_ids(2, 4)
        prepare(model)
        assert_fast_paths_are_on(model)
        tokens = [it.generate(input_ids, max_new_tokens=4) for it in (model, self.load())]
        self.assertTrue(torch.equal(*tokens))

    def test_a_users_hook_with_the_same_name_still_counts(self):
        def make_inputs_require_grads(module, args, output):
            return output * 2

        model = self.load()
        model.get_input_embeddings().register_forward_hook(make_inputs_require_grads)
        self.assertIn("prefill in chunks: off, because model.embed_tokens has a hook", describe(model))


IMPORT_ORDER = """
import sys
{first}
print([name in sys.modules for name in ("peft", "transformers.trainer")])
{second}
print([hasattr(it, "__wrapped__") for it in (peft.tuners.lora.Linear.merge, Trainer._get_num_items_in_batch)])
"""


class ImportOrderTest(unittest.TestCase):
    @parameterized.expand([(True,), (False,)])
    def test_trainer_and_peft_are_wrapped_whichever_is_imported_first(self, ours_first):
        imports = ["import transformers_fa2", "import peft; from transformers import Trainer"]
        first, second = imports if ours_first else reversed(imports)
        script = IMPORT_ORDER.format(first=first, second=second)
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertEqual(result.stdout.splitlines(), [str([not ours_first] * 2), "[True, True]"], result.stderr)
