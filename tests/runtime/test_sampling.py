"""Which logits processors run on the kernels, and that `generate` draws stock's tokens with them."""

import functools
import unittest
from unittest import mock

import torch
from parameterized import parameterized
from transformers import GenerationConfig, LogitsProcessorList
from transformers import MinPLogitsWarper as MinP
from transformers import RepetitionPenaltyLogitsProcessor as Penalty
from transformers import TemperatureLogitsWarper as Temperature
from transformers import TopKLogitsWarper as TopK
from transformers import TopPLogitsWarper as TopP
from transformers import TypicalLogitsWarper as Typical

from tests.model_tester import VOCAB_SIZE, in_type, tensor
from tests.runtime.test_padded_prompts import END, MASKS, PAD, ROWS, alone, padded, scores
from tests.testing_utils import DEVICE, ON_GPU, require_triton
from tests.training.common import TESTERS
from transformers_fa2 import patch
from transformers_fa2.runtime import sampling


class OwnTopK(TopK):
    pass


# Each list of processors, and the options of each call of the kernels that it leads to.
LISTS = {
    "in_order": (
        [Penalty(1.5), Temperature(0.7), TopK(20), TopP(0.9), MinP(0.1)],
        [["penalty", "temperature", "top_k", "top_p", "min_p"]],
    ),
    "out_of_order": ([TopP(0.9), Temperature(0.5), TopK(9), TopK(5)], [["top_p"], ["temperature", "top_k"], ["top_k"]]),
    "another_between": ([Penalty(1.5, 2), Typical(0.9), TopK(1, min_tokens_to_keep=3)], [["penalty"], ["top_k"]]),
    "temperature_alone": ([Temperature(0.7)], []),
    "subclass": ([OwnTopK(5)], []),
    "filter_value": ([TopK(9, filter_value=-1.0), TopP(0.5, filter_value=-2.0), MinP(0.2, filter_value=-3.0)], []),
    "min_tokens_to_keep": ([TopP(0.0, min_tokens_to_keep=3), MinP(0.99, min_tokens_to_keep=2)], []),
}
SAMPLING = {"do_sample": True, "repetition_penalty": 1.5, "temperature": 0.7, "top_k": 0, "top_p": 0.9}


@require_triton
class SamplingTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.kernels = self.enterContext(mock.patch.object(sampling, "process_scores", wraps=sampling.process_scores))
        self.ids, self.scores = tensor([[5, 2, 6, 5]]), torch.randn(1, VOCAB_SIZE, device=DEVICE)

    def ours(self, processors, backend="triton"):
        return sampling.without_padding(processors, GenerationConfig(), self.ids, None, VOCAB_SIZE, backend)

    def assert_as_stock(self, ours, processors):
        expected = LogitsProcessorList(processors)(self.ids, self.scores)
        torch.testing.assert_close(ours(self.ids, self.scores), expected)

    def models(self):
        """Stock, and ours with only the sampling on the kernels, since the interpreter is slow."""
        can_process = functools.partial(sampling.can_process, "triton")
        self.enterContext(mock.patch.object(sampling, "can_process", lambda backend, *tensors: can_process(*tensors)))
        eager = TESTERS["llama"].eager_model()
        return eager, patch(in_type(eager, torch.float32))

    @parameterized.expand(LISTS)
    def test_runs_of_neighbours(self, name):
        processors, calls = LISTS[name]
        self.assert_as_stock(self.ours(processors), processors)
        self.assertEqual([list(call.kwargs) for call in self.kernels.call_args_list], calls)

    def test_a_users_changes_take_effect(self):
        processors = [TopK(5)]
        ours = self.ours(processors)
        ours(self.ids, self.scores)
        processors[0].top_k = 2
        self.assert_as_stock(ours, processors)
        with mock.patch.object(TopK, "__call__", lambda self, input_ids, scores: -scores):
            self.assert_as_stock(ours, processors)

    @parameterized.expand([("triton", True), ("torch", False), ("auto", ON_GPU)])
    def test_generate_follows_the_models_backend(self, backend, runs_kernels):
        model = patch(in_type(TESTERS["llama"].eager_model(num_hidden_layers=1), torch.float16), backend=backend)
        model.generate(self.ids, max_new_tokens=1, do_sample=True)
        self.assertEqual(self.kernels.called, runs_kernels)

    @parameterized.expand(["plain", "beams", "assisted"])
    def test_a_seed_gives_stocks_tokens(self, mode):
        def generate(model):
            draft = TESTERS["llama"].eager_model(num_hidden_layers=1)
            modes = {"plain": {}, "beams": {"num_beams": 2}, "assisted": {"assistant_model": draft}}
            details = {"return_dict_in_generate": True, "output_scores": True, "pad_token_id": PAD, "eos_token_id": END}
            torch.manual_seed(1)
            return model.generate(**alone(ROWS[0]), max_new_tokens=4, **SAMPLING, **details, **modes[mode])

        expected, actual = map(generate, self.models())
        self.assertTrue(self.kernels.called)
        self.assertEqual(actual.sequences.tolist(), expected.sequences.tolist())
        torch.testing.assert_close(actual.scores, expected.scores, atol=1e-3, rtol=0)

    def test_a_draft_model_applies_the_penalty_once(self):
        def first_draft(model, inputs):
            draft, outputs = TESTERS["llama"].eager_model(num_hidden_layers=1), []
            generate = draft.generate
            draft.generate = lambda **kwargs: outputs.append(generate(**kwargs)) or outputs[-1]
            model.generate(**inputs, max_new_tokens=2, pad_token_id=PAD, assistant_model=draft, repetition_penalty=1.5)
            return outputs[0].scores[0]

        inputs = padded(ROWS[:1], [[0, 1, 1, 1, 1, 1, 1]])
        expected, actual = (first_draft(model, inputs) for model in self.models())
        torch.testing.assert_close(actual, expected)

    def test_the_penalty_never_sees_padding(self):
        eager, ours = self.models()
        actual = scores(ours, padded(ROWS, MASKS["holes"]), repetition_penalty=1.5)
        expected = torch.cat([scores(eager, alone(row), repetition_penalty=1.5) for row in ROWS])
        self.assertTrue(self.kernels.called)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
