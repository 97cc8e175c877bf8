"""When `generate` on a GPU loses its graphs, one line says why and what to do, unless the user chose that."""

import logging
import unittest
from unittest import mock

import peft
import torch
from parameterized import parameterized

from tests.mixins.graphs import add_hook
from tests.model_tester import in_type, random_ids
from tests.testing_utils import require_gpu
from tests.training.common import TESTERS
from transformers_fa2 import patch
from transformers_fa2.runtime import support


def with_lora(**settings):
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(**settings)).train()


class SlowPathLogTest(unittest.TestCase):
    def logged(self, change=lambda model: None, **options):
        """The lines of two calls. A CPU poses as a GPU here."""
        model = patch(in_type(TESTERS["llama"].eager_model(), torch.bfloat16))
        change(model)
        support.logger.warning_once.cache_clear()
        with (
            mock.patch.object(support, "_is_on_a_gpu", return_value=True),
            mock.patch.object(logging.getLogger(support.__name__), "handle") as handle,
        ):
            for _ in range(2):
                model.generate(random_ids(1, 4), max_new_tokens=3, **options)
        return [call.args[0].getMessage() for call in handle.call_args_list]

    @parameterized.expand(
        [
            ("hook", add_hook, {}, "mlp has a hook. Remove the hook"),
            (
                "dropout",
                lambda model: model.model.add_module("noise", torch.nn.Dropout(0.1)),
                {},
                r"training mode. Call model.eval\(\)",
            ),
            ("fp32", lambda model: model.float(), {}, 'dtype="bfloat16"'),
            ("no_cache", lambda model: model.generation_config.update(use_cache=False), {}, "Pass use_cache=True"),
            ("dynamic", lambda model: None, {"cache_implementation": "dynamic"}, "DynamicCache. Pass a FlashCache"),
            ("states", lambda model: None, {"output_hidden_states": True, "return_dict_in_generate": True}, "states"),
            (
                "compiled",
                lambda model: setattr(model, "model", torch.compile(model.model, backend="eager")),
                {},
                "compiled",
            ),
        ]
    )
    def test_one_line_has_the_reason_and_the_remedy(self, _, change, options, pattern):
        (line,) = self.logged(change, **options)
        self.assertRegex(line, f"^generate runs without CUDA graphs.*{pattern}")

    @require_gpu
    def test_dora(self):
        (line,) = self.logged(with_lora(use_dora=True))
        self.assertIn("DoRA. Call merge_and_unload()", line)

    @parameterized.expand([({},), ({"cuda_graphs": False},), ({"keep_padding": True},), ({"backend": "torch"},)])
    def test_the_fast_path_and_the_users_own_choices_are_quiet(self, settings):
        self.assertEqual(self.logged(lambda model: patch(model, **settings)), [])
