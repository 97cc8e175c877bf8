"""The mixins that the families' tests are made of. Each needs a `tester`, a `backend` and a `dtype`.

`ParityTesterMixin` is short, and every family runs it. `BehaviourTesterMixin` tests what all families share, so Llama
runs it for all of them. With `RUN_SLOW=1` every family does.
"""

import itertools

import torch
import transformers
from parameterized import parameterized

from tests.mixins.adapters import AdapterTesterMixin
from tests.mixins.caches import CacheTesterMixin
from tests.mixins.fp8 import Fp8SchemesTesterMixin, Fp8TesterMixin
from tests.mixins.generation import GenerationTesterMixin
from tests.mixins.graphs import GraphTesterMixin
from tests.mixins.loading import LoadingBasicsMixin, LoadingBehaviourMixin, LoadingParityMixin
from tests.mixins.parity import ParityTesterMixin, UnusualModelsTesterMixin
from tests.mixins.training import TrainingTesterMixin
from tests.model_tester import LEFT, RIGHT, alone, random_ids, tensor
from tests.testing_utils import DEVICE, ON_GPU, RUN_SLOW, require_gpu, skip_in_reference_mode, skip_when_interpreted
from transformers_fa2 import patch
from transformers_fa2.compat import CACHE

HOLES = [[1, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 0], [0, 1, 1, 0, 1, 0]]
# A name, the right documents (0 is padding), and the model's keywords.
BATCHES = [
    ("no_mask", [[1] * 5] * 2, {}),
    ("all_ones", [[1] * 5] * 2, {"attention_mask": [[1] * 5] * 2}),
    ("left", LEFT, {"attention_mask": LEFT}),
    ("right", RIGHT, {"attention_mask": RIGHT}),
    ("both_sides", [[0, 1, 1, 1], [1, 1, 1, 0]], {"attention_mask": [[0, 1, 1, 1], [1, 1, 1, 0]]}),
    ("holes", HOLES, {"attention_mask": HOLES}),
    ("bool_mask", [[0, 1, 1, 1]], {"attention_mask": [[False, True, True, True]]}),
    ("float_mask", [[0, 1, 1, 1]], {"attention_mask": [[0.0, 1.0, 0.5, 1.0]]}),
    ("packed", [[1, 1, 1, 2, 2]], {"position_ids": [[0, 1, 2, 0, 1]]}),
    ("packed_all_ones", [[1, 1, 1, 2, 2]], {"position_ids": [[0, 1, 2, 0, 1]], "attention_mask": [[1] * 5]}),
    ("packed_rows", [[1, 1, 2, 2], [1, 1, 1, 2]], {"position_ids": [[0, 1, 0, 1], [0, 1, 2, 0]]}),
    ("packed_from_4", [[1, 1, 1, 2, 2, 2]], {"position_ids": [[4, 5, 6, 0, 1, 2]]}),
    ("packed_single_token", [[1, 2, 2]], {"position_ids": [[0, 0, 1]]}),
    ("packed_shared_positions", [[1, 1, 2]] * 2, {"position_ids": [[0, 1, 0]]}),
    ("numbered_mask", [[1, 1, 1, 2, 2, 0]], {"attention_mask": [[1, 1, 1, 2, 2, 0]]}),
    (
        "packed_then_padding",
        [[1, 1, 2, 2, 0]],
        {"position_ids": [[0, 1, 0, 1, 0]], "attention_mask": [[1, 1, 1, 1, 0]]},
    ),
    ("offsets", [[1, 1, 2, 2], [1, 2, 2, 2]], {"cu_seq_lens_q": [0, 2, 2, 4, 5, 8]}),
    ("late_start", [[1, 1, 1]], {"position_ids": [[5, 6, 7]]}),
    ("fractional", [[1, 1, 1, 1, 2, 2]], {"position_ids": [[0, 0.5, 1, 1.5, 1.25, 1.75]]}),
    ("gap", [[1, 1, 1]], {"position_ids": [[5, 6, 9]]}),
]
ROPE_TYPES = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 2.0, "original_max_position_embeddings": 4},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 4},
    "longrope": {"original_max_position_embeddings": 4},
    "proportional": {},
}


