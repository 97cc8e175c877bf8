"""`transformers-fa2 run`: what it passes on to the program, and when it activates the package."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import unittest
import venv
from pathlib import Path

from parameterized import parameterized

from transformers_fa2.cli.run import BOOTSTRAP_FOLDER

SOURCE_FOLDER = BOOTSTRAP_FOLDER.parents[2]
# The real entry point spends seconds on importing torch, so most tests load the command's file on its own.
LAUNCHER = f"""
import runpy, typer
names = runpy.run_path({str(BOOTSTRAP_FOLDER.with_name("run.py"))!r})
app = typer.Typer()
app.command(context_settings=names["RUN_SETTINGS"])(names["run"])
app()
"""
RUN = [sys.executable, "-c", LAUNCHER]


class ProgramFolder:
    """Gives each test a folder, which is the working directory of its programs and is on their PYTHONPATH."""

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = {**os.environ, "PYTHONPATH": str(self.folder)}

    def use_the_real_packages(self):
        """The suite's own PYTHONPATH may select another release of a dependency, so it is kept."""
        entries = str(self.folder), str(SOURCE_FOLDER), os.environ.get("PYTHONPATH")
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def launch(self, *command, launcher=RUN, **options):
        options = {"env": self.environment, "cwd": self.folder, "timeout": 300, **options}
        return subprocess.run([*launcher, *map(str, command)], capture_output=True, text=True, **options)

    def output_of(self, *command, **options):
        result = self.launch(*command, **options)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout


