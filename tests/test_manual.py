"""The code blocks of the README and the manual."""

import contextlib
import re
import shlex
import tempfile
import unittest
from pathlib import Path

import typer
from parameterized import parameterized

from tests.testing_utils import require_hub
from transformers_fa2.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text("utf-8") for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"))}


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


class ManualTest(unittest.TestCase):
    @parameterized.expand(sorted(name for name, text in PAGES.items() if blocks("python", text)))
    @require_hub
    def test_python_runs(self, name):
        """A page's blocks run one after the other, as a reader would try them."""
        names = {}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for block in blocks("python", PAGES[name]):
                exec(block, names)
        self.assertGreater(len(names), 1)

    def test_commands_have_the_options_that_are_shown(self):
        text = "\n".join(PAGES.values())
        lines = "".join(blocks("bash", text)).replace("\\\n", "").splitlines() + re.findall(r"(?m)^- `(.*)`$", text)
        commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("transformers-fa2 ")]
        self.assertGreater(len(commands), 10)
        for arguments in commands:
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            self.assertIs(command.make_context("transformers-fa2", arguments).command, command)

    def test_make_has_the_targets_that_are_named(self):
        named = set(re.findall(r"(?m)(?:^|`)make ([a-z-]+)", "\n".join(PAGES.values())))
        targets = set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text("utf-8")))
        self.assertEqual(named, targets)
