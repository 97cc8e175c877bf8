"""What could go stale between two `generate` calls. On a GPU these run with CUDA graphs on."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from parameterized import parameterized

from tests.mixins.adapters import steer
from tests.mixins.checks import DETAILS
from tests.mixins.generation import LEFT, Collector
from tests.model_tester import Models, random_ids
from tests.testing_utils import DEVICE, ON_GPU, require_gpu
from transformers_fa2 import FlashCache, describe, patch
from transformers_fa2.compat import CACHE
from transformers_fa2.layers.spec import Window
from transformers_fa2.ops.attention.backends import sdpa
from transformers_fa2.runtime import cuda_graphs
from transformers_fa2.runtime.cuda_graphs import graphs_of
from transformers_fa2.runtime.model_runner import ModelRunner


def scale_in_place(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)


def replace_weights(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.roll(1)


def move_and_return(model):
    model.cpu()
    scale_in_place(model)
    model.to(DEVICE)


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 0.5)


class GraphTesterMixin:
    def test_generate_with_changing_rows(self):
        models = self.models()
        for rows in (4, 8, 3, 1) if ON_GPU or self.backend == "torch" else (2, 1):
            self.check_generation(models, [[1] * 3] * rows)
        self.check_beams(models, torch.ones_like(random_ids(2, 3)), random_ids(2, 3))
        self.assertEqual(len(graphs_of(models.ours.model)), 4 * self.has_graphs)  # three steps and one prefill
        self.assertEqual("decode as a CUDA graph: on" in describe(models.ours), self.has_graphs)

    @parameterized.expand(
        [(change.__name__, change) for change in (scale_in_place, replace_weights, move_and_return, add_hook)]
    )
    def test_generate_after_a_change(self, _, change):
        models = self.models()
        models.ours.generate(random_ids(2, 5), max_new_tokens=2 + self.has_graphs)
        for model in models:
            change(model)
        self.check_generation(models, LEFT)

    @parameterized.expand([("as_it_is", 1, False), ("first", 0, False), ("renumbered", 1, True)])
    def test_generate_without_a_layer(self, _, deleted, renumber):
        has_types = self.tester.attention_class.spec.window is Window.BY_LAYER_TYPE
        models = self.models(num_hidden_layers=3, **{"layer_types": ["full_attention"] * 3} if has_types else {})
        for model in models:
            del model.model.layers[deleted]
            for index, layer in enumerate(model.model.layers if renumber else ()):
                layer.self_attn.layer_idx = index
        self.check_generation(models, LEFT)
        self.assertEqual(len(graphs_of(models.ours.model)), self.has_graphs)

    def test_generate_with_a_layer_index_past_the_config_raises_as_stock_does(self):
        models = self.models(num_hidden_layers=3)
        for model in models[:2]:
            del model.model.layers[1]
            model.config.num_hidden_layers = 2
            with self.assertRaisesRegex(IndexError, "list index out of range"):
                model.generate(random_ids(1, 3), max_new_tokens=2)
        with self.assertRaisesRegex(ValueError, r"layer_idx are \[0, 2\].*Number each layer"):
            models.ours.generate(random_ids(1, 3), max_new_tokens=2, **{CACHE: FlashCache(models.ours.config)})

    def test_generate_with_a_steering_hook(self):
        models, input_ids = self.models(), random_ids(2, 3)
        for model in models:
            model.model.layers[0].register_forward_hook(steer)
        models.assert_same_as_stock(
            lambda m: torch.stack(
                m.generate(input_ids, max_new_tokens=3, prefix_allowed_tokens_fn=lambda *_: [5], **DETAILS).logits
            )
        )

    def test_generate_as_adapters_change(self):
        models = Models.of(self.lora_model(("a", "b")), self.backend, self.dtype)
        self.check_generation(models, LEFT, 2 + self.has_graphs)
        self.assertEqual(len(graphs_of(models.ours.get_decoder())), self.has_graphs)
        for change in (
            lambda model: model.set_adapter("b"),
            lambda model: model.base_model.disable_adapter_layers(),
            lambda model: model.base_model.enable_adapter_layers(),
            lambda model: model.merge_adapter(),
        ):
            for model in models:
                change(model)
            self.check_generation(models, LEFT, 2 + self.has_graphs)

    def test_generate_in_and_out_of_inference_mode_and_on_copies(self):
        models = self.models()
        cache = FlashCache(models.ours.config, max_batch_size=2, max_cache_len=8)
        with torch.inference_mode():
            self.check_generation(models, LEFT, 2, **{CACHE: cache})
        cache.reset()
        self.check_generation(models, LEFT, 2, **{CACHE: cache})
        duplicate = pickle.loads(pickle.dumps(copy.deepcopy(models.ours)))
        self.assertEqual(len(graphs_of(duplicate.model)), 0)
        self.check_generation(models._replace(ours=patch(duplicate, backend=self.backend, cuda_graphs=False)), LEFT, 2)
        self.assertEqual(len(graphs_of(duplicate.model)), 0)

    @parameterized.expand([(KeyboardInterrupt,), (torch.OutOfMemoryError,)])
    def test_generate_after_a_failure(self, error):
        models, input_ids, run_layers = self.models(), random_ids(1, 6), ModelRunner.step
        for failing_call in (2, 4):  # in the prefill's second chunk, and in a decode step
            cache, calls = FlashCache(models.ours.config), iter(range(1, 99))

            def run_then_fail(*args, calls=calls, failing_call=failing_call):
                hidden = run_layers(*args)
                if next(calls) == failing_call:
                    raise error
                return hidden

            with mock.patch.object(ModelRunner, "step", run_then_fail), self.assertRaises(error):
                models.ours.generate(input_ids, max_new_tokens=4, prefill_chunk_size=3, **{CACHE: cache})
            self.assertEqual(cache.get_seq_length(), 0 if failing_call == 2 else 7)
        cache.crop(-1)
        self.check_generation(models, [[1] * 6], 2, input_ids, **{CACHE: cache})

    def test_generate_in_threads(self):
        # Triton's interpreter keeps the running program in a global.
        workers = 1 if self.backend == "triton" and not ON_GPU else 2
        model, prompts = self.models().ours, [random_ids(rows, 4, seed=rows) for rows in (1, 2, 3, 5)[: 2 * workers]]

        def generate(prompt):
            streamer = Collector()
            model.generate(prompt, max_new_tokens=12 if ON_GPU else 2, do_sample=True, top_p=1e-6, streamer=streamer)
            return torch.cat(streamer.parts, dim=1).tolist()

        with ThreadPoolExecutor(workers) as pool:
            in_threads = list(pool.map(generate, prompts))
        self.assertEqual(in_threads, list(map(generate, prompts)))

    def test_generate_leaves_no_cycles(self):
        model = self.models().ours
        self.addCleanup(gc.enable)
        gc.disable()
        output = model.generate(random_ids(1, 3), max_new_tokens=2, return_dict_in_generate=True)
        references = weakref.ref(output[CACHE].block_manager), weakref.ref(graphs_of(model.model))
        del output
        self.assertIsNone(references[0]())
        del model
        gc.collect()  # Triton and transformers have cycles of their own
        self.assertIsNone(references[1]())

    @require_gpu
    def test_generate_200_times(self):
        def allocated():
            sdpa._buckets.cache_clear()
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()
            return torch.cuda.memory_allocated()

        before, model, levels = allocated(), self.models().ours, []
        self.enterContext(mock.patch.object(cuda_graphs, "MAX_GRAPHS", 4))
        for call in range(200 if self.has_graphs else 20):
            model.generate(random_ids(1 + call % 20 * 2, 1 + call % 40 * 7 % 90), max_new_tokens=3)
            levels.append(torch.cuda.memory_allocated())
        self.assertLessEqual(len(graphs_of(model.model)), 4)
        self.assertLessEqual(levels[-1], max(levels[:120]))
        del model
        self.assertLessEqual(allocated() - before, 4096)

    @require_gpu
    def test_generate_wide_and_skewed(self):
        models = self.models(max_position_embeddings=4096)
        self.check_generation(models, [[1] * 2100] + [[0] * 2090 + [1] * 10] * 4)
        self.check_generation(models, [[1] * 3] * 70, 2)
        wide_heads = self.models(hidden_size=256, max_position_embeddings=4096)
        self.check_generation(wide_heads, [[1] * 2000, [0] * 1300 + [1] * 700], prefill_chunk_size=350)
