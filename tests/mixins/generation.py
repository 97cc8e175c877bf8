"""`generate`. Tokens can flip on a near tie, so each step's logits are held to the oracle for the tokens chosen."""

import copy
import itertools
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from parameterized import parameterized
from transformers import DynamicCache, StaticCache
from transformers.generation import utils as generation_utils
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

from tests.mixins.checks import DETAILS, logits_alone
from tests.model_tester import Models, random_ids, tensor
from tests.testing_utils import require_gpu
from transformers_fa2 import FlashCache
from transformers_fa2.compat import CACHE

LEFT = [[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]]
RIGHT = [[1, 1, 0, 0, 0], [0, 1, 1, 1, 0], [1, 1, 1, 1, 1]]


class Collector:
    """A streamer that keeps what it is given."""

    def __init__(self):
        self.parts, self.ended = [], False

    def put(self, tokens):
        self.parts.append(tokens.reshape(len(tokens), -1).clone())

    def end(self):
        self.ended = True


class GenerationTesterMixin:
    @parameterized.expand(
        [
            ("left", LEFT, {}),
            ("unpadded", [[1] * 4], {}),
            ("right", RIGHT, {}),
            ("holes", [[1, 0, 1, 0], [0, 1, 0, 1]], {}),
            ("single_token", [[1], [1]], {}),
            ("inferred_mask", RIGHT, {"give_mask": False}),
            ("static", RIGHT, {"cache_implementation": "static"}),
            ("dynamic", RIGHT, {"cache_implementation": "dynamic"}),
            ("no_cache", RIGHT, {"use_cache": False}),
            ("several_samples", RIGHT[:2], {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}),
            ("chunks", RIGHT, {"prefill_chunk_size": 1}),
            ("static_chunks", LEFT, {"prefill_chunk_size": 2, "cache_implementation": "static"}),
            ("across_a_page", [[1] * 62, [0] * 60 + [1] * 2], {"new_tokens": 5}),
        ]
    )
    def test_generate(self, _, mask, kwargs):
        with mock.patch.object(generation_utils.logger, "callHandlers") as logged:
            output = self.check_generation(self.models(), mask, **kwargs)
        self.assertNotIn("right-padding", str(logged.call_args_list))
        is_ours = kwargs.get("cache_implementation") != "dynamic" and "use_cache" not in kwargs
        self.assertEqual(isinstance(output.get(CACHE), FlashCache), is_ours)
        if kwargs.get("cache_implementation") == "static":
            self.assertEqual((output[CACHE].block_manager.max_rows, output[CACHE].max_cache_len), (len(mask), 7))

    def test_a_static_cache_is_as_long_as_the_longest_so_far(self):
        model, static = self.models().ours, {"cache_implementation": "static", "max_new_tokens": 1}
        caches = [model.generate(random_ids(1, length), **static, **DETAILS)[CACHE] for length in (3, 1)]
        self.assertEqual([cache.max_cache_len for cache in caches], [3, 3])

    def test_generate_right_padded_with_positions_and_embeddings(self):
        models, mask = self.models(), tensor(RIGHT)
        output = self.check_generation(models, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0) * mask)
        embeds = models.ours.get_input_embeddings()(output.sequences[:, :5])
        tokens = models.ours.generate(inputs_embeds=embeds, attention_mask=mask, max_new_tokens=3)
        self.assertTrue(torch.equal(tokens, output.sequences[:, 5:]))

    def test_generate_returns_states_and_weights_in_the_prompts_columns(self):
        models, mask = self.models(), tensor(RIGHT)
        output = self.check_generation(models, mask, 2, output_hidden_states=True, output_attentions=True)
        text, text_mask = output.sequences[:, :-1], F.pad(mask, (0, 1), value=1)

        def stock(model):
            positions = (text_mask.cumsum(1) - 1).clamp(min=0)
            return model(text, text_mask, positions, output_hidden_states=True, output_attentions=True)

        models.assert_matches(
            output.hidden_states[0][1][mask > 0], lambda m: stock(m).hidden_states[1][:, :5][mask > 0]
        )
        weights = torch.cat((F.pad(output.attentions[0][1], (0, 1)), output.attentions[1][1]), dim=2)
        models.assert_matches(
            weights.transpose(1, 2)[text_mask > 0], lambda m: stock(m).attentions[1].transpose(1, 2)[text_mask > 0]
        )

    def test_generate_without_a_cache_returns_every_step_in_the_prompts_columns(self):
        output = self.check_generation(self.models(), RIGHT, 2, use_cache=False, output_hidden_states=True)
        for step in output.hidden_states:
            self.assertEqual(step[1][:, :5].any(2).tolist(), (tensor(RIGHT) > 0).tolist())

    def test_generate_shows_processors_each_row_as_alone(self):
        seen, mask = [], tensor(RIGHT)
        input_ids = random_ids(3, 5) * mask
        record = [lambda tokens, scores: seen.append(tokens[:, -1].tolist()) or scores]
        self.models().ours.generate(input_ids, attention_mask=mask, max_new_tokens=1, logits_processor=record)
        self.assertEqual(seen, [input_ids[[0, 1, 2], [1, 3, 4]].tolist()])

    def test_generate_keeps_a_pad_that_is_also_eos(self):
        input_ids = random_ids(1, 5)
        input_ids[0, [2, 4]] = 0
        self.check_generation(self.models(), [[1] * 5], 2, input_ids, False, eos_token_id=0, min_new_tokens=2)

    def test_generate_is_reproducible_from_a_seed(self):
        model, samples = self.models().ours, []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            samples.append(model.generate(random_ids(1, 3), max_new_tokens=6, do_sample=True, temperature=2.0).tolist())
        self.assertEqual([samples[0] == other for other in samples[1:]], [True, False])

    @parameterized.expand([("eos",), ("criterion",)])
    def test_generate_stops_streams_and_takes_no_spare_memory(self, cause):
        model, input_ids, streamer, calls = self.models().ours, random_ids(1, 4), Collector(), []
        expected = model.generate(input_ids, max_new_tokens=3)
        length = 5 + expected[0, 4:].tolist().index(expected[0, -1])

        def criterion(tokens, scores):
            calls.append(tokens.shape[1])
            return tokens[:, -1] == expected[0, -1]

        stop = {"eos_token_id": int(expected[0, -1])} if cause == "eos" else {"stopping_criteria": [criterion]}
        output = model.generate(input_ids, max_new_tokens=2**70, streamer=streamer, **stop, **DETAILS)
        self.assertEqual(output.sequences.tolist(), expected[:, :length].tolist())
        self.assertEqual((torch.cat(streamer.parts, dim=1).tolist(), streamer.ended), (output.sequences.tolist(), True))
        self.assertEqual((output[CACHE].lengths, len(output.logits)), ([length - 1], length - 4))
        self.assertLessEqual(output[CACHE].block_manager.groups[0].capacity, 2)
        self.assertEqual(calls, [] if cause == "eos" else list(range(5, length + 1)))

    def check_beams(self, models, mask, input_ids, **kwargs):
        settings = {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 0.0, "output_scores": True}
        output = models.ours.generate(input_ids, attention_mask=mask, max_new_tokens=4, **settings, **DETAILS, **kwargs)
        self.assertTrue(torch.equal(output.sequences[:, :-4], input_ids.repeat_interleave(2, dim=0)))
        steps = torch.stack(
            [logits[beams] for logits, beams in zip(output.logits, output.beam_indices.T, strict=True)], 1
        )
        models.assert_matches(steps, lambda m: logits_alone(m, output.sequences, mask, 4))

    def test_generate_beams(self):
        self.check_beams(self.models(), tensor(RIGHT[:2]), random_ids(2, 5))

    @parameterized.expand([("assistant",), ("prompt_lookup",)])
    def test_generate_speculatively(self, kind):
        models, mask = self.models(), tensor([[1] * 8 + [0]])
        input_ids = random_ids(1, 3).repeat(1, 3)
        assistant = self.models(num_hidden_layers=1).ours
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
        kwargs = {"assistant_model": assistant} if kind == "assistant" else {"prompt_lookup_num_tokens": 2}
        self.check_generation(models, mask, 5, input_ids, **kwargs)

    @parameterized.expand(
        itertools.product((FlashCache, lambda config: DynamicCache(), lambda config: StaticCache(config, 32)), (3, 5))
    )
    def test_generate_from_a_cached_prompt(self, new_cache, cached):
        models, mask, input_ids = self.models(), tensor(RIGHT), random_ids(3, 5)
        cache = self.cached_prefix(models.ours, input_ids[:, :cached], mask[:, :cached], new_cache(models.ours.config))
        self.check_generation(models, mask, 2, input_ids, **{CACHE: cache})

    def test_generate_from_a_cache_that_holds_the_whole_prompt_or_more(self):
        models, mask, input_ids = self.models(), tensor([[1] * 5]), random_ids(1, 5)
        cache = self.cached_prefix(models.ours, input_ids, mask, FlashCache(models.ours.config))
        self.check_generation(models, mask, 2, input_ids, give_mask=False, **{CACHE: cache})
        with self.assertRaisesRegex(ValueError, "holds 6 columns, but the prompt has only 5"):
            models.ours.generate(input_ids, max_new_tokens=1, **{CACHE: cache})

    @parameterized.expand([(FlashCache,), (lambda config: DynamicCache(),), (lambda config: StaticCache(config, 32),)])
    def test_generate_goes_on_from_a_returned_cache(self, new_cache):
        models, mask = self.models(), tensor(RIGHT)
        first = self.check_generation(models, mask, 2, **{CACHE: new_cache(models.ours.config)})
        models.ours.generate(random_ids(3, 7, seed=1), max_new_tokens=2)
        text = torch.cat((first.sequences, random_ids(3, 2, seed=2)), dim=1)
        mask = torch.cat((F.pad(mask, (0, 2), value=1), tensor([[1, 1], [1, 0], [0, 0]])), dim=1)
        self.check_generation(models, mask, 2, text, **{CACHE: first[CACHE]})

    def test_generate_a_second_turn(self):
        self.check_second_turn(self.models(), 3, 3)

    def test_generate_with_a_hook_that_edits_the_mask(self):
        models, input_ids = self.models(), random_ids(1, 6)

        def hide_some(module, args, kwargs):
            if past := kwargs[CACHE].get_seq_length():
                kwargs["attention_mask"] = tensor([[1, 0, 0] + [1] * (past - 2)])

        def forced_logits(model):
            with model.register_forward_pre_hook(hide_some, with_kwargs=True):
                output = model.generate(input_ids, max_new_tokens=3, prefix_allowed_tokens_fn=lambda *_: [5], **DETAILS)
            return torch.stack(output.logits)

        models.assert_same_as_stock(forced_logits)

    def test_generate_from_a_selected_row_of_a_padded_cache(self):
        models, input_ids = self.models(), random_ids(2, 7)
        cache = self.cached_prefix(models.ours, input_ids[:, :5], tensor(LEFT), DynamicCache())
        cache.batch_select_indices(tensor([0]))
        self.check_generation(models, [[1] * 7], 2, input_ids[:1], **{CACHE: cache})

    def test_generate_from_copies_of_a_shared_prefix(self):
        models, input_ids, mask = self.models(), random_ids(1, 6), tensor([[1] * 6])
        prefix = self.cached_prefix(models.ours, input_ids[:, :4], mask[:, :4], FlashCache(models.ours.config))
        keys = prefix.layers[1].keys
        self.check_generation(models, mask, 2, input_ids, **{CACHE: copy.deepcopy(prefix)})
        self.check_beams(models, mask, input_ids, **{CACHE: copy.deepcopy(prefix)})
        self.assertTrue(torch.equal(prefix.layers[1].keys, keys))

    def test_generate_in_a_fixed_cache(self):
        models = self.models(max_position_embeddings=8)
        cache = FlashCache(models.ours.config, max_batch_size=3, max_cache_len=7)
        output = self.check_generation(models, LEFT, 3, **{CACHE: cache})
        address, keys = cache.block_manager.pools[0].pages.data_ptr(), cache.layers[0].keys
        with self.assertRaisesRegex(ValueError, "max_cache_len=7 tokens a row, but 8"):
            models.ours.generate(output.sequences, max_new_tokens=1, **{CACHE: cache})
        self.assertTrue(torch.equal(cache.layers[0].keys, keys))
        cache.reset()
        with self.assertRaisesRegex(ValueError, "max_batch_size=3 rows, but 4"):
            models.ours.generate(random_ids(4, 2), max_new_tokens=1, **{CACHE: cache})
        self.check_generation(models, RIGHT, 2, **{CACHE: cache})
        self.assertEqual(cache.block_manager.pools[0].pages.data_ptr(), address)

    @parameterized.expand(itertools.product(("dynamic", "longrope"), (3, 6)))
    def test_generate_across_the_original_rope_length(self, rope_type, length):
        models, input_ids = self.rope_models(rope_type), random_ids(1, length)
        output = models.ours.generate(input_ids, max_new_tokens=4, prefill_chunk_size=2, **DETAILS)

        def forced(row, tokens):
            return [int(output.sequences[0, len(tokens)])]

        def stock(model):
            return torch.stack(
                model.generate(input_ids, max_new_tokens=4, prefix_allowed_tokens_fn=forced, **DETAILS).logits
            )

        models.assert_matches(torch.stack(output.logits), stock)

    @parameterized.expand([(peft.PrefixTuningConfig,), (peft.PromptTuningConfig,)])
    def test_generate_with_virtual_tokens(self, config_class):
        eager = peft.get_peft_model(
            self.tester.eager_model(), config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
        for name, parameter in eager.named_parameters():
            if name.endswith(".bias"):  # it would give the padding in a stock cache keys that are not zero
                parameter.data.zero_()
        models = Models.of(eager.eval(), self.backend, self.dtype)
        self.check_generation(models, [[1] * 4] * 2)
        output = models.ours.generate(
            input_ids=random_ids(2, 3), attention_mask=tensor([[1, 1, 1], [1, 0, 0]]), max_new_tokens=2, **DETAILS
        )
        is_written = output[CACHE].layers[0].keys[1, 0].any(1)
        self.assertEqual(is_written.tolist(), [True] * 4 + [False, False, True])

    @require_gpu
    def test_generate_batch_waits_for_its_buffers_on_a_busy_gpu(self):
        reset, gather, is_idle = ContinuousBatchingIOs._reset_static_tensors, ContinuousBatchingIOs.get_model_kwargs, []

        def late_reset(buffers, full_reset=False):
            if full_reset and buffers.device.type == "cuda":
                torch.cuda._sleep(10**8)
            reset(buffers, full_reset=full_reset)

        def watched_gather(buffers, *args, **kwargs):
            is_idle.append(torch.cuda.default_stream().query())
            return gather(buffers, *args, **kwargs)

        with mock.patch.multiple(
            ContinuousBatchingIOs, _reset_static_tensors=late_reset, get_model_kwargs=watched_gather
        ):
            self.check_generate_batch(self.models())
        self.assertEqual(set(is_idle), {True})
