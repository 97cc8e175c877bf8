"""A release of transformers that has moved a name."""

import subprocess
import sys
import unittest
from pathlib import Path

from transformers_fa2.releases import SUPPORTED_TRANSFORMERS

MOVED_NAMES = """
import sys
from unittest import mock

from transformers import AttentionInterface, PreTrainedModel, modeling_utils
from transformers.generation import utils
from transformers.generation.continuous_batching import cache, continuous_api
from transformers.models.llama import modeling_llama as llama

def state():
    owners = PreTrainedModel, llama.LlamaPreTrainedModel, llama.LlamaModel, llama.LlamaForCausalLM, continuous_api
    return [dict(vars(owner)) for owner in (*owners, utils.DeferredStopCheck)], dict(AttentionInterface())

def attempt():
    before = state()
    try:
        import transformers_fa2
    except ImportError as error:
        print(state() == before, error)
    for name in [name for name in sys.modules if name.startswith("transformers_fa2")]:
        del sys.modules[name]

with mock.patch.dict(vars(cache)):
    del cache.PagedAttentionCache
    attempt()
with mock.patch.object(modeling_utils, "get_hf_quantizer", lambda settings, quantization_config, device_map: None):
    attempt()
del utils.GenerationMixin._beam_search
attempt()
"""


class ReleasesTest(unittest.TestCase):
    def test_a_moved_name_gives_one_error_and_changes_nothing(self):
        result = subprocess.run([sys.executable, "-c", MOVED_NAMES], capture_output=True, text=True)
        lines = result.stdout.splitlines()
        self.assertEqual(len(lines), 3, result.stderr)
        for line, name in zip(lines, ("PagedAttentionCache", "'config'", "_beam_search"), strict=True):
            self.assertTrue(
                line.startswith(f"True transformers_fa2 supports transformers{SUPPORTED_TRANSFORMERS}"), line
            )
            self.assertIn(name, line)

    def test_the_error_names_the_range_that_installs(self):
        setup = (Path(__file__).parents[2] / "setup.py").read_text("utf-8")
        self.assertIn(f'"transformers{SUPPORTED_TRANSFORMERS}"', setup)
