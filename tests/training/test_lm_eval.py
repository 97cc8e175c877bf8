"""lm-eval's `HFLM`, which pads its batches without a mask when it scores, and on the left when it generates."""

import importlib.util
import unittest

import torch
from parameterized import parameterized

from tests.training.common import FAMILIES, TEXTS, saved_model, word_tokenizer


@unittest.skipUnless(importlib.util.find_spec("lm_eval"), "needs lm-eval")
class LmEvalTest(unittest.TestCase):
    @parameterized.expand(FAMILIES)
    def test_scores_and_generations(self, model_type):
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM

        def results(attention):
            folder = saved_model(self, model_type)
            model = HFLM(folder, tokenizer=word_tokenizer(), device="cpu", batch_size=4, attn_implementation=attention)
            self.assertEqual(model.model.config._attn_implementation, attention)

            def ask(kind, *more):
                return getattr(model, kind)([Instance(kind, {}, (text, *more), 0) for text in TEXTS])

            scores = [score for score, _ in ask("loglikelihood", " w5 w6")] + ask("loglikelihood_rolling")
            return torch.tensor(scores), ask("generate_until", {"until": ["w2"], "max_gen_toks": 4})

        ours, eager = results("flash_attention_2"), results("eager")
        torch.testing.assert_close(ours[0], eager[0], atol=1e-3, rtol=0)
        self.assertEqual(ours[1], eager[1])
