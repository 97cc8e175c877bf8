"""Every small step can be a graph. Without a GPU the graphs are simulated."""

import unittest
from unittest import mock

import torch
from parameterized import parameterized
from transformers import AutoModelForSequenceClassification, DynamicCache

from tests.mixins.checks import ChecksMixin
from tests.model_tester import Models, alone, random_ids, tensor
from tests.testing_utils import ON_GPU, require_gpu, require_triton
from tests.training.common import TESTERS
from transformers_fa2 import FlashCache
from transformers_fa2.cli.bench import timed_generation
from transformers_fa2.compat import CACHE
from transformers_fa2.ops.kvcache import CacheReader
from transformers_fa2.runtime import cuda_graphs
from transformers_fa2.runtime.cuda_graphs import graphs_of
from transformers_fa2.runtime.head import Head
from transformers_fa2.runtime.model_runner import ModelRunner

# These have other rows and lengths, and yet fall into the same bucket of 4 rows and 16 tokens.
MASKS = (
    [[1, 1, 1, 1], [0, 1, 1, 1], [1, 0, 1, 1]],
    [[1, 1, 1], [1, 1, 1], [1, 1, 1], [1, 1, 0]],
    [[0] * 9 + [1], [1] * 10, [0] * 10, [0, 1, 1] + [0] * 7],
)


