"""`transformers-fa2 quantize`, and `--fp8` of the other commands."""

import contextlib
import itertools
import json
import math
import shutil
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.cli.test_cli import TinyModelFolder, run
from tests.fp8.test_experts_and_vision import multimodal_gemma
from tests.model_tester import random_ids
from tests.models.granite import test_modeling_granite
from tests.testing_utils import DEVICE
from transformers_fa2 import fp8

LINES = [" ".join(f"w{token}" for token in row) for row in random_ids(12, 10).tolist()]


class QuantizeTest(TinyModelFolder, unittest.TestCase):
    def setUp(self):
        self.work = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.text, self.output = self.work / "text.txt", self.work / "out"
        self.text.write_text("\n".join(LINES) + "\n")

    def quantize(self, *arguments, text=None, model=None):
        files = "--calibration", text or self.text, "--output", self.output
        return run("quantize", model or self.folder, *files, "--dtype", "float32", *arguments)

    def names(self):
        return sorted(path.name for path in self.work.iterdir())

    @torch.no_grad()
    def test_it_calibrates_on_the_start_and_reports_on_the_rest(self):
        self.quantize("--calibration-tokens", 30, "--evaluation-tokens", 50, "--json", self.work / "report.json")
        ((before, after),) = json.loads((self.work / "report.json").read_text())["tables"].values()
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.output)
        tokens = tokenizer(self.text.read_text(), return_tensors="pt").input_ids.to(DEVICE)
        saved = AutoModelForCausalLM.from_pretrained(self.output, attn_implementation="flash_attention_2").to(DEVICE)
        keys = fp8.measure(self.model, [{"input_ids": tokens[:, :30]}])["layers.1.self_attn.keys"]
        self.assertAlmostEqual(saved.model.layers[1].self_attn.k_scale.item() * 448 / keys, 1, delta=2**-8)
        unseen = tokens[:, 30:80]
        outputs = [model(unseen, labels=unseen) for model in (self.model, saved)]
        for row, output in zip((before, after), outputs, strict=True):
            self.assertEqual(row["tokens"], 49)
            self.assertAlmostEqual(math.log(row["perplexity"]), output.loss.item(), delta=1e-3)
        exact, rounded = (output.logits[0, :-1].log_softmax(-1) for output in outputs)
        divergence = F.kl_div(rounded, exact, reduction="batchmean", log_target=True).item()
        self.assertAlmostEqual(after["KL divergence"] / divergence, 1, delta=0.05)

    def saved_with_the_tokenizer(self, model):
        model.save_pretrained(folder := self.work / "model")
        PreTrainedTokenizerFast.from_pretrained(self.folder).save_pretrained(folder)
        return folder

    @torch.no_grad()
    def test_the_report_accounts_for_a_head_that_scales_its_logits(self):
        model = test_modeling_granite.GraniteModelTester().eager_model()
        sizes = "--calibration-tokens", 30, "--evaluation-tokens", 50
        self.quantize(*sizes, "--json", self.work / "report.json", model=self.saved_with_the_tokenizer(model))
        ((before, _),) = json.loads((self.work / "report.json").read_text())["tables"].values()
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.output)
        unseen = tokenizer(self.text.read_text(), return_tensors="pt").input_ids[:, 30:80].to(DEVICE)
        self.assertAlmostEqual(math.log(before["perplexity"]), model(unseen, labels=unseen).loss.item(), delta=1e-3)

    def test_a_multimodal_model_keeps_its_processor_and_generates(self):
        folder = self.saved_with_the_tokenizer(multimodal_gemma())
        (folder / "processor_config.json").write_text(settings := '{"image_seq_length": 4}')
        self.assertEqual(self.quantize(model=folder).exit_code, 0)
        self.assertEqual((self.output / "processor_config.json").read_text(), settings)
        saved = AutoModelForCausalLM.from_pretrained(self.output, attn_implementation="flash_attention_2").to(DEVICE)
        self.assertTrue(fp8.is_quantized(saved.model.language_model))
        tokens = saved.generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=3)[0].tolist()
        result = run("generate", self.output, "w5 w6", "--max-new-tokens", 3, "--dtype", "float32")
        self.assertEqual(result.stdout.split(), [f"w{token}" for token in tokens])

    def test_a_file_as_people_save_it_gives_the_same_checkpoint(self):
        expected = self.quantize().stdout, (self.output / "model.safetensors").read_bytes()
        (self.work / "a.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(LINES)).encode())
        (self.work / "a.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
        for name in ("a.txt", "a.jsonl"):
            result = self.quantize("--overwrite", text=self.work / name)
            self.assertEqual((result.stdout, (self.output / "model.safetensors").read_bytes()), expected)

    def test_bad_input_writes_nothing(self):
        for content, message in (("\n \n", "text.txt holds no text"), ("w5", "too few")):
            self.text.write_text(content)
            self.assert_one_line(self.quantize(), message)
        self.assert_one_line(self.quantize(text=self.work / "missing.txt"), "missing.txt")
        self.assert_one_line(self.quantize(model=self.work / "nothing"), "cannot load")
        self.assertEqual(self.names(), ["text.txt"])

    def test_it_replaces_only_a_checkpoint_and_only_when_asked(self):
        self.output.mkdir()
        (notes := self.output / "notes.txt").write_text("w5 w6 w7 w8")
        self.assert_one_line(self.quantize(), "pass --overwrite")
        (self.output / "config.json").write_text('{"port": 1}')
        self.assert_one_line(self.quantize("--overwrite"), "only a checkpoint")
        self.model.save_pretrained(self.output)
        (self.output / ".git").mkdir()
        self.assert_one_line(self.quantize("--overwrite"), "only a checkpoint")
        (self.output / ".git").rmdir()
        self.assert_one_line(self.quantize("--overwrite", model=self.output), "would delete")
        self.assert_one_line(self.quantize("--overwrite", text=notes), "would delete")
        self.assertTrue(notes.exists())
        self.assertEqual((self.quantize("--overwrite").exit_code, notes.exists()), (0, False))
        self.assertEqual(self.names(), ["out", "text.txt"])

    def test_the_report_replaces_no_input_and_no_part_of_the_checkpoint(self):
        model = shutil.copytree(self.folder, self.work / "model")
        (self.work / "symbolic.json").symlink_to(self.text)
        (self.work / "hard.json").hardlink_to(self.text)
        inputs = [self.text, *model.iterdir()]
        before = [path.read_bytes() for path in inputs]
        for report in (self.text, self.work / "symbolic.json", self.work / "hard.json", model / "tokenizer.json"):
            self.assert_one_line(self.quantize("--json", report, model=model), "would replace the input")
        self.assertEqual([path.read_bytes() for path in inputs], before)
        self.assert_one_line(self.quantize("--json", self.output / "config.json"), "the checkpoint needs that path")
        self.assertEqual(self.quantize("--json", self.output / "accuracy.json").exit_code, 0)

    def test_it_does_not_replace_the_folder_that_the_models_links_point_to(self):
        shutil.copytree(self.folder, self.output)
        (links := self.work / "links").mkdir()
        for path in self.output.iterdir():
            (links / path.name).symlink_to(path)
        self.assert_one_line(self.quantize("--overwrite", model=links), "would delete")
        self.assertNotIn("quantization_config", (links / "config.json").read_text())

    def test_a_failed_write_of_the_weights(self):
        with mock.patch("transformers.modeling_utils.safe_save_file", side_effect=SafetensorError("No space left")):
            self.assert_one_line(self.quantize(), "No space left")
        self.assertEqual(self.names(), ["text.txt"])

    def test_it_calibrates_on_the_answers_too(self):
        expected = self.quantize().stdout
        records = ({"prompt": line[:9], "completion": line[9:]} for line in LINES)
        (self.work / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        self.assertEqual(self.quantize("--overwrite", text=self.work / "a.jsonl").stdout, expected)

    def test_an_interrupted_run_leaves_what_was_there(self):
        interrupted = mock.patch.object(PreTrainedTokenizerFast, "save_pretrained", side_effect=KeyboardInterrupt)
        with interrupted:
            self.assertNotEqual(self.quantize().exit_code, 0)
        self.assertEqual(self.names(), ["text.txt"])
        self.quantize()
        before = (self.output / "config.json").read_text()
        with interrupted:
            self.assertNotEqual(self.quantize("--overwrite", "--no-kv-cache").exit_code, 0)
        self.assertEqual(((self.output / "config.json").read_text(), self.names()), (before, ["out", "text.txt"]))

    def test_an_interruption_among_the_last_moves_is_undone(self):
        self.quantize()
        before, rename = {path.name: path.read_bytes() for path in self.output.iterdir()}, Path.rename
        for last in (2, len(before) + 2):
            calls = itertools.count()

            def interrupted(source, target, calls=calls, last=last):
                if next(calls) == last:
                    raise KeyboardInterrupt
                return rename(source, target)

            with mock.patch.object(Path, "rename", interrupted):
                self.assertNotEqual(self.quantize("--overwrite", "--no-kv-cache").exit_code, 0)
            self.assertEqual({path.name: path.read_bytes() for path in self.output.iterdir()}, before)

    def test_into_the_working_directory_with_the_generation_settings(self):
        model = shutil.copytree(self.folder, self.work / "model")
        (model / "generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
        self.output.mkdir()
        with contextlib.chdir(self.output):
            run("quantize", model, "--calibration", self.text, "--output", ".")
            self.assertEqual(json.loads(Path("generation_config.json").read_text())["top_p"], 0.6)

    def test_generate_in_fp8(self):
        model = AutoModelForCausalLM.from_pretrained(self.folder, attn_implementation="flash_attention_2")
        tokens = fp8.quantize(model).to(DEVICE).generate(torch.tensor([[5]], device=DEVICE), max_new_tokens=30)
        expected = " ".join(f"w{token}" for token in tokens[0].tolist()) + "\n"
        model.save_pretrained(self.output)
        PreTrainedTokenizerFast.from_pretrained(self.folder).save_pretrained(self.output)
        settings = "w5", "--max-new-tokens", 30, "--dtype", "float32"
        self.assertNotEqual(run("generate", self.folder, *settings).stdout, expected)
        for arguments in ((self.folder, "--fp8"), (self.output, "--fp8"), (self.output,)):
            self.assertEqual(run("generate", *arguments, *settings).stdout, expected)
        self.assert_one_line(
            run("quantize", self.output, "--calibration", self.text, "--output", self.work / "b"), "already"
        )

    def test_bench_in_fp8(self):
        arguments = "--fp8", "--model", self.folder, "--case", "short", "--peer-tokens", 3
        run("bench", "generate", *arguments, "--json", self.work / "results.json")
        (rows,) = json.loads((self.work / "results.json").read_text())["tables"].values()
        self.assertEqual([row["contender"] for row in rows[1:]], ["ours, FP8", "stock FP8"])
        self.assertGreater(min(row["step, ms"] for row in rows[:2]), 0)
