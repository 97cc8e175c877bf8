"""How a prefill is cut into chunks, and how batch sizes are bucketed."""

import unittest
from unittest import mock

import numpy as np
import torch

from tests.model_tester import random_ids
from tests.models.llama import test_modeling_llama
from transformers_fa2 import patch
from transformers_fa2.runtime import prefill_plan
from transformers_fa2.runtime.model_runner import ModelRunner
from transformers_fa2.runtime.step_sizes import bucket


class RunnerTest(unittest.TestCase):
    def test_rows_stay_whole_while_they_fit(self):
        counts = np.array([9000, 0, 7000, 1000, 32_000, 40_000])
        expected = [
            [9000, 0, 7000, 0, 0, 0],
            [0, 0, 0, 1000, 0, 0],
            [0] * 4 + [32_000, 0],
            [0] * 5 + [32_768],
            [0] * 5 + [7232],
        ]
        self.assertEqual([chunk.tolist() for chunk in prefill_plan.chunks(counts, None)], expected)

    def test_chunks_cover_every_token_once(self):
        numbers = np.random.default_rng(0)
        for _ in range(100):
            counts, limit = numbers.integers(0, 30, 5) * numbers.integers(0, 2, 5), int(numbers.integers(1, 40))
            chunks = np.array(list(prefill_plan.chunks(counts, limit))).reshape(-1, 5)
            self.assertEqual(chunks.sum(0).tolist(), counts.tolist())
            self.assertTrue(all(0 < chunk.sum() <= limit for chunk in chunks))

    def test_a_wide_prefill_computes_one_row_of_logits_for_each_prompt(self):
        model = patch(test_modeling_llama.LlamaModelTester().eager_model())
        shapes = []
        model.lm_head.register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape))
        with (
            mock.patch.object(prefill_plan, "CHUNK_TOKENS", 20),
            mock.patch.object(ModelRunner, "step", autospec=True, side_effect=ModelRunner.step) as run_layers,
        ):
            model.generate(random_ids(5, 10), max_new_tokens=1)
        self.assertEqual([len(call.args[1]) for call in run_layers.call_args_list], [20, 20, 10])
        self.assertEqual(shapes, [torch.Size([5, 1, 64])])

    def test_buckets(self):
        self.assertEqual(
            [bucket(rows) for rows in (1, 2, 3, 7, 9, 17, 33, 120, 257, 896)], [1, 2, 4, 8, 16, 32, 48, 128, 288, 896]
        )
