"""What the rows of a batch share is computed once, and a row that has ended is not computed at all."""

import unittest
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from parameterized import parameterized

from tests.mixins.checks import DETAILS, ChecksMixin, logits_alone
from tests.model_tester import alone, random_ids, tensor
from tests.models.phi3.test_modeling_phi3 import Phi3ModelTester
from tests.testing_utils import ON_GPU
from tests.training.common import TESTERS
from transformers_fa2 import FlashCache
from transformers_fa2.compat import CACHE
from transformers_fa2.runtime import prefill_plan
from transformers_fa2.runtime.model_runner import ModelRunner

FAMILIES = [("llama", {}), ("mistral", {"sliding_window": 5})]


def left_padded(rows):
    width = max(map(len, rows))
    input_ids = torch.stack([F.pad(row, (width - len(row), 0)) for row in rows])
    return input_ids, (input_ids > 0).long()


class SharedWorkCase(ChecksMixin, unittest.TestCase):
    backend, dtype = ("auto", torch.bfloat16) if ON_GPU else ("torch", torch.float32)
    tester = TESTERS["llama"]

    def setUp(self):
        self.step = self.enterContext(
            mock.patch.object(ModelRunner, "step", autospec=True, side_effect=ModelRunner.step)
        )

    def computed_tokens(self):
        return [len(call.args[1]) for call in self.step.call_args_list]


class SharedPromptsTest(SharedWorkCase):
    def test_the_stages_give_every_row_its_own_tokens(self):
        numbers = np.random.default_rng(0)
        for _ in range(100):
            prompts = [numbers.integers(0, 9, 400)]
            for _ in range(numbers.integers(1, 20)):
                start = prompts[numbers.integers(len(prompts))][: numbers.choice([0, 63, 64, 130, 300, 999])]
                prompts.append(np.concatenate((start, numbers.integers(0, 9, numbers.choice([0, 1, 200])))))
            held, stages = [[] for _ in prompts], prefill_plan.shared_stages(prompts)
            for counts, sources in stages:
                held = [
                    [*own, *prompt[len(own) :][:count]]
                    for own, prompt, count in zip(held, prompts, counts, strict=True)
                ]
                held = [held[source] for source in sources]
            self.assertEqual(held, [prompt.tolist() for prompt in prompts])
            self.assertLessEqual(len(stages), prefill_plan.MAX_PREFIX_STAGES + 1)

    @parameterized.expand(FAMILIES)
    def test_a_tree_of_prompts_is_computed_once(self, family, changes):
        self.tester = TESTERS[family]
        self.enterContext(mock.patch.object(prefill_plan, "MIN_SAVED_TOKENS", 64))
        system, first, second, other = (random_ids(1, length, seed=length)[0] for length in (150, 70, 9, 20))
        long = torch.cat((system, first))
        input_ids, mask = left_padded([long, torch.cat((system, second)), other, system, long, other])
        self.check_generation(self.models(**changes), mask, 3, input_ids)
        self.assertEqual(self.computed_tokens()[:2], [150 + 20, 70 + 9])

    def test_repeated_prompts_share_their_pages(self):
        cache = self.check_generation(self.models(), [[1] * 200], do_sample=True, num_return_sequences=8)[CACHE]
        self.assertEqual(self.computed_tokens()[0], 200)
        self.assertLessEqual(cache.block_manager.groups[0].capacity, 3 + 8)

    @torch.no_grad()
    def test_every_position_gets_its_logits_and_other_positions_share_nothing(self):
        models, input_ids = self.models(), random_ids(1, 4).repeat(3, 1)
        positions = [[0, 1, 2, 3], [0, 1, 2, 9], [0, 1, 2, 3]]
        logits = models.ours(
            input_ids, position_ids=tensor(positions), **{CACHE: FlashCache(models.ours.config)}
        ).logits
        models.assert_matches(
            logits.flatten(0, 1), lambda m: alone(m, input_ids, torch.ones_like(input_ids), positions)
        )
        self.assertEqual(self.computed_tokens(), [8])


