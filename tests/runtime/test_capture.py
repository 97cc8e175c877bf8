"""A graph owns the memory that it touches, and a capture harms neither its own call nor other threads."""

import gc
import multiprocessing
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from parameterized import parameterized
from transformers import ContinuousBatchingConfig, GenerationConfig

from tests.model_tester import in_type, random_ids
from tests.testing_utils import DEVICE, HAS_TRITON, require_gpu
from tests.training.common import TESTERS
from transformers_fa2 import patch, unpatch
from transformers_fa2.ops.kvcache import reader
from transformers_fa2.runtime.cuda_graphs import graphs_of

if HAS_TRITON:
    from transformers_fa2.runtime.fused_decoder import FusedDecoder

# For 8 rows, cuBLAS splits this model's last product along its inputs, and adds the parts up in its workspace.
WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 1}


def half_model(**changes):
    return patch(in_type(TESTERS["llama"].eager_model(**changes), torch.bfloat16))


def generate(model, rows=8):
    return model.generate(random_ids(rows, 4), max_new_tokens=6).tolist()


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_compiled_graph():
    compiled, x = torch.compile(lambda x: x @ x, backend="cudagraphs"), torch.ones(64, 64, device=DEVICE)
    for _ in range(3):
        compiled(x)


@require_gpu
class CaptureTest(unittest.TestCase):
    def during_captures(self, function, times):
        """Call `function` in the middle of the next captures. Returns the list of its results."""
        run_layers, results = FusedDecoder.__call__, []

        def interrupted(*args):
            hidden = run_layers(*args)
            if torch.cuda.is_current_stream_capturing() and len(results) < times:
                results.append(None)
                results[-1] = function()
            return hidden + 0

        self.enterContext(mock.patch.object(FusedDecoder, "__call__", interrupted))
        return results

    @parameterized.expand([("clear", lambda: torch._C._cuda_clearCublasWorkspaces()), ("compile", run_compiled_graph)])
    def test_graphs_touch_nothing_else_after_torch_frees_the_cublas_workspaces(self, _, free_workspaces):
        first, model = half_model(**WIDE), half_model(**WIDE)
        generate(first)
        del first
        gc.collect()
        expected = generate(model)
        free_workspaces()
        gc.collect()
        torch.cuda.empty_cache()
        canaries = [torch.full((2**25,), 7, dtype=torch.uint8, device=DEVICE) for _ in range(16)]
        self.assertEqual(generate(model), expected)
        self.assertTrue(all((canary == 7).all() for canary in canaries))

    def test_a_capture_frees_no_workspace_that_other_graphs_use(self):
        x, stream = torch.ones(8, 8192, dtype=torch.bfloat16, device=DEVICE), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            x @ x.T

        def held_on_that_stream():
            segments = torch.cuda.memory_snapshot()
            return sum(it["allocated_size"] for it in segments if it["stream"] == stream.cuda_stream)

        before = held_on_that_stream()
        generate(half_model())
        self.assertEqual(held_on_that_stream(), before)
        self.assertGreater(before, 2**20)

    def test_memory_stays_flat_as_graphs_come_and_go(self):
        model, levels = half_model(), []
        for _ in range(48):
            generate(patch(model))
            self.assertEqual(len(graphs_of(model.model)), 1)
            unpatch(model)
            torch.cuda.empty_cache()
            levels.append(torch.cuda.memory_reserved())
        self.assertLessEqual(levels[-1], levels[1])

    def test_a_model_that_is_collected_during_a_capture_of_torch_leaves_it_whole(self):
        models, x, graph = [half_model()], torch.ones(4, device=DEVICE), torch.cuda.CUDAGraph()
        generate(models[0])
        gc.collect()
        with torch.cuda.graph(graph):
            models.clear()
            gc.collect()
            doubled = x * 2
        graph.replay()
        self.assertEqual(doubled.tolist(), [2.0] * 4)

    def test_nothing_is_collected_during_the_captures_of_generate_batch(self):
        model, collects = half_model(), set()
        model.lm_head.register_forward_hook(
            lambda *_: collects.add(gc.isenabled()) if torch.cuda.is_current_stream_capturing() else None
        )
        settings = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8, use_cuda_graph=True)
        model.generate_batch([[3, 4, 5]], GenerationConfig(max_new_tokens=3, eos_token_id=-1), settings)
        self.assertEqual((collects, gc.isenabled()), ({False}, True))

    def test_a_sync_in_another_thread_costs_one_step_from_python(self):
        def synchronize():
            with self.assertRaisesRegex(RuntimeError, "captur"):  # CUDA refuses it, and breaks the capture
                torch.cuda.synchronize()

        expected, model = generate(half_model()), half_model()
        calls = self.during_captures(lambda: in_another_thread(synchronize), times=1)
        self.assertEqual((generate(model), len(calls), len(graphs_of(model.model))), (expected, 1, 1))
        self.assertEqual(generate(model, 2), generate(half_model(), 2))

    def test_captures_that_keep_failing_are_given_up_and_logged(self):
        expected, model = generate(half_model()), half_model()
        calls = self.during_captures(mock.Mock(side_effect=torch.OutOfMemoryError("no room for the graph")), times=99)
        with self.assertLogs("transformers_fa2", "WARNING") as logs:
            self.assertEqual((generate(model), len(calls), len(graphs_of(model.model))), (expected, 3, 0))
        self.assertRegex("".join(logs.output), "3 captures failed.*no room for the graph.*Leave some GPU memory free")

    def test_another_thread_draws_the_same_random_numbers_during_captures(self):
        models, ones, done = [half_model() for _ in range(8)], torch.ones(64, device=DEVICE), threading.Event()

        def draw():
            return torch.nn.functional.dropout(ones) + torch.multinomial(ones, 1)

        def draw_until_done():
            draws = []
            while not done.is_set():
                draws.append(draw())
            return torch.stack(draws)

        generate(half_model())
        torch.manual_seed(0)
        with ThreadPoolExecutor(1) as pool:
            draws = pool.submit(draw_until_done)
            try:
                for model in models:
                    for rows in (1, 2, 4, 8):
                        generate(model, rows)
            finally:
                done.set()
        torch.manual_seed(0)
        self.assertTrue(torch.equal(draws.result(), torch.stack([draw() for _ in draws.result()])))
        self.assertEqual({len(graphs_of(model.model)) for model in models}, {4})


class ForkTest(unittest.TestCase):
    def test_a_child_generates_though_another_thread_was_in_a_decode_step(self):
        model, input_ids = patch(TESTERS["llama"].eager_model().cpu()), random_ids(1, 4).cpu()
        expected = model.generate(input_ids, max_new_tokens=3)
        upload, is_inside, may_go_on = reader.upload, threading.Event(), threading.Event()

        def paused_upload(*args):
            if not is_inside.is_set():
                is_inside.set()
                may_go_on.wait()
            return upload(*args)

        def child():
            torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork
            assert torch.equal(model.generate(input_ids, max_new_tokens=3), expected)

        with mock.patch.object(reader, "upload", paused_upload), ThreadPoolExecutor(1) as pool:
            pool.submit(model.generate, input_ids, max_new_tokens=3)
            self.assertTrue(is_inside.wait(60))
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            may_go_on.set()
        self.addCleanup(process.kill)
        process.join(30)
        self.assertEqual(process.exitcode, 0)
