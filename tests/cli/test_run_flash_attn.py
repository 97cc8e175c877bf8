"""`transformers-fa2 run --provide-flash-attn`."""

import sys
import unittest
import venv

from tests.cli.test_run import RUN, ProgramFolder

OPTION = "--provide-flash-attn"
PROBE = """
    import importlib.metadata, sys
    import flash_attn.bert_padding
    print(flash_attn.__version__, importlib.metadata.version("flash-attn"), "torch" in sys.modules)
"""
# The functions come first, so that transformers is imported from inside an import of `flash_attn`.
PROGRAM = """
    import sys
    from unittest import mock

    from flash_attn import flash_attn_qkvpacked_func

    import torch, transformers_fa2
    from transformers.utils import import_utils

    print(tuple(flash_attn_qkvpacked_func(torch.randn(1, 5, 3, 2, 16)).shape))
    import_utils.is_flash_attn_2_available.cache_clear()  # It has cached its answer for this machine's device.
    with mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True):
        print(import_utils.is_flash_attn_2_available())
    finders = list(sys.meta_path)
    transformers_fa2.provide_flash_attn()
    print(sys.meta_path == finders)
"""


class ProvideOptionTest(ProgramFolder, unittest.TestCase):
    def install_flash_attn(self):
        self.write("flash_attn/__init__.py", "__version__ = '2.0'")
        self.write("flash_attn/bert_padding.py")
        self.write("flash_attn-2.0.dist-info/METADATA", "Name: flash_attn\nVersion: 2.0\n")
        self.write("probe.py", PROBE)

    def test_it_hides_an_installed_flash_attn_only_on_request_and_imports_no_torch(self):
        self.use_the_real_packages()
        self.install_flash_attn()
        self.assertEqual(self.output_of(sys.executable, "probe.py"), "2.0 2.0 False\n")
        self.assertEqual(self.output_of(OPTION, sys.executable, "probe.py"), "2.8.3 2.8.3 False\n")

    def test_it_reaches_child_processes_through_another_run(self):
        self.use_the_real_packages()
        self.install_flash_attn()
        parent = "import subprocess, sys; subprocess.run([sys.executable, 'probe.py'])"
        self.assertEqual(self.output_of(OPTION, *RUN, sys.executable, "-c", parent), "2.8.3 2.8.3 False\n")

    def test_after_the_programs_name_the_option_is_the_programs(self):
        self.assertEqual(self.output_of("echo", OPTION), f"{OPTION}\n")

    def test_a_python_that_lacks_the_package_or_its_hook_keeps_its_own_flash_attn(self):
        self.install_flash_attn()
        venv.create(self.folder / "env", symlinks=True)
        command = OPTION, self.folder / "env/bin/python", "probe.py"
        self.assertEqual(self.output_of(*command), "2.0 2.0 False\n")
        self.write("transformers_fa2/__init__.py")
        result = self.launch(*command)
        self.assertEqual((result.stdout, len(result.stderr.splitlines())), ("2.0 2.0 False\n", 1))
        self.assertIn("cannot provide flash_attn", result.stderr)

    def test_a_program_that_imports_flash_attn_before_transformers(self):
        self.use_the_real_packages()
        result = self.launch(OPTION, sys.executable, self.write("program.py", PROGRAM))
        self.assertEqual(result.stdout.splitlines(), ["(1, 5, 2, 16)", "True", "True"], result.stderr)
        self.assertNotIn("transformers-fa2", result.stderr)