def end_after(steps):
    """A criterion that ends each row after its number of steps, for prompts of 3 tokens."""
    return [lambda tokens, scores: tokens.shape[1] - 3 >= tensor(steps)]


class EndedRowsTest(SharedWorkCase):
    def generate(self, model, **kwargs):
        settings = {
            "max_new_tokens": 6,
            "eos_token_id": 2,
            "suppress_tokens": [2],
            "stopping_criteria": end_after([6, 1, 3]),
        }
        return model.generate(random_ids(3, 3), **settings | DETAILS | kwargs)

    def check_up_to_each_end(self, models, output):
        is_before_the_end = tensor(range(6)) < tensor([[6], [1], [3]])
        self.assertFalse(output.sequences[:, 3:][~is_before_the_end].any())
        models.assert_matches(
            torch.stack(output.logits, 1)[is_before_the_end],
            lambda m: logits_alone(m, output.sequences, tensor([[1] * 3] * 3), 6)[is_before_the_end],
        )

    @parameterized.expand(FAMILIES)
    def test_a_row_leaves_once_the_cache_has_its_last_token(self, family, changes):
        self.tester = TESTERS[family]
        models = self.models(**changes)
        output = self.generate(models.ours)
        self.assertEqual((self.computed_tokens(), output[CACHE].lengths), ([9, 3, 2, 2, 1, 1], [8, 4, 6]))
        self.check_up_to_each_end(models, output)

    def test_rows_stay_under_other_positions_and_without_an_end_token(self):
        model = self.models().ours
        for kwargs in ({"position_ids": tensor([[5, 6, 7]] * 3)}, {"eos_token_id": None}):
            self.assertEqual(self.generate(model, **kwargs)[CACHE].lengths, [8] * 3)

    def test_a_hook_that_comes_after_a_row_has_left(self):
        models = self.models()

        def add_hook(tokens, scores):
            if tokens.shape[1] == 6:
                models.ours.model.norm.register_forward_hook(lambda *_: None)
            return scores

        self.check_up_to_each_end(models, self.generate(models.ours, logits_processor=[add_hook]))

    def test_a_cache_that_is_rebuilt_after_a_row_has_left_hides_the_padding_still(self):
        self.tester = Phi3ModelTester()
        models, mask = self.models(original_max_position_embeddings=6), tensor([[0, 1, 1], [1, 1, 1], [1, 1, 1]])
        output = self.generate(models.ours, attention_mask=mask)
        models.assert_matches(
            torch.stack(output.logits, 1)[:1], lambda m: logits_alone(m, output.sequences[:1], mask[:1], 6)
        )

    @parameterized.expand([(True,), (False,)])
    def test_a_second_turn_on_the_returned_cache(self, masks_the_pads):
        models = self.models()
        first = self.generate(models.ours)
        text = torch.cat((first.sequences, random_ids(3, 2, seed=1)), dim=1)
        mask = (text > 0).long() if masks_the_pads else torch.ones_like(text)
        self.step.reset_mock()
        self.check_generation(models, mask, 2, text, **{CACHE: first[CACHE]})
        self.assertEqual(self.computed_tokens(), [3 + 2 + 2, 3] if masks_the_pads else [4 + 2, 3 * 3, 3])

    @parameterized.expand(FAMILIES)
    @torch.no_grad()
    def test_a_forward_pass_on_the_returned_cache_sees_the_pads_as_in_stock(self, family, changes):
        self.tester = TESTERS[family]
        models = self.models(**changes)
        first = self.generate(models.ours)
        logits = models.ours(first.sequences[:, -1:], **{CACHE: first[CACHE]}).logits
        models.assert_matches(logits, lambda m: m(first.sequences).logits[:, -1:])
        self.assertEqual((first[CACHE].lengths, first[CACHE].get_seq_length()), ([9] * 3, 9))
