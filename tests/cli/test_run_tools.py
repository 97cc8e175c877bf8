"""Other projects' command lines under `transformers-fa2 run`, on a tiny Llama that asks for flash attention."""

import http.client
import importlib.util
import json
import math
import os
import signal
import socket
import subprocess
import sysconfig
import time
import unittest

from transformers.utils import import_utils

from tests.cli.test_run import RUN, ProgramFolder
from tests.training.common import TEXTS, saved_model, word_tokenizer

HAS_SERVING = getattr(import_utils, "is_serve_available", lambda: False)()
# This is the user's own `sitecustomize`. It leaves a file when the package's attention returns, and imports nothing
# that would activate the package.
SPY = """
    import pathlib, sys
    from importlib.machinery import PathFinder

    class Spy:
        def find_spec(self, name, path=None, target=None):
            if name == "transformers_fa2.ops.attention.dispatch":
                spec = PathFinder.find_spec(name, path)
                self.load, spec.loader.exec_module = spec.loader.exec_module, self.exec_module
                return spec

        def exec_module(self, module):
            self.load(module)
            self.real_attend, module.attend = module.attend, self.attend

        def attend(self, *args, **kwargs):
            result = self.real_attend(*args, **kwargs)
            pathlib.Path(__file__).with_name("attended").touch()
            return result

    sys.meta_path.insert(0, Spy())
"""


class ToolTest(ProgramFolder, unittest.TestCase):
    def setUp(self):
        super().setUp()
        self.use_the_real_packages()
        self.environment |= {
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HOME": str(self.folder / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        }
        self.model = saved_model(self, "llama")
        tokenizer = word_tokenizer()
        tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}w4"
        tokenizer.save_pretrained(self.model)
        self.texts = self.write("data/train.jsonl", "\n".join(json.dumps({"text": text}) for text in TEXTS))
        self.write("sitecustomize.py", SPY)

    def assert_attention_ran(self, log):
        self.assertTrue((self.folder / "attended").exists(), log)
        self.assertNotIn("not active", log)

    @unittest.skipUnless(importlib.util.find_spec("lm_eval"), "needs lm-eval")
    def test_lm_eval(self):
        task = {
            "task": "tiny",
            "dataset_path": str(self.texts.parent),
            "test_split": "train",
            "output_type": "loglikelihood",
            "doc_to_text": "text",
            "doc_to_target": " w5",
            "metric_list": [{"metric": "perplexity"}],
        }
        self.write("tasks/tiny.yaml", json.dumps(task))
        result = self.launch(
            *("lm_eval", "--model", "hf", "--device", "cpu", "--tasks", "tasks/tiny.yaml", "--output_path", "scores"),
            *("--model_args", f"pretrained={self.model},attn_implementation=flash_attention_2"),
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assert_attention_ran(result.stderr)
        (scores,) = self.folder.glob("scores/*/results*.json")
        self.assertGreater(json.loads(scores.read_text())["results"]["tiny"]["perplexity,none"], 1)

    @unittest.skipUnless(importlib.util.find_spec("trl"), "needs TRL")
    def test_trl_sft_which_trains_in_a_child_process(self):
        result = self.launch(
            *("trl", "sft", "--model_name_or_path", self.model, "--attn_implementation", "flash_attention_2"),
            *("--dataset_name", self.texts.parent, "--output_dir", "trained", "--report_to", "none"),
            *("--max_steps", 1, "--logging_steps", 1, "--use_cpu", "--bf16", "false"),
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assert_attention_ran(result.stderr)
        state = json.loads((self.folder / "trained/checkpoint-1/trainer_state.json").read_text())
        self.assertTrue(0 < state["log_history"][0]["loss"] < math.inf, state)

    @unittest.skipUnless(HAS_SERVING, "needs transformers' serving extra")
    def test_transformers_serve(self):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        command = ["transformers", "serve", str(self.model), "--attn-implementation", "flash_attention_2"]
        command += ["--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
        log = self.folder / "server.log"
        with log.open("w") as output:
            server = subprocess.Popen([*RUN, *command], env=self.environment, stdout=output, stderr=output)
        self.addCleanup(server.wait)
        self.addCleanup(server.kill)

        deadline = time.monotonic() + 300
        while f"running on http://127.0.0.1:{port}" not in log.read_text():
            self.assertTrue(server.poll() is None and time.monotonic() < deadline, log.read_text())
            time.sleep(0.2)
        request = {"model": str(self.model), "messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 3}
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self.addCleanup(connection.close)
        connection.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
        response = connection.getresponse()
        self.assertEqual(response.status, 200, log.read_text())
        self.assertRegex(json.load(response)["choices"][0]["message"]["content"], r"w\d+")
        self.assert_attention_ran(log.read_text())

        server.terminate()
        # Uvicorn shuts down, and then raises the signal again.
        self.assertEqual(server.wait(60), -signal.SIGTERM, log.read_text())
        self.assertIn("Application shutdown complete", log.read_text())