@require_triton
class SmallStepsTest(ChecksMixin, unittest.TestCase):
    backend, dtype, tester = "triton", torch.float16, TESTERS["llama"]

    def setUp(self):
        if not ON_GPU:
            from tests.simulated_graphs import simulated_graphs

            self.enterContext(simulated_graphs())
        self.enterContext(torch.no_grad())
        spy = mock.patch.object(ModelRunner, "_fused", autospec=True, side_effect=ModelRunner._fused)
        self.from_python = self.enterContext(spy)

    def models(self, *args, **changes):
        return super().models(*args, **{"num_hidden_layers": 2 if ON_GPU else 1} | changes)

    def test_scoring_is_captured_the_second_time_and_replayed_for_other_batches(self):
        models, held = self.models(), []
        for mask in MASKS:
            self.assertIsNone(self.check_batch(models, mask, {"attention_mask": mask}, use_cache=False).get(CACHE))
            held.append(len(graphs_of(models.ours.model)))
        self.assertEqual((held, self.from_python.call_count), ([0, 1, 1], 2))

    def test_a_result_does_not_depend_on_whether_it_was_replayed_and_is_never_overwritten(self):
        decoder = self.models().ours.model
        results = [decoder(random_ids(1, 5, seed), use_cache=False)[0] for seed in (0, 0, 1)]
        self.assertTrue(torch.equal(results[0], results[1]))
        self.assertFalse(torch.equal(results[1], results[2]))

    @parameterized.expand([("llama", {}), ("mistral", {"sliding_window": 3})])
    def test_scoring_returns_the_stock_cache_that_a_loop_can_continue(self, family, changes):
        self.tester = TESTERS[family]
        models, mask, input_ids = self.models(**changes), tensor([[1] * 6, [0, 0, 1, 1, 1, 1]]), random_ids(2, 6)
        first = models.ours(input_ids[:, :5], attention_mask=mask[:, :5])
        self.assertEqual((type(first[CACHE]), self.from_python.call_count), (DynamicCache, 1))
        second = models.ours(input_ids[:, 5:], attention_mask=mask, **{CACHE: first[CACHE]})
        logits = torch.cat((first.logits, second.logits), dim=1)
        models.assert_matches(logits[mask > 0], lambda m: alone(m, input_ids, mask))

    def test_a_reward_model_pools_the_last_real_token(self):
        models, mask = self.models(AutoModelForSequenceClassification), tensor([[1, 1, 1], [1, 1, 0]])
        models.assert_same_as_stock(lambda m: m(random_ids(2, 3) * mask, attention_mask=mask).logits)
        self.assertEqual(self.from_python.call_count, 1)

    def test_a_pass_that_returns_no_cache_needs_the_pages_of_one_layer(self):
        self.check_batch(self.models(num_hidden_layers=2), [[1, 1]], {}, use_cache=False)
        self.assertEqual(len(set(self.from_python.call_args.args[0].cache.pools)), 1)

    def test_a_replica_of_data_parallel_runs_on_the_stock_layers(self):
        decoder = self.models().ours.model
        decoder._replicate_for_data_parallel()(random_ids(1, 1))
        self.from_python.assert_not_called()

    def test_a_change_to_the_model_between_two_passes_is_seen(self):
        models = self.models()
        for _ in range(2):
            models.ours(random_ids(1, 2))
        for model in models:
            model.model.layers[0].self_attn.scaling = 0.02
        models.assert_same_as_stock(lambda m: m(random_ids(1, 2)).logits)

    def test_the_head_is_in_the_graph_of_a_decode_step_and_a_new_one_is_seen(self):
        models = self.models()
        with mock.patch.object(Head, "__call__", autospec=True, side_effect=Head.__call__) as from_python:
            self.check_generation(models, [[1]], 4)
        self.assertEqual(from_python.call_count, 2)
        for model in models:
            model.lm_head.weight.data = model.lm_head.weight.roll(1)
        self.check_generation(models, [[1]], 2)

    def test_the_dropout_of_lora_is_new_for_each_row_and_replay_and_ends_with_training(self):
        models = Models.of(self.lora_model(lora_dropout=0.5, layers_to_transform=[1]), self.backend, self.dtype)
        decoder, input_ids = models.ours.train().get_decoder(), random_ids(1, 1).repeat(2, 1)

        def prefilled(seed):
            torch.manual_seed(seed)
            return decoder(input_ids, **{CACHE: FlashCache(decoder.config)})[0]

        first, other, again = map(prefilled, (0, 1, 0))
        self.assertEqual((len(graphs_of(decoder)), self.from_python.call_count), (1, 2))
        self.assertEqual(
            [torch.equal(first, other), torch.equal(first, again), torch.equal(*first)], [False, True, False]
        )
        decoder(input_ids)
        self.assertEqual(self.from_python.call_count, 2, "a pass without a cache must draw torch's own masks")
        models.ours.eval()
        models.assert_matches(prefilled(0), lambda m: m.get_decoder()(input_ids)[0])

    def test_the_warm_up_of_the_benchmark_captures_the_graph_that_it_then_times(self):
        model, case, contender = (
            self.models().ours,
            timed_generation.Case(1, 2, 3),
            timed_generation.Contender("ours", flash=True),
        )
        timed_generation._run(model, case, contender, stop_early=True)
        self.from_python.reset_mock()
        timed_generation._run(model, case, contender)
        self.assertEqual([call.args[1].num_tokens for call in self.from_python.call_args_list], [2])  # the prefill

    def test_a_loop_over_a_flash_cache_replays_its_turns_and_its_steps(self):
        models = self.models()
        mask = [[1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1]]
        self.check_steps(models, mask, [3, 3, 3, 1, 1, 1], FlashCache(models.ours.config))
        self.assertEqual((len(graphs_of(models.ours.model)), self.from_python.call_count), (2, 4))

    def test_a_prompt_that_a_window_does_not_store_whole_runs_from_python(self):
        self.tester = TESTERS["mistral"]
        models = self.models(sliding_window=2)
        with mock.patch.object(ModelRunner, "_replay") as replay:
            self.check_steps(models, [[1] * 131], [131], FlashCache(models.ours.config))
        replay.assert_not_called()

    def test_the_graphs_are_bounded_and_an_evicted_shape_must_be_seen_twice_again(self):
        decoder, held = self.models().ours.model, []
        self.enterContext(mock.patch.object(cuda_graphs, "MAX_GRAPHS", 1))
        with mock.patch.object(
            cuda_graphs.Arena, "capture", autospec=True, side_effect=cuda_graphs.Arena.capture
        ) as it:
            for length in (1, 1, 2, 2, 1):
                decoder(random_ids(1, length), use_cache=False)
                held.append((it.call_count, len(graphs_of(decoder))))
        self.assertEqual(held, [(0, 0), (1, 1), (1, 1), (2, 1), (2, 1)])

    def test_a_shape_whose_captures_keep_failing_is_left_alone(self):
        decoder = self.models().ours.model
        with mock.patch.object(cuda_graphs.Arena, "capture", side_effect=RuntimeError) as capture:
            results = [decoder(random_ids(1, 1), use_cache=False)[0] for _ in range(5)]
        self.assertEqual(capture.call_count, 3)
        self.assertTrue(all(torch.equal(result, results[0]) for result in results))

    @parameterized.expand([("left", [0, 0, 1, 1, 1, 1], 2), ("hole", [1, 0, 1, 1, 1, 1], 0)])
    def test_a_loop_over_a_stock_cache_takes_the_decode_kernel(self, _, second_row, steps):
        self.tester = TESTERS["mistral"]
        models = self.models(sliding_window=3)
        with mock.patch.object(CacheReader, "attend", autospec=True, side_effect=CacheReader.attend) as decode:
            self.check_steps(models, [[1] * 6, second_row], [3, 1, 2], DynamicCache())
        self.assertEqual(decode.call_count, steps * models.ours.config.num_hidden_layers)

    @require_gpu
    def test_the_callers_own_capture_gets_plain_kernels(self):
        model, input_ids, graph = self.models().ours, random_ids(1, 5), torch.cuda.CUDAGraph()
        with torch.enable_grad():  # this compiles the kernels of stock's layer loop
            model(input_ids, use_cache=False)
        with torch.cuda.graph(graph):
            logits = model(input_ids, use_cache=False).logits
        input_ids.copy_(random_ids(1, 5, seed=1))
        graph.replay()
        self.models().assert_matches(logits, lambda m: m(input_ids).logits)

    @require_gpu
    def test_guessed_tokens_after_a_long_prompt_are_checked_by_a_graph(self):
        models = self.models(max_position_embeddings=4096)
        self.check_steps(models, [[1] * 3024], [3000, 6, 6, 6, 6], FlashCache(models.ours.config))
        self.assertEqual(len(graphs_of(models.ours.model)), 1)
