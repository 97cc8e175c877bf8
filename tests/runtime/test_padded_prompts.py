"""Whatever reads the prompt's ids gives a padded row the scores that it would get alone."""

import itertools
import unittest

import peft
import torch
from parameterized import parameterized
from transformers import RepetitionPenaltyLogitsProcessor, WatermarkingConfig

from tests.model_tester import in_type, tensor
from tests.training.common import TESTERS
from transformers_fa2 import FlashCache, patch
from transformers_fa2.compat import CACHE

# The first row has the pad as a real token too. No row picks the end token within its three steps.
PAD, END, ROWS = 2, 96, [[5, 2, 6, 7, 5, 8], [5], [7, 6, 7]]
MASKS = {
    "right": [[1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0]],
    "left": [[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1], [0, 0, 0, 1, 1, 1]],
    "holes": [[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1], [1, 0, 1, 0, 0, 1]],
}
OPTIONS = {
    "repetition_penalty": {"repetition_penalty": 1.5},
    "own_repetition_penalty": {"logits_processor": [RepetitionPenaltyLogitsProcessor(1.5)]},
    "encoder_repetition_penalty": {"encoder_repetition_penalty": 1.5},
    "no_repeat_1": {"no_repeat_ngram_size": 1},
    "no_repeat_2": {"no_repeat_ngram_size": 2},
    "encoder_no_repeat_1": {"encoder_no_repeat_ngram_size": 1},
    "encoder_no_repeat_2": {"encoder_no_repeat_ngram_size": 2},
    "sequence_bias": {"sequence_bias": [[[PAD, 5, 9], 3.0], [[6, 7, 10], 3.0]]},
    "bad_words": {"bad_words_ids": [[PAD, 7, 9], [6, 7, 10]]},
    "min_length": {"min_length": 5},
    "min_new_tokens": {"min_new_tokens": 2},
    "forced_bos": {"forced_bos_token_id": 11},
    "watermark": {"watermarking_config": WatermarkingConfig(context_width=2, seeding_scheme="selfhash")},
    "beams": {"repetition_penalty": 1.5, "encoder_no_repeat_ngram_size": 1, "num_beams": 2},
}


def padded(rows, mask):
    mask = tensor(mask)
    input_ids = torch.full_like(mask, PAD).masked_scatter(mask > 0, tensor([*itertools.chain(*rows)]))
    return {"input_ids": input_ids, "attention_mask": mask}


def alone(row):
    return padded([row], [[1] * len(row)])


def scores(model, inputs, **options):
    """`(rows, steps, vocabulary)`."""
    details = {"return_dict_in_generate": True, "output_scores": True, "pad_token_id": PAD, "eos_token_id": END}
    return torch.stack(model.generate(**inputs, max_new_tokens=3, **details, **options).scores, dim=1)


class PaddedPromptsTest(unittest.TestCase):
    def setUp(self):
        self.eager = TESTERS["llama"].eager_model()
        self.ours = patch(in_type(self.eager, torch.float32))

    def assert_as_alone(self, actual, expected):
        torch.testing.assert_close(actual, torch.cat(expected), atol=1e-3, rtol=0)

    @parameterized.expand(itertools.product(OPTIONS, MASKS))
    def test_logits_processor(self, name, layout):
        actual = scores(self.ours, padded(ROWS, MASKS[layout]), **OPTIONS[name])
        self.assert_as_alone(actual, [scores(self.eager, alone(row), **OPTIONS[name]) for row in ROWS])

    def test_padding_inside_a_cached_prefix(self):
        inputs, cache = padded(ROWS, MASKS["holes"]), FlashCache(self.ours.config)
        prefix = {name: value[:, :4] for name, value in inputs.items()}
        with torch.no_grad():
            self.ours(**prefix, position_ids=(prefix["attention_mask"].cumsum(1) - 1).clamp(min=0), **{CACHE: cache})
        options = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
        actual = scores(self.ours, inputs, **options, **{CACHE: cache})
        self.assert_as_alone(actual, [scores(self.eager, alone(row), **options) for row in ROWS])

    def test_the_penalty_after_left_padded_embeddings(self):
        def embedded(inputs):
            embeds = self.eager.get_input_embeddings()(inputs["input_ids"])
            return {"inputs_embeds": embeds, "attention_mask": inputs["attention_mask"]}

        actual = scores(self.ours, embedded(padded(ROWS, MASKS["left"])), repetition_penalty=1.5)
        self.assert_as_alone(actual, [scores(self.eager, embedded(alone(row)), repetition_penalty=1.5) for row in ROWS])

    @parameterized.expand(MASKS)
    def test_a_negative_prompt(self, layout):
        def guided(model, inputs, negative):
            given = {"negative_prompt_ids": negative["input_ids"]}
            return scores(
                model, inputs, guidance_scale=2.0, negative_prompt_attention_mask=negative["attention_mask"], **given
            )

        negatives = [[token + 10 for token in row] for row in ROWS]
        actual = guided(self.ours, padded(ROWS, MASKS["right"]), padded(negatives, MASKS[layout]))
        expected = [guided(self.eager, alone(row), alone(other)) for row, other in zip(ROWS, negatives, strict=True)]
        self.assert_as_alone(actual, expected)

    @parameterized.expand(MASKS)
    def test_activated_lora(self, layout):
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, alora_invocation_tokens=[6]
        )
        eager = peft.get_peft_model(self.eager, config).eval()
        actual = scores(patch(in_type(eager, torch.float32)), padded(ROWS, MASKS[layout]))
        self.assert_as_alone(actual, [scores(eager, alone(row)) for row in ROWS])