class ProcessTest(ProgramFolder, unittest.TestCase):
    def test_the_real_command_passes_on_arguments_input_and_exit_status(self):
        self.use_the_real_packages()
        arguments = ["--help", "--", "two words", "", "*", "--", "-x"]
        program = "import json, sys; print(json.dumps([sys.argv[1:], input()])); sys.exit(7)"
        launcher = [sys.executable, "-m", "transformers_fa2", "run"]
        result = self.launch(sys.executable, "-c", program, *arguments, launcher=launcher, input="typed\n")
        self.assertEqual(result.returncode, 7, result.stderr)
        self.assertEqual(json.loads(result.stdout), [arguments, "typed"])

    def test_options_before_the_program_are_our_own(self):
        self.assertIn("COMMAND...", self.output_of("--help"))
        self.assertEqual(self.output_of("--", "echo", "a", "--"), "a --\n")
        self.assertEqual(self.launch().returncode, 2)

    def test_a_signal_reaches_the_program(self):
        command = [*RUN, "sh", "-c", "trap 'exit 9' TERM; echo ready; read line"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            self.assertEqual(process.stdout.readline(), "ready\n")
            process.terminate()
            self.assertEqual(process.wait(60), 9)

    @parameterized.expand([("PIPE",), ("XFSZ",)])
    def test_a_signal_that_python_ignores_ends_the_program(self, name):
        result = self.launch("sh", "-c", f"ulimit -c 0; kill -s {name} $$")
        self.assertEqual(result.returncode, -signal.Signals[f"SIG{name}"])

    @parameterized.expand([("no-such-program", 127), ("./missing", 127), ("", 127), ("./plain", 126), ("./", 126)])
    def test_a_program_that_cannot_start(self, name, status):
        self.write("plain")
        result = self.launch(name, env={**self.environment, "PATH": str(self.folder)})
        self.assertEqual((result.returncode, result.stdout, len(result.stderr.splitlines())), (status, "", 1))
        self.assertIn(f"cannot run {name!r}", result.stderr)

    @parameterized.expand([("", ""), ("a::b", ":a::b"), ("a:/other/transformers_fa2/cli/bootstrap", ":a")])
    def test_the_path_gains_one_folder_even_when_nested(self, before, rest):
        self.environment["PYTHONPATH"] = before
        self.assertEqual(self.output_of(*RUN, "printenv", "PYTHONPATH"), f"{BOOTSTRAP_FOLDER}{rest}\n")


class BootstrapTest(ProgramFolder, unittest.TestCase):
    """Runs in an empty environment, where small files stand in for transformers and the package."""

    def setUp(self):
        super().setUp()
        venv.create(self.folder / "env", symlinks=True)
        self.python = self.folder / "env/bin/python"
        self.write("transformers/__init__.py")
        self.write("transformers/tokenization.py")
        self.write("transformers/modeling_utils.py")
        self.write("transformers/llama.py", "from . import modeling_utils\nclass Model: ...")

    def test_the_users_sitecustomize_runs_once_and_keeps_its_name(self):
        self.write("sitecustomize.py", "import os\nos.environ['STARTS'] = os.environ.get('STARTS', '') + 'x'\nMINE = 1")
        program = "import os, sitecustomize; print(os.environ['STARTS'], sitecustomize.MINE)"
        self.assertEqual(self.output_of("env", "-u", "STARTS", self.python, "-c", program), "x 1\n")

    def test_the_environments_sitecustomize_runs(self):
        (site_packages,) = self.folder.glob("env/lib/*/site-packages")
        self.write(site_packages / "sitecustomize.py", "print('customized')")
        program = self.python, "-c", "import sitecustomize; print(sitecustomize.__file__)"
        # Debian's Python has a `sitecustomize` of its own, which comes before the environment's.
        self.assertEqual(self.output_of(*program), self.launch(*program, launcher=[]).stdout)

    def test_a_broken_sitecustomize_is_reported_as_usual_and_does_not_prevent_activation(self):
        self.write("sitecustomize.py", "import no_such_module")
        self.write("transformers_fa2.py", "print('active')")
        command = self.python, "-c", "import transformers.llama"
        result = self.launch("sh", "-c", 'exec "$@" 2>&1', "sh", *command)
        usual = self.launch(*command, launcher=[]).stderr
        self.assertIn("no_such_module", usual)
        self.assertEqual(result.stdout, f"{usual}active\n")

    def test_a_grandchild_is_activated_once_and_only_by_modeling_code(self):
        self.write("transformers_fa2.py", "from transformers.llama import Model\nprint('active')")
        self.write("child.py", "import transformers.tokenization\nprint('tokenizer')\nimport transformers.llama")
        program = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import child; print(1)'])"
        self.assertEqual(self.output_of(*RUN, self.python, "-c", program), "tokenizer\nactive\n1\n")

    def test_a_module_that_builds_its_model_while_it_is_imported(self):
        self.write("transformers_fa2.py", "print('active')")
        self.write("script.py", "from transformers.llama import Model\nprint('building')")
        self.assertEqual(self.output_of(self.python, "-c", "import script"), "active\nbuilding\n")

    def test_a_failed_import_does_not_prevent_activation(self):
        self.write("transformers_fa2.py", "print('active')")
        self.write("transformers/broken.py", "from . import tokenization\nraise ImportError")
        program = "try: import transformers.broken\nexcept ImportError: import transformers.llama"
        self.assertEqual(self.output_of(self.python, "-c", program), "active\n")

    @parameterized.expand([(None, "No module named 'transformers_fa2'"), ("raise OSError('two\\nlines')", "two lines")])
    def test_an_environment_that_cannot_load_the_package(self, package, reason):
        if package:
            self.write("transformers_fa2.py", package)
        self.assertEqual(self.output_of(self.python, "-c", "import transformers; print('done')"), "done\n")
        result = self.launch(self.python, "-c", "import transformers.llama, transformers.tokenization; print('done')")
        self.assertEqual((result.returncode, result.stdout, len(result.stderr.splitlines())), (0, "done\n", 1))
        self.assertIn(f"not active in {self.python}", result.stderr)
        self.assertIn(reason, result.stderr)


class ImportOrderTest(ProgramFolder, unittest.TestCase):
    # Each statement runs in a fork of one process, so that torch is imported only once.
    PROGRAM = """
        import os, sys
        import torch._dynamo, transformers

        for statement in sys.argv[1:]:
            if os.fork() == 0:
                exec(statement)
                print("transformers_fa2" in sys.modules, flush=True)
                os._exit(0)
            os.wait()
    """

    def test_with_the_real_transformers(self):
        self.use_the_real_packages()
        is_activated_by = {
            "from transformers import AutoTokenizer": False,
            "import transformers.modeling_utils": True,
            "import transformers.models.llama.modeling_llama": True,
            "from transformers import Trainer": True,
            "import peft": True,
            "import transformers_fa2": True,
        }
        result = self.launch(sys.executable, self.write("program.py", self.PROGRAM), *is_activated_by)
        self.assertEqual(result.stdout.split(), list(map(str, is_activated_by.values())), result.stderr)
        self.assertNotIn("not active", result.stderr)