class BatchTesterMixin:
    """Padded and packed batches against each document alone."""

    @parameterized.expand(BATCHES)
    def test_batch(self, _, documents, keywords):
        self.check_batch(self.models(), documents, keywords)

    @parameterized.expand([BATCHES[5], BATCHES[10], BATCHES[14]])
    def test_batch_with_padding_kept_and_no_cache(self, _, documents, keywords):
        models = self.models()
        patch(models.ours, backend=self.backend, keep_padding=True)
        self.check_batch(models, documents, keywords, use_cache=False)

    def rope_models(self, rope_type):
        if self.tester.model_type == "phi3":
            self.skipTest("Phi-3 has long RoPE only, with tests of its own")
        rope = self.tester.config().rope_parameters | ROPE_TYPES[rope_type] | {"rope_type": rope_type}
        if rope_type == "longrope":
            pairs = int(32 * rope.get("partial_rotary_factor", 1)) // 2
            rope |= {"short_factor": [1.0] * pairs, "long_factor": [3.0] * pairs, "factor": 1.0}
        if rope_type == "proportional":
            rope["partial_rotary_factor"] = 1.0
        if self.tester.attention_class.spec.rope_by_layer_type:
            by_type = self.tester.config().rope_parameters
            settings = {name: value for name, value in rope.items() if name not in by_type}
            rope = by_type | {"full_attention": {"rope_theta": 1e4, **settings}}
        return self.models(rope_parameters=rope, max_position_embeddings=4 if rope_type != "yarn" else 8)

    @parameterized.expand(list(ROPE_TYPES))
    def test_rope_type(self, rope_type):
        models = self.rope_models(rope_type)
        # The frequencies follow the batch's length, padding included, so here the whole stock batch is the oracle.
        for mask in (tensor([[1, 1, 1, 1, 0, 0, 0, 0]]), tensor([[0, 0, 1, 1, 1, 1, 1, 1]])):
            models.assert_same_as_stock(lambda m, mask=mask: m(random_ids(1, 8), mask).logits[mask > 0])

    def test_all_padding_runs_every_layer(self):
        model = self.models().ours.train()
        output = model(random_ids(2, 3), tensor([[0] * 3] * 2), labels=random_ids(2, 3))
        output.loss.backward()
        self.assertEqual(output.loss.item(), 0)
        self.assertTrue(output.logits.isfinite().all())
        for name, parameter in model.named_parameters():
            self.assertTrue(parameter.grad is not None and (parameter.grad == 0).all(), name)

    @parameterized.expand([(False,), (True,)])
    def test_nan_at_padding_and_next_door(self, keep_padding):
        models, input_ids = self.models(), random_ids(1, 7)
        patch(models.ours, backend=self.backend, keep_padding=keep_padding)
        embeds = models.ours.get_input_embeddings()(input_ids).detach()
        embeds[0, :2] = embeds[0, 5:] = torch.nan
        logits = models.ours(inputs_embeds=embeds, attention_mask=tensor([[1, 1, 2, 2, 2, 0, 0]])).logits
        self.assertTrue(logits[0, 2:].isfinite().all())
        models.assert_matches(logits[0, 2:5], lambda m: alone(m, input_ids, [[0, 0, 1, 1, 1, 0, 0]]))

    @parameterized.expand([("keyword",), ("config",)])
    def test_bidirectional(self, source):
        changes, kwargs = ({"is_causal": False}, {}) if source == "config" else ({}, {"is_causal": False})
        self.check_batch(self.models(**changes), RIGHT, {"attention_mask": RIGHT}, **kwargs)
        self.check_batch(self.models(**changes), [[1] * 4], {}, **kwargs)

    @parameterized.expand([("all_ones", False), ("prefix_lm", False), ("prefix_lm", True)])
    def test_4d_mask(self, kind, boolean):
        models, input_ids = self.models(), random_ids(2, 5)
        seen = torch.ones(2, 1, 5, 5, dtype=torch.bool, device=DEVICE).tril()
        seen[..., :3] = True

        def additive(dtype):
            return (
                torch.ones_like(seen, dtype=dtype) if kind == "all_ones" else (~seen).to(dtype) * torch.finfo(dtype).min
            )

        logits = models.ours(input_ids, seen if boolean else additive(self.dtype)).logits
        models.assert_matches(logits, lambda m: m(input_ids, additive(m.dtype)).logits)

    def test_output_attentions(self):
        models, documents = self.models(), [[0, 1, 1, 2, 0, 2, 2]]
        output = self.check_batch(models, documents, {"attention_mask": documents}, output_attentions=True)
        self.assertEqual(models.ours.config._attn_implementation, "flash_attention_2")
        self.assertEqual([weights.shape[-2:] for weights in output.attentions], [(7, 7)] * 2)
        columns, ids = [3, 5, 6], random_ids(1, 7)
        models.assert_matches(
            output.attentions[1][:, :, columns][..., columns],
            lambda m: m(ids[:, columns], position_ids=tensor([columns]), output_attentions=True).attentions[1],
        )

    def test_output_hidden_states_and_tuples(self):
        models, input_ids, mask = self.models(), random_ids(3, 6), tensor(LEFT)
        models.assert_same_as_stock(
            lambda m: torch.stack(m(input_ids, mask, output_hidden_states=True).hidden_states)[:, mask > 0]
        )
        ours, stock = (m.model(input_ids, mask, return_dict=False, output_hidden_states=True) for m in models[:2])
        self.assertEqual([type(item) for item in ours], [type(item) for item in stock])

    @parameterized.expand(
        [
            ("attention_mask", [[1, 1, 1]] * 2, r"\(2, 3\).*\(2, 4\)"),
            ("attention_mask", [[1, 1, 1, 1]], r"\(1, 4\).*\(2, 4\)"),
            ("attention_mask", [[[1] * 4] * 4] * 2, r"\(2, 4, 4\).*\(2, 4\)"),
            ("position_ids", [[0, 1, 2]], r"\(1, 3\).*\(2, 4\)"),
            ("cu_seq_lens_q", [0, 5, 3, 8], r"\(4,\), falls.*\(2, 4\)"),
            ("cu_seq_lens_q", [0, 4, 9], r"\(3,\), ends at 9.*\(2, 4\)"),
        ]
    )
    def test_wrong_shape(self, name, value, shapes):
        with self.assertRaisesRegex(ValueError, f"{name}.*{shapes}"):
            self.models().ours(random_ids(2, 4), **{name: tensor(value)})

    def test_too_many_tokens_are_refused_before_any_work(self):
        with self.assertRaisesRegex(ValueError, r"input_ids has shape \(32768, 16385\).*536,870,912 tokens"):
            self.models().ours(random_ids(1, 1).expand(2**15, 2**14 + 1))

    @parameterized.expand([("right", RIGHT), ("left", LEFT)])
    def test_pooling_with_another_pad_id(self, _, mask):
        if "AutoModelForSequenceClassification" not in self.tester.heads:
            self.skipTest("the family has no such head")
        models = self.models(transformers.AutoModelForSequenceClassification, num_labels=16)
        input_ids, mask = random_ids(3, 6), tensor(mask)
        logits = models.ours(input_ids.masked_fill(mask == 0, 2), mask).logits
        models.assert_matches(logits, lambda m: m(input_ids * mask, mask).logits)

    @require_gpu
    def test_one_host_sync(self):
        model, ids, mask = self.models().ours, random_ids(3, 6), tensor(LEFT)
        inputs = {"attention_mask": mask, "position_ids": mask.cumsum(1), "labels": ids}
        model(ids, **inputs)
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("warn")
        with self.assertWarnsRegex(UserWarning, "called a synchronizing") as caught:
            model(ids, **inputs)
        self.assertEqual(sum("called a synchronizing" in str(warning.message) for warning in caught.warnings), 1)


