"""The commands, on a tiny model in a folder."""

import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from parameterized import parameterized
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from typer.testing import CliRunner

from tests.model_tester import VOCAB_SIZE, tensor
from tests.models.persimmon import test_modeling_persimmon
from tests.testing_utils import ON_GPU
from transformers_fa2.cli import app
from transformers_fa2.cli.bench.architectures import CASES, Case
from transformers_fa2.cli.prompts import Format, parse_prompts

PROMPTS = ["w5 w6 w7 w8", "w9"]


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)


class TinyModelFolder:
    @classmethod
    def setUpClass(cls):
        """Like Persimmon's own, the tokenizer has neither a pad nor an eos token, and drops a leading space."""
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.model = test_modeling_persimmon.PersimmonModelTester().eager_model(pad_token_id=None)
        cls.model.save_pretrained(cls.folder)
        words = Tokenizer(models.WordLevel({f"▁w{index}": index for index in range(VOCAB_SIZE)}, unk_token="▁w0"))
        words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        check = "{% if messages[0].role == 'x' %}{{ raise_exception('no such role') }}{% endif %}"
        template = check + "{% for turn in messages %}w3 {{ turn.content }} {% endfor %}w4"
        PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(cls.folder)

    def assert_one_line(self, result, message):
        self.assertEqual((result.exit_code, result.stdout, len(result.stderr.splitlines())), (1, "", 1), result.stderr)
        self.assertIn(message, result.stderr)


