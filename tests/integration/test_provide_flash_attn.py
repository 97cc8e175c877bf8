"""`provide_flash_attn`: what it provides, what it refuses, and how it treats a real flash-attn."""

import doctest
import importlib
import importlib.metadata
import importlib.util
import re
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import pytest
import torch
from parameterized import parameterized
from transformers.dynamic_module_utils import check_imports
from transformers.utils import import_utils

import transformers_fa2
from transformers_fa2 import BackendUnavailableError, provide_flash_attn
from transformers_fa2.compat import forget_flash_attn_checks
from transformers_fa2.integration.flash_attn_finder import MODULES
from transformers_fa2.ops.availability import flash_attn_obstacle

PAGE = Path(__file__).parents[2] / "docs/source/flash_attn.md"
IS_INSTALLED = importlib.util.find_spec("flash_attn") is not None


def take_flash_attn_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "flash_attn"}


class ProvideTest(unittest.TestCase):
    def setUp(self):
        """Each test starts with no `flash_attn` imported, and leaves the process as it found it."""
        self.addCleanup(self.restore, take_flash_attn_modules())
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.object(sys, "meta_path", list(sys.meta_path)))
        self.enterContext(mock.patch.object(sys, "path", [str(self.folder), *sys.path]))
        self.enterContext(mock.patch.dict(getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", {})))
        flash_attn_obstacle.cache_clear()

    def restore(self, modules):
        take_flash_attn_modules()
        sys.modules.update(modules)
        forget_flash_attn_checks()
        flash_attn_obstacle.cache_clear()

    def install_flash_attn(self, source=""):
        for name, text in {
            "flash_attn/__init__.py": source,
            "flash_attn/bert_padding.py": "pad_input = None",
            "flash_attn/ops.py": "",
            "flash_attn-2.0.dist-info/METADATA": "Name: flash_attn\nVersion: 2.0\n",
        }.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(text)
        importlib.invalidate_caches()

    @unittest.skipIf(IS_INSTALLED, "needs an environment without flash-attn")
    def test_nothing_is_provided_unasked(self):
        self.assertIsNone(importlib.util.find_spec("flash_attn"))
        self.assertRaises(importlib.metadata.PackageNotFoundError, importlib.metadata.version, "flash-attn")

    def test_every_name_is_our_function_and_is_in_the_manual(self):
        provide_flash_attn()
        for module, functions in MODULES.items():
            self.assertEqual(importlib.util.find_spec(module).name, module)
            names = {}
            exec(f"from {module} import *", names)
            for name, (_, ours) in functions.items():
                self.assertIs(names[name], getattr(transformers_fa2, ours))
                self.assertIn(name, dir(sys.modules[module]))
                self.assertIn(f"`{name}", PAGE.read_text("utf-8"))

    def test_the_manuals_session(self):
        (session,) = re.findall(r"```pycon\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
        test = doctest.DocTestParser().get_doctest(session, {}, PAGE.name, None, 0)
        self.assertEqual(tuple(doctest.DocTestRunner(verbose=False).run(test)), (0, 5))

    def test_submodules_are_attributes_and_functions_can_be_patched(self):
        provide_flash_attn()
        flash_attn = importlib.import_module("flash_attn")
        with mock.patch("flash_attn.flash_attn_func", "patched"):
            self.assertEqual(flash_attn.flash_attn_func, "patched")
        self.assertIs(flash_attn.flash_attn_interface.flash_attn_func, flash_attn.flash_attn_func)

    def test_the_distribution(self):
        provide_flash_attn()
        self.assertEqual({importlib.metadata.version(name) for name in ("flash-attn", "Flash_Attn")}, {"2.8.3"})
        self.assertRaises(importlib.metadata.PackageNotFoundError, importlib.metadata.version, "flash-attn-99")
        self.assertEqual(list(importlib.metadata.distributions(path=[str(self.folder)])), [])
        self.assertIn("pytest", importlib.metadata.entry_points(group="console_scripts").names)

    @parameterized.expand(
        [
            ("import flash_attn.ops.rms_norm", "No module named 'flash_attn.ops'"),
            ("from flash_attn.layers.patch_embed import PatchEmbed", "No module named 'flash_attn.layers.patch_embed'"),
            ("from flash_attn import losses", "cannot import name 'losses' from 'flash_attn'"),
            ("from flash_attn.layers import patch_embed", "cannot import name 'patch_embed'"),
            ("from flash_attn.layers.rotary import RotaryEmbedding", "cannot import name 'RotaryEmbedding'"),
            ("from flash_attn.flash_attn_interface import _flash_attn_forward", "name '_flash_attn_forward'"),
        ]
    )
    def test_what_is_missing_says_why(self, statement, message):
        provide_flash_attn()
        with self.assertRaisesRegex(ImportError, f"{message}.*stand-in of transformers-fa2, which has only"):
            exec(statement, {})

    def test_asking_for_what_is_missing_does_not_raise(self):
        provide_flash_attn()
        self.assertIsNone(importlib.util.find_spec("flash_attn.cute"))
        self.assertFalse(hasattr(importlib.import_module("flash_attn"), "flash_attn_unpadded_func"))

    def test_a_second_call_changes_nothing(self):
        provide_flash_attn()
        finders = list(sys.meta_path)
        provide_flash_attn()
        flash_attn = importlib.import_module("flash_attn")
        provide_flash_attn()
        self.assertEqual(sys.meta_path, finders)
        self.assertIs(importlib.import_module("flash_attn"), flash_attn)

    def test_an_installed_flash_attn_is_hidden_even_after_it_failed_to_import(self):
        self.install_flash_attn("from . import bert_padding, ops\nraise ImportError('undefined symbol')")
        self.assertRaisesRegex(ImportError, "undefined symbol", importlib.import_module, "flash_attn")
        provide_flash_attn()
        self.assertIs(importlib.import_module("flash_attn.bert_padding").pad_input, transformers_fa2.pad_input)
        self.assertRaisesRegex(ImportError, "stand-in", importlib.import_module, "flash_attn.ops")
        self.assertEqual(importlib.metadata.version("flash-attn"), "2.8.3")

    def test_an_imported_flash_attn_stays(self):
        self.install_flash_attn()
        real = importlib.import_module("flash_attn")
        # `assertWarns` reads an attribute of every module, which makes transformers 5.17 import optional packages.
        with pytest.warns(RuntimeWarning, match="has no effect, because .* is already imported"):
            provide_flash_attn()
        self.assertIs(importlib.import_module("flash_attn"), real)
        self.assertIsNone(importlib.import_module("flash_attn.bert_padding").pad_input)
        self.assertEqual(importlib.metadata.version("flash-attn"), "2.0")

    @parameterized.expand([(False,), (True,)])
    def test_transformers_forgets_its_earlier_answers(self, has_gpu):
        def answers():
            return import_utils.is_flash_attn_2_available(), import_utils.is_flash_attn_greater_or_equal("2.8")

        self.install_flash_attn()
        forget_flash_attn_checks()
        with mock.patch.object(import_utils, "is_torch_cuda_available", return_value=has_gpu):
            self.assertEqual(answers(), (False, False))
            provide_flash_attn()
            self.assertEqual(answers(), (has_gpu, True))

    def test_remote_code_passes_the_check_of_its_imports(self):
        modeling = self.folder / "modeling.py"
        modeling.write_text("from flash_attn.bert_padding import pad_input")
        provide_flash_attn()
        self.assertEqual(check_imports(modeling), [])

    def test_our_back_ends_do_not_take_the_stand_in_for_flash_attn(self):
        """`auto` asks the same function, and on an AMD GPU it would otherwise call itself without end."""
        provide_flash_attn()
        q = torch.randn(1, 4, 2, 16, dtype=torch.float16)
        with self.assertRaisesRegex(BackendUnavailableError, "stand-in"):
            transformers_fa2.flash_attn_func(q, q, q, backend="flash_attn")
        with mock.patch.object(torch.version, "hip", "7.0"):
            self.assertIn("stand-in", flash_attn_obstacle(torch.device("cuda"), torch.float16))
