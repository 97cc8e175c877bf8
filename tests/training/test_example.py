"""examples/finetune.py, as a user starts it."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import peft
import torch
from parameterized import parameterized
from transformers import AutoModelForCausalLM

from tests.testing_utils import require_gpu
from tests.training.common import LOOPBACK, ROWS, TEXTS, saved_model, word_tokenizer

SCRIPT = Path(__file__).parents[2] / "examples/finetune.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]


class ExampleTest(unittest.TestCase):
    @parameterized.expand(
        [
            ("text", [], "data.txt", "\ufeff" + "\r\n\r\n".join(TEXTS)),
            ("torchrun", [*TORCHRUN, "2"], "data.jsonl", "\n".join(json.dumps({"text": text}) for text in TEXTS)),
        ]
    )
    def test_the_adapter_learns_the_text(self, _, launcher, name, content):
        self.check_learning(launcher, name, content, CUDA_VISIBLE_DEVICES="")

    @require_gpu
    def test_with_fsdp(self):
        self.check_learning([*TORCHRUN, "gpu"], "data.txt", "\n".join(TEXTS), "--fsdp")

    def check_learning(self, launcher, name, content, *flags, **variables):
        folder, work = saved_model(self, "persimmon"), Path(self.enterContext(tempfile.TemporaryDirectory()))
        word_tokenizer().save_pretrained(folder)
        (work / name).write_bytes(content.encode())
        options = "--model", folder, "--output", work / "adapter", "--epochs", "4", "--learning-rate", "0.005"
        environment = os.environ | LOOPBACK | variables
        result = subprocess.run(
            [sys.executable, *launcher, SCRIPT, work / name, *options, *flags],
            capture_output=True,
            text=True,
            env=environment,
            timeout=300,
        )
        self.assertEqual(result.returncode, 0, result.stderr)

        model, input_ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor(ROWS[:1])
        before = model(input_ids, labels=input_ids).loss
        after = peft.PeftModel.from_pretrained(model, work / "adapter")(input_ids=input_ids, labels=input_ids).loss
        self.assertLess(after, 0.9 * before)