class CommandTest(TinyModelFolder, unittest.TestCase):
    def generate(self, *arguments, stdin=None):
        return run("generate", self.folder, "--max-new-tokens", 3, "--dtype", "float32", *arguments, stdin=stdin)

    def completion(self, prompt):
        tokens = self.model.generate(tensor([[int(word[1:]) for word in prompt.split()]]), max_new_tokens=3)
        return "".join(f" w{token}" for token in tokens[0, -3:].tolist())

    def test_arguments_standard_input_and_files_agree(self):
        (self.folder / "prompts.txt").write_text("\n".join(PROMPTS))
        (self.folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS))
        for result in (
            self.generate(*PROMPTS),
            self.generate("--batch-size", 1, stdin="\n".join(PROMPTS)),
            self.generate("--file", self.folder / "prompts.txt"),
            self.generate("--file", self.folder / "prompts.jsonl"),
        ):
            self.assertEqual(result.stdout, "".join(f"{prompt}{self.completion(prompt)}\n\n" for prompt in PROMPTS))

    def test_a_single_prompt_streams_and_is_reported(self):
        result = self.generate(PROMPTS[0])
        self.assertEqual(result.stdout, f"{PROMPTS[0]}{self.completion(PROMPTS[0])}\n")
        pattern = (
            r"tokens/s \(3 in.*\nfirst token: \d+ ms\n.*allocated.*peak.*available\ngraphs: 0; compiling.*capturing"
        )
        self.assertRegex(result.stderr, pattern)

    def test_half_precision_reports_its_graph(self):
        self.assertIn(f"graphs: {int(ON_GPU)};", self.generate("w5", "--dtype", "bfloat16").stderr)

    def test_chat_and_json_lines(self):
        lines = '"w9"\n{"messages": [{"role": "user", "content": "w9"}]}'
        result = self.generate("--chat", "--jsonl", "--input-format", "jsonl", stdin=lines)
        records = [json.loads(line) for line in result.stdout.splitlines()]
        expected = {"completion": self.completion("w3 w9 w4"), "prompt_tokens": 3, "new_tokens": 3}
        prompts = "w9", [{"role": "user", "content": "w9"}]
        self.assertEqual(records, [{"prompt": prompt, **expected} for prompt in prompts])

    def test_sampling_follows_the_seed(self):
        first, again, other = (self.generate("w5", "--temperature", 5, "--seed", seed).stdout for seed in (1, 1, 2))
        self.assertEqual((first == again, first == other), (True, False))

    def test_bad_input(self):
        self.assert_one_line(self.generate("--file", self.folder / "missing.txt"), "missing.txt")
        self.assert_one_line(self.generate("--input-format", "jsonl", stdin='"w5"\n{w6'), "line 2: not JSON")
        self.assert_one_line(self.generate(stdin="\n"), "holds no prompt")
        self.assert_one_line(self.generate("w5", ""), "prompt 2 is empty")
        self.assert_one_line(self.generate("--input-format", "jsonl", stdin='"\\ud83d"'), "prompt 1: 'utf-8' codec")
        self.assert_one_line(
            self.generate("--input-format", "jsonl", stdin='[{"role": "x", "content": ""}]'), "no such role"
        )
        self.assert_one_line(self.generate("w5 " * 300), "limit is 256")
        self.assert_one_line(self.generate("w5 " * 10**6), "has over 2731 tokens")
        self.assert_one_line(self.generate("w5", "--device", "nowhere"), "cannot use the device")
        self.assert_one_line(run("bench", "generate", "--case", "nothing"), "unknown case nothing")

    def test_numbers_out_of_range(self):
        for option, value in (
            ("--seed", 2**70),
            ("--temperature", 1e-40),
            ("--temperature", "nan"),
            ("--top-p", "nan"),
        ):
            self.assert_one_line(self.generate("w5", option, value), f"{option} must")

    @parameterized.expand(
        [
            ({"num_return_sequences": 2, "do_sample": True},),
            ({"num_return_sequences": 2, "num_beams": 2},),
            ({"return_dict_in_generate": True},),
            ({"prompt_lookup_num_tokens": 2},),
        ]
    )
    def test_each_prompt_gets_its_own_completion_whatever_the_checkpoint_asks_for(self, settings):
        folder = shutil.copytree(self.folder, Path(self.enterContext(tempfile.TemporaryDirectory()), "model"))
        (folder / "generation_config.json").write_text(json.dumps(settings))
        result = run("generate", folder, "--max-new-tokens", 3, "--dtype", "float32", *PROMPTS)
        self.assertEqual(result.stdout, "".join(f"{prompt}{self.completion(prompt)}\n\n" for prompt in PROMPTS))

    def test_a_checkpoints_stop_string_ends_only_its_own_row(self):
        folder = shutil.copytree(self.folder, Path(self.enterContext(tempfile.TemporaryDirectory()), "model"))
        stop, other = (self.completion(prompt) for prompt in PROMPTS)
        stop = stop.split()[0]
        (folder / "generation_config.json").write_text(json.dumps({"stop_strings": [stop]}))
        words = Tokenizer.from_file(str(folder / "tokenizer.json"))
        words.add_tokens(["abcdef"])  # transformers decodes each token behind this text
        words.save(str(folder / "tokenizer.json"))
        result = run("generate", folder, "--max-new-tokens", 3, "--dtype", "float32", *PROMPTS)
        self.assertEqual(result.stdout, f"{PROMPTS[0]} {stop}\n\n{PROMPTS[1]}{other}\n\n")

    @parameterized.expand([("generate",), ("env",)])
    def test_a_failed_write_to_standard_output(self, command):
        arguments = [command, self.folder, "w5", "--device", "cpu"] if command == "generate" else [command]
        with open(__file__) as unwritable:
            result = subprocess.run(
                [sys.executable, "-m", "transformers_fa2", *arguments],
                stdout=unwritable,
                stderr=subprocess.PIPE,
                text=True,
            )
        self.assertEqual((result.returncode, len(result.stderr.splitlines())), (1, 1), result.stderr)
        self.assertIn("Bad file descriptor", result.stderr)

    @parameterized.expand([("forward",), ("generate",), ("finetune",)])
    def test_no_benchmark_writes_over_its_model(self, benchmark):
        folder = shutil.copytree(self.folder, Path(self.enterContext(tempfile.TemporaryDirectory()), "model"))
        sizes = ("--case", "ragged") if benchmark == "generate" else ("--length", 3)
        result = run("bench", benchmark, "--model", folder, *sizes, "--json", folder / "config.json")
        self.assert_one_line(result, "would replace the input")
        self.assertEqual((folder / "config.json").read_bytes(), (self.folder / "config.json").read_bytes())

    def test_bad_model(self):
        other = self.folder / "other"
        self.assert_one_line(run("generate", other, "w5"), "cannot load")
        AutoConfig.for_model("gpt2").save_pretrained(other)
        self.assert_one_line(run("generate", other, "w5"), "is a gpt2 model")
        self.model.config.save_pretrained(other)
        (other / "model.safetensors").write_bytes((self.folder / "model.safetensors").read_bytes()[:5000])
        self.assert_one_line(run("generate", other, "w5"), "cannot load")

    def test_env(self):
        self.assertRegex(
            run("env").stdout, r"(?s)transformers: 5\..*device: .*auto: runs.*torch: runs torch.*flash_attn"
        )

    def test_benchmarks_write_their_tables(self):
        path = self.folder / "results.json"
        run("bench", "forward", "--model", self.folder, "--length", 9, "--length", 3, "--repeats", 1, "--json", path)
        padded, unpadded = next(iter(json.loads(path.read_text())["tables"].values()))
        self.assertEqual((padded["real tokens"], unpadded["real tokens"]), (12, 18))
        self.assertAlmostEqual(padded["speed-up"], padded["sdpa, ms"] / padded["ours, ms"])
        run("bench", "generate", "--model", self.folder, "--case", "ragged", "--json", path)
        (rows,) = json.loads(path.read_text())["tables"].values()
        self.assertEqual([(row["contender"], row["step, ms"] > 0) for row in rows], [("ours", True), ("sdpa", True)])

    def test_the_benchmark_of_other_architectures(self):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        tiny, path = Case("bert", 2, 16, is_ragged=True, checkpoints=True, settings=sizes), self.folder / "results.json"
        with mock.patch.dict(CASES, tiny=tiny):
            run("bench", "architectures", "--case", "tiny", "--json", path)
        (rows,) = json.loads(path.read_text())["tables"].values()
        self.assertEqual(len(rows), 3)
        for row in rows:
            self.assertAlmostEqual(row["speed-up"], row["sdpa, ms"] / row["ours, ms"])
        self.assert_one_line(run("bench", "architectures", "--case", "tiny"), "unknown case tiny")


class PromptFileTest(unittest.TestCase):
    prompts = ["Grüße,\u2028世界", " [bold]two"]

    @parameterized.expand([("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n \n", ""), ("", "\r", "\r\r")])
    def test_as_people_save_it(self, start, between, end):
        for name, lines in (
            ("a.txt", self.prompts),
            ("a.JSONL", [json.dumps({"text": text}, ensure_ascii=False) for text in self.prompts]),
        ):
            self.assertEqual(
                parse_prompts((start + between.join(lines) + end).encode(), name, Format.auto), self.prompts
            )

    @parameterized.expand(
        [
            (b'"a"\n"caf\xe9"', "line 2: not UTF-8"),
            ('"a"'.encode("utf-16"), "line 1: not UTF-8"),
            ('"a"'.encode("utf-16-le"), "line 1: holds a NUL"),
            (b'\n{"question": "a"}', "line 2: expected"),
            (b'{"prompt": 3}', "line 1: expected"),
            (b'{"messages": ["a"]}', "line 1: expected"),
        ]
    )
    def test_bad_file(self, data, message):
        with self.assertRaisesRegex(ValueError, f"a.jsonl, {message}"):
            parse_prompts(data, "a.jsonl", Format.auto)