class WindowTesterMixin:
    """For architectures with a sliding window."""

    def windowed_models(self):
        skip_in_reference_mode(self)
        if self.tester.model_type != "mistral":
            skip_when_interpreted(self)
        return self.models(sliding_window=4)

    @parameterized.expand(itertools.product((3, 4, 5, 9), (True, False)))
    def test_window_in_one_pass(self, length, is_causal):
        models, input_ids = self.windowed_models(), random_ids(1, length)
        models.assert_same_as_stock(lambda m: m(input_ids, is_causal=is_causal).logits)

    @parameterized.expand([(False,), (True,)])
    def test_window_counts_real_tokens(self, output_attentions):
        mask = [[1, 1, 0, 0, 1, 1, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1, 1, 1, 1]]
        self.check_batch(self.windowed_models(), mask, {"attention_mask": mask}, output_attentions=output_attentions)

    @parameterized.expand([("sliding",), ("dynamic",), ("static",), ("flash",)])
    def test_window_token_by_token(self, kind):
        mask = [[1] * 9, [0] * 4 + [1] * 5] if ON_GPU or self.backend == "torch" else [[0] + [1] * 6]
        models = self.windowed_models()
        self.check_steps(models, mask, [1] * len(mask[0]), self.cache(kind, models.ours.config))
        self.check_steps(models, mask, [5, len(mask[0]) - 5], self.cache(kind, models.ours.config))

    @parameterized.expand([("flash", None), ("static", "static"), ("sliding", "dynamic")])
    def test_window_in_generation(self, _, cache_implementation):
        mask = [[1] * 9, [1] * 6 + [0] * 3]
        self.check_generation(
            self.windowed_models(),
            mask,
            6,
            cache_implementation=cache_implementation,
            output_attentions=cache_implementation == "dynamic",
        )

    def test_window_in_generate_batch(self):
        self.check_generate_batch(self.windowed_models())

    @parameterized.expand([("flash",), ("sliding",)])
    def test_window_with_the_whole_prompt_cached(self, kind):
        models, mask, input_ids = self.windowed_models(), tensor([[1] * 150, [1] * 9 + [0] * 141]), random_ids(2, 150)
        cache = self.cached_prefix(models.ours, input_ids, mask, self.cache(kind, models.ours.config))
        self.check_generation(models, mask, 2, input_ids, **{CACHE: cache})

    def test_window_in_a_second_turn(self):
        self.check_second_turn(self.windowed_models(), 200, 140 if ON_GPU or self.backend == "torch" else 2)

    def test_window_bounds_the_flash_cache(self):
        models, mask = self.windowed_models(), [[1] * 400]
        new_tokens = 300 if ON_GPU or self.dtype == torch.float32 else 3
        cache = self.check_generation(models, mask, new_tokens, prefill_chunk_size=150)[CACHE]
        layer_types = getattr(models.ours.config, "layer_types", ["sliding_attention"] * 2)
        for layer, group, layer_type in zip(cache.layers, cache.block_manager.group_of, layer_types, strict=True):
            if layer_type == "sliding_attention":
                self.assertLessEqual(group.capacity, 6)
            self.assertEqual(layer.keys.shape[2], 3 if layer_type == "sliding_attention" else 399 + new_tokens)

    def test_window_raises_where_the_cache_has_evicted_a_needed_token(self):
        models, mask = self.windowed_models(), [[1, 1, 1, 0, 0, 1, 1]]
        with self.assertRaisesRegex(ValueError, "evicted"):
            self.check_steps(models, mask, [6, 1], self.cache("sliding", models.ours.config))
        self.check_steps(models, mask, [6, 1], self.cache("dynamic", models.ours.config))


class BehaviourTesterMixin(
    ParityTesterMixin,
    UnusualModelsTesterMixin,
    BatchTesterMixin,
    TrainingTesterMixin,
    CacheTesterMixin,
    GenerationTesterMixin,
    GraphTesterMixin,
    AdapterTesterMixin,
    Fp8SchemesTesterMixin,
    Fp8TesterMixin,
):
    pass


ModelTesterMixin = BehaviourTesterMixin if RUN_SLOW else ParityTesterMixin
# For a family whose windows work as Mistral's or Gemma 3's do. Its variants have a window too.
SlowWindowTesterMixin = WindowTesterMixin if RUN_SLOW else type("NoTests", (), {})
LoadingTesterMixin = LoadingBehaviourMixin if RUN_SLOW else LoadingBasicsMixin
# For a family whose modules are named, joined or masked as no other's are.
FullLoadingTesterMixin = LoadingBehaviourMixin if RUN_SLOW else LoadingParityMixin
