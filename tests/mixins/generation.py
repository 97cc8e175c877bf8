"""`generate`. Tokens can flip on a near tie, so each step's logits are held to the oracle for the tokens chosen."""

import unittest

import torch
from parameterized import parameterized

from tests.model_tester import random_ids, tensor

LEFT = [[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]]


class GenerationTesterMixin:
    def check_generation(self, models, mask, new_tokens=3, give_mask=True, **kwargs):
        mask = tensor(mask)
        input_ids = random_ids(*mask.shape) * mask
        inputs = {"attention_mask": mask} if give_mask else {}
        output = models.ours.generate(
            input_ids, **inputs, max_new_tokens=new_tokens, return_dict_in_generate=True, output_logits=True, **kwargs
        )
        self.assertTrue(torch.equal(output.sequences[:, : mask.shape[1]], input_ids))
        real = torch.nn.functional.pad(mask, (0, new_tokens), value=1) > 0

        def alone(model):
            rows = zip(output.sequences, real, strict=True)
            return torch.cat([model(row[kept][None, :-1]).logits[:, -new_tokens:] for row, kept in rows])

        models.assert_matches(torch.stack(output.logits, dim=1), alone)

    @parameterized.expand(
        [
            ("default", {}),
            ("static", {"cache_implementation": "static"}),
            ("no_cache", {"use_cache": False}),
            ("sampling", {"do_sample": True}),
            ("inferred_mask", {"give_mask": False}),
        ]
    )
    def test_generate_left_padded(self, _, kwargs):
        self.check_generation(self.models(), LEFT, **kwargs)

    def test_generate_unpadded(self):
        self.check_generation(self.models(), [[1] * 4])

    @unittest.skip("generation from right-padded prompts is not built, and raises")
    def test_generate_right_padded(self):
        self.check_generation(self.models(), [row[::-1] for row in LEFT])

    @parameterized.expand([(True,), (False,)])
    def test_generate_right_padded_raises(self, give_mask):
        with self.assertRaisesRegex(ValueError, "pad the prompts on the left"):
            self.check_generation(self.models(), [row[::-1] for row in LEFT], give_mask=give_mask)
