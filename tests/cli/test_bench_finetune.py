"""`bench finetune`, on a tiny model in a folder."""

import importlib.util
import json
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch

from tests.cli.test_cli import run
from tests.testing_utils import ON_GPU
from tests.training.common import TESTERS
from transformers_fa2.cli.bench import lora_step


class BenchFinetuneTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        TESTERS["llama"].eager_model().save_pretrained(self.folder)

    def bench(self, *options):
        common = "--model", self.folder, "--length", 9, "--length", 3, "--steps", 2, "--json", self.folder / "out.json"
        return run("bench", "finetune", *common, *options)

    def cells(self, *options):
        result = self.bench(*options)
        self.assertEqual(result.exit_code, 0, result.stderr)
        (rows,) = json.loads((self.folder / "out.json").read_text())["tables"].values()
        self.assertEqual(result.stderr.count(", compile "), len(rows))
        return {(row["base"], row["compile"], row["attention"]): row for row in rows}

    def test_every_cell_does_the_same_work(self):
        cells = self.cells("--compile", "off", "--plot", self.folder / "out.png")
        self.assertEqual(len(cells), 18)
        for (base, _, attention), row in cells.items():
            if attention == "liger" and not (ON_GPU and importlib.util.find_spec("liger_kernel")):
                self.assertIn("needs", row["note"])
            elif base == "bnb-8-bit" and not importlib.util.find_spec("bitsandbytes"):
                self.assertEqual(row["note"], "needs bitsandbytes")
            else:
                self.assertAlmostEqual(row["loss"] / cells[base, "off", "eager"]["loss"], 1, delta=0.02)
                self.assertAlmostEqual(row["real tokens/s"] * row["s a step"], 12)
        self.assertTrue((self.folder / "out.png").read_bytes().startswith(b"\x89PNG"))

    def test_compiled_layers_see_real_tokens(self):
        shapes, compile_ = [], torch.compile

        def backend(graph, inputs):
            shapes.extend(tuple(it.shape) for it in inputs if isinstance(it, torch.Tensor) and it.shape[2:] == (64,))
            return graph

        with mock.patch.object(torch, "compile", lambda layer: compile_(layer, backend=backend)):
            plain, compiled = self.cells("--base", "16-bit", "--attention", "ours").values()
        self.assertEqual(shapes, [(1, 12, 64)])
        self.assertAlmostEqual(compiled["loss"] / plain["loss"], 1, delta=0.01)

    def test_a_cell_that_runs_out_of_memory_says_so_and_the_rest_go_on(self):
        clock, failures = lora_step.wall_seconds, [torch.OutOfMemoryError("full")]

        def fail_once(*arguments):
            if failures:
                raise failures.pop()
            return clock(*arguments)

        with mock.patch.object(lora_step, "wall_seconds", fail_once):
            options = "--base", "fp8", "--compile", "off", "--attention", "eager", "--attention", "ours"
            eager, ours = self.cells(*options, "--budget", 0, "--plot", self.folder / "out.svg").values()
        self.assertEqual((eager["note"], ours["steps"]), ("out of memory", 1))

    def test_bad_arguments_are_refused_before_any_work(self):
        for options, cause in (
            (("--plot", self.folder / "none" / "out.png"), "does not exist"),
            (("--plot", self.folder / "out.txt"), ".png"),
            (("--model", self.folder / "none"), "cannot load"),
        ):
            result = self.bench(*options)
            self.assertEqual((result.exit_code, len(result.stderr.strip().splitlines())), (1, 1))
            self.assertIn(cause, result.stderr)
