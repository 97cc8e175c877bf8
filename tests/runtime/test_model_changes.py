"""A change to a model is noticed between two `generate` calls, and between two steps of one."""

import decimal
import gc
import unittest
import weakref
from collections import OrderedDict
from types import SimpleNamespace
from unittest import mock

import numpy as np
import peft
import torch
from parameterized import parameterized
from peft.utils.hotswap import prepare_model_for_compiled_hotswap
from transformers.models.llama import modeling_llama

from tests.mixins.checks import DETAILS
from tests.mixins.graphs import add_hook, replace_weights
from tests.model_tester import Models, random_ids
from tests.testing_utils import DEVICE, HAS_TRITON, ON_GPU, require_gpu
from tests.training.common import TESTERS
from transformers_fa2 import describe, patch
from transformers_fa2.models import spec_of
from transformers_fa2.runtime.cuda_graphs import graphs_of
from transformers_fa2.runtime.inspection import inspection_of

BACKEND = "triton" if HAS_TRITON else "torch"


def inspect(decoder):
    return inspection_of(decoder, spec_of(decoder))


def models_with_lora():
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return Models.of(peft.get_peft_model(TESTERS["llama"].eager_model(), config).eval(), BACKEND, torch.float16)


def first_attention(model):
    return model.get_decoder().layers[0].self_attn


def set_scaling(value):
    return lambda model: setattr(first_attention(model), "scaling", value)


def set_adapter_scale(value):
    def change(model):
        scaling = first_attention(model).v_proj.scaling
        scaling["default"] = value(scaling["default"])

    return change


def share_an_mlp(source):
    return lambda model: setattr(model.get_decoder().layers[2], "mlp", model.get_decoder().layers[source].mlp)


def forced_logits(model, between_steps=None):
    """Every model is made to pick the same tokens."""

    def allowed(row, tokens):
        if between_steps and len(tokens) == 6:
            between_steps(model)
        return [len(tokens)]

    output = model.generate(input_ids=random_ids(1, 4), max_new_tokens=6, prefix_allowed_tokens_fn=allowed, **DETAILS)
    return torch.stack(output.logits)


class ChangesTest(unittest.TestCase):
    def check_after_each(self, models, *changes):
        for change in changes:
            for model in models:
                change(model)
            models.assert_same_as_stock(forced_logits)

    @parameterized.expand([(np.float64,), (np.float32,)])
    def test_a_numpy_softmax_scale(self, kind):
        self.check_after_each(
            TESTERS["llama"].models(BACKEND, torch.float16), *map(set_scaling, map(kind, (0.5, 0.02)))
        )

    @require_gpu
    def test_adapter_scales_that_are_tensors(self):
        """Each rescaling makes new tensors with the same values, and frees them at its end."""
        models, others = models_with_lora(), []
        for model in models:
            prepare_model_for_compiled_hotswap(model)

        def rescaled(model):
            with peft.helpers.rescale_adapter_scale(model, 0.5):
                return forced_logits(model)

        for _ in range(2):
            models.assert_same_as_stock(rescaled)
            others += [torch.full((), 9.0, device=DEVICE) for _ in range(4096)]  # these take the freed memory

    @require_gpu
    def test_adapter_scales_on_the_cpu_that_change_in_place(self):
        halve = set_adapter_scale(lambda scale: scale.div_(2))
        self.check_after_each(models_with_lora(), set_adapter_scale(torch.tensor), halve, halve)

    @require_gpu
    def test_modules_that_are_shared(self):
        models = TESTERS["llama"].models(BACKEND, torch.float16, num_hidden_layers=3)
        self.check_after_each(models, share_an_mlp(0), share_an_mlp(1))

    @parameterized.expand(
        [
            ("scaling", set_scaling(0.02)),
            ("adapter_scale", set_adapter_scale(lambda scale: -scale)),
            ("adapter_off", lambda model: model.disable_adapter_layers()),
            ("weights", replace_weights),
            ("hook", lambda model: add_hook(model.get_base_model())),
        ]
    )
    def test_a_callback_that_changes_the_model_between_two_steps(self, _, change):
        models_with_lora().assert_same_as_stock(lambda model: forced_logits(model, change))

    @require_gpu
    def test_a_value_that_no_key_can_represent_turns_graphs_off(self):
        models = TESTERS["llama"].models(BACKEND, torch.float16)
        first_attention(models.ours).scaling = decimal.Decimal(first_attention(models.ours).scaling)
        models.assert_same_as_stock(forced_logits)
        self.assertEqual(len(graphs_of(models.ours.model)), 0)
        self.assertIn("graph: off, because layers.0.self_attn.scaling holds a Decimal", describe(models.ours))


