"""The cases of `bench generate` for every way to generate, on a tiny model and with fewer tokens."""

import contextlib
import importlib.util
import json
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig

from tests.cli.test_cli import run
from tests.model_tester import tensor
from tests.testing_utils import ON_GPU, require_bitsandbytes, slow
from tests.training.common import TESTERS
from transformers_fa2 import patch
from transformers_fa2.cli.bench import guessed_tokens, measuring, rollouts, timed_calls, ways
from transformers_fa2.cli.bench.geometries import GEOMETRIES, with_bitsandbytes


class BenchGenerateTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = TESTERS["llama"].eager_model(num_hidden_layers=1)
        self.model.save_pretrained(self.folder)
        for module, values in (
            (measuring, {"FEWEST_REPEATS": 1, "MOST_REPEATS": 1}),
            (timed_calls, {"SHORT_CALL_TOKENS": 1, "LONG_CALL_TOKENS": 6, "STEPS_IN_A_TURN": 1}),
            (guessed_tokens, {"LONG_CALL_TOKENS": 12}),
            (rollouts, {"PROMPTS": 2, "COPIES": 2, "PROMPT_TOKENS": 9, "MOST_NEW_TOKENS": 6, "IDS_PER_END_TOKEN": 5}),
            (ways, {"release": lambda: None}),
        ):
            self.enterContext(mock.patch.multiple(module, **values))

    def bench(self, *cases, exit_code=0):
        options = [word for case in cases for word in ("--case", case)]
        result = run("bench", "generate", "--model", self.folder, *options, "--json", self.folder / "out.json")
        self.assertEqual(result.exit_code, exit_code, result.stderr)
        tables = json.loads((self.folder / "out.json").read_text())["tables"]
        return {(row["case"], row.get("rows")): row for rows in tables.values() for row in rows}

    def test_every_case_has_its_figures_and_its_base(self):
        with mock.patch.object(ways, "build_model", wraps=ways.build_model) as build:
            rows = self.bench("ways")
        self.assertEqual(build.call_count, 1)
        self.assertEqual(rows.keys(), {(way.case, way.rows) for way in ways.WAYS if way.case != "grpo"})
        notes = {row["note"] for row in rows.values() if "note" in row}
        self.assertEqual(notes, set() if importlib.util.find_spec("bitsandbytes") else {"needs bitsandbytes"})
        scoring, beams, rollout = rows["scoring", 1], rows["beams", 1], rows["rollouts", None]
        self.assertAlmostEqual(scoring["ours / sdpa"], scoring["ours, ms"] / scoring["sdpa, ms"])
        self.assertAlmostEqual(beams["time / plain"], beams["ms a token"] / rows["step", 1]["step, ms"])
        self.assertEqual(rows["top-p", 64]["plain step, ms"], rows["lora", 64]["plain step, ms"])
        self.assertIn(rollout["new tokens"], range(4, 24))

    @slow
    @unittest.skipUnless(importlib.util.find_spec("trl"), "needs TRL")
    def test_a_grpo_step_beside_sdpa(self):
        (row,) = self.bench("grpo").values()
        self.assertAlmostEqual(row["speed-up"], row["sdpa, s"] / row["ours, s"])
        self.assertIn(row["ours, new tokens"], range(4, 24))
        self.assertIn(row["sdpa, new tokens"], range(4, 24))

    def test_a_lookup_that_guesses_right_fails_its_own_case_only(self):
        with mock.patch.object(guessed_tokens, "_misleading_prompts", return_value=tensor([[1] * 20])):
            rows = self.bench("failing-lookup", "right-draft", exit_code=1)
        self.assertIn("10 of 10 guesses in 2 passes were right", rows["failing-lookup", 1]["note"])
        self.assertNotIn("note", rows["right-draft", 1])

    def test_a_lookup_with_no_guess_and_a_draft_that_guesses_wrong_are_refused(self):
        model, no_match = patch(self.model), tensor([[2, 3, 1]])
        with (
            mock.patch.object(guessed_tokens, "_misleading_prompts", return_value=no_match),
            mock.patch.object(guessed_tokens, "LONG_CALL_TOKENS", 2),
            self.assertRaisesRegex(RuntimeError, "0 of 0 guesses"),
        ):
            guessed_tokens.failing_lookup_step_seconds(model, 1)
        with (
            mock.patch.object(guessed_tokens, "repeating_its_last_token", contextlib.nullcontext),
            self.assertRaisesRegex(RuntimeError, "each pass should have 5 right of 5"),
        ):
            guessed_tokens.right_draft_step_seconds(model, 1)

    def test_a_case_leaves_the_model_as_it_was(self):
        model = patch(TESTERS["llama"].eager_model(num_hidden_layers=1, tie_word_embeddings=True))
        before = {name: weight.data_ptr() for name, weight in model.state_dict().items()}
        guessed_tokens.failing_lookup_step_seconds(model, 1)
        timed_calls.lora_step_seconds(model, 1)
        timed_calls.scoring_seconds(model, 1, flash=False)
        self.assertEqual({name: weight.data_ptr() for name, weight in model.state_dict().items()}, before)
        self.assertEqual(model.config._attn_implementation, "flash_attention_2")

    def test_a_step_is_the_difference_of_two_warm_calls(self):
        calls = []

        def clock(work, device):
            work()
            return 10 + 2 * calls[-1]

        with (
            mock.patch.object(timed_calls, "generate_exactly", lambda model, prompts, count: calls.append(count)),
            mock.patch.object(measuring, "wall_seconds", clock),
        ):
            row = ways.Bench(self.model, bandwidth=1e3, peers=True).plain_step(8)
        self.assertEqual((row["step, ms"], calls), (2000, [1, 1, 1, 1, 6, 6]))
        # A step reads all weights but the embedding, and on average for each row 128 + 69 keys and values.
        weights = sum(weight.nbytes for weight in self.model.parameters()) - self.model.lm_head.weight.nbytes
        cache = 8 * 197 * 2 * self.model.model.layers[0].self_attn.k_proj.out_features * 4
        self.assertAlmostEqual(row["floor, ms"], weights + cache)

    @require_bitsandbytes
    def test_the_quantized_model_keeps_its_attention(self):
        quantized = with_bitsandbytes(patch(self.model), load_in_4bit=True, bnb_4bit_quant_type="nf4")
        self.assertEqual(quantized.config._attn_implementation, "flash_attention_2")
        self.assertEqual(quantized.model.layers[0].mlp.up_proj.weight.quant_state.quant_type, "nf4")
        self.assertEqual(self.model.model.layers[0].mlp.up_proj.weight.dtype, torch.float32)

    def test_a_rollout_counts_up_to_its_first_end_token(self):
        completions = tensor([[3, 5, 0, 0], [0, 0, 0, 0], [1, 2, 3, 4], [1, 2, 3, 5]])
        self.assertEqual(rollouts.count_tokens(completions, [0, 5]), 2 + 1 + 4 + 4)

    def test_the_geometries_are_the_published_ones(self):
        names = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"
        for model, sizes in {
            ways.LARGE: [4096, 32, 32, 8, 128, 14336, 32000],
            ways.MEDIUM: [2048, 16, 32, 8, 64, 8192, 128256],
            ways.SMALL: [576, 30, 9, 3, 64, 1536, 49152],
        }.items():
            config = AutoConfig.for_model(**GEOMETRIES[model])
            self.assertEqual([getattr(config, name) for name in (*names, "intermediate_size", "vocab_size")], sizes)

    @unittest.skipIf(ON_GPU, "needs a machine without a GPU")
    def test_a_cpu_needs_a_model_of_its_own_size(self):
        result = run("bench", "generate", "--case", "beams")
        self.assertEqual(result.exit_code, 1)
        self.assertIn("beams is sized for a GPU", result.stderr)