class FingerprintTest(unittest.TestCase):
    """What decides on a GPU whether a graph is used again."""

    def setUp(self):
        self.model = models_with_lora().ours

    def look(self):
        decoder = self.model.get_decoder()
        inspection = inspect(decoder)
        key = inspection.graph_key(decoder)
        return SimpleNamespace(
            facts=key.facts, obstacle=key.obstacle, is_current=lambda: inspection.snapshot.is_current(decoder)
        )

    @parameterized.expand(
        [
            ("numpy", set_scaling(np.float32(0.5)), set_scaling(np.float32(0.25))),
            ("equal_hashes", set_scaling(-1), set_scaling(-2)),
            ("cpu_tensor", set_adapter_scale(torch.tensor), set_adapter_scale(lambda scale: scale.div_(2))),
            ("new_tensor", set_scaling(torch.ones(2)), set_scaling(torch.ones(2))),
            ("weights", replace_weights, replace_weights),
            ("layers", lambda model: None, lambda model: model.get_decoder().layers.pop(1)),
        ]
    )
    def test_a_change_shows(self, _, first, second):
        first(self.model)
        before = self.look()
        self.assertTrue(before.is_current())
        second(self.model)
        self.assertFalse(before.is_current())
        self.assertNotEqual(before.facts, self.look().facts)

    def test_the_precision_of_products_shows(self):
        before, matmul = self.look(), torch.backends.cuda.matmul
        self.addCleanup(setattr, matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation)
        matmul.allow_fp16_accumulation = True
        self.assertFalse(before.is_current())
        self.assertNotEqual(before.facts, self.look().facts)

    def test_new_values_and_a_call_do_not_show(self):
        before = self.look()
        for parameter in self.model.parameters():
            parameter.data.mul_(0.5)
        self.model.generate(input_ids=random_ids(1, 2), max_new_tokens=3 if ON_GPU else 1)
        self.assertEqual((before.facts, before.obstacle), (self.look().facts, None))

    @parameterized.expand([("ndarray", np.ones(1)), ("function", lambda: 1)])
    def test_a_value_that_could_change_unseen_is_an_obstacle(self, _, value):
        first_attention(self.model).extra = {"nested": [value]}
        self.assertIn("layers.0.self_attn.extra holds a dict", self.look().obstacle.reason)


def replace_an_empty_hook_registry(model):
    first_attention(model)._forward_hooks = OrderedDict()
    first_attention(model).register_forward_hook(lambda *_: None)


def rename_a_parameter(model):
    parameters = model.get_decoder().norm._parameters
    parameters["scale"] = parameters.pop("weight")


def transpose_in_place(model):
    weight = first_attention(model).o_proj.weight
    weight.data = weight.data.T


class SnapshotTest(unittest.TestCase):
    """What decides whether a model is looked at again."""

    def setUp(self):
        self.model = TESTERS["llama"].models(BACKEND, torch.float16).ours
        self.decoder = self.model.get_decoder()
        self.inspection = inspect(self.decoder)

    @parameterized.expand(
        [
            ("train", lambda model: model.train()),
            ("hook", add_hook),
            ("new_registry", replace_an_empty_hook_registry),
            ("renamed", rename_a_parameter),
            ("transposed", transpose_in_place),
            ("array", set_scaling(np.ones(2))),
            ("forward", lambda model: setattr(model.model.norm, "forward", abs)),
            ("class", lambda model: setattr(model.model.norm, "__class__", torch.nn.RMSNorm)),
            ("config", lambda model: setattr(model.config, "num_hidden_layers", 1)),
            ("inside_the_config", lambda model: model.config.rope_parameters.update(rope_type="dynamic")),
            ("settings", lambda model: patch(model, cuda_graphs=False)),
            ("order", lambda model: model.model.layers.insert(0, model.model.layers.pop(1))),
            ("type", lambda model: model.float()),
        ]
    )
    def test_a_change_to_the_model_shows(self, _, change):
        self.assertIs(inspect(self.decoder), self.inspection)
        change(self.model)
        self.assertIsNot(inspect(self.decoder), self.inspection)

    @parameterized.expand(
        [(modeling_llama.LlamaMLP, "forward"), (modeling_llama, "rotate_half"), (torch.nn.Linear, "forward")]
    )
    def test_a_change_to_the_code_shows(self, owner, name):
        with mock.patch.object(owner, name):
            self.assertIsNot(inspect(self.decoder), self.inspection)

    def test_calls_leave_it_current(self):
        self.model.generate(random_ids(1, 1), max_new_tokens=1)
        inspection = inspect(self.decoder)
        self.model.generate(random_ids(1, 1), max_new_tokens=1)
        self.assertIs(inspect(self.decoder), inspection)

    def test_it_keeps_no_weight_alive(self):
        self.addCleanup(gc.enable)
        gc.disable()
        removed, replaced = (weakref.ref(layer.mlp.up_proj.weight.untyped_storage()) for layer in self.decoder.layers)
        self.decoder.layers[1].mlp.up_proj.weight.data = torch.empty(0)
        self.assertIsNone(replaced())
        del self.decoder.layers[0]
        self.assertIsNone(removed())

    def test_torch_can_still_swap_the_weights(self):
        torch.utils.swap_tensors(self.decoder.norm.weight, torch.nn.Parameter(self.decoder.norm.weight.clone()))
        self.assertIsNot(inspect(self.decoder), self.inspection)

    def test_a_state_that_returns_is_known_again(self):
        self.assertIsNot(inspect(self.decoder.train()), self.inspection)
        self.assertIs(inspect(self.decoder.eval()), self.inspection)

    def test_nothing_is_kept_of_a_model_with_a_hook(self):
        add_hook(self.model)
        self.assertIsNone(inspect(self.decoder).snapshot)
