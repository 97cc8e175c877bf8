"""TRL's trainers against the same trainers on stock eager attention."""

import importlib.util
import itertools
import unittest

import torch
from parameterized import parameterized
from transformers import AutoModelForCausalLM

from tests.training.common import TESTERS, TEXTS, logged, saved_model, training_arguments, word_tokenizer

if HAS_TRL := importlib.util.find_spec("trl"):
    import trl
    from datasets import Dataset

IMPLEMENTATIONS = ("flash_attention_2", "eager")


@unittest.skipUnless(HAS_TRL, "needs TRL")
class TrlTest(unittest.TestCase):
    def run_trainer(self, method, model_type, attention, columns, arguments, names=("loss",), **more):
        model = AutoModelForCausalLM.from_pretrained(saved_model(self, model_type), attn_implementation=attention)
        trainer = getattr(trl, f"{method}Trainer")(
            model,
            args=getattr(trl, f"{method}Config")(**training_arguments(self, **arguments)),
            train_dataset=Dataset.from_dict(columns),
            processing_class=word_tokenizer(),
            **more,
        )
        return torch.tensor(logged(trainer, *names))

    @parameterized.expand(itertools.product(TESTERS, ("padded", "packing", "padding_free")))
    def test_sft(self, model_type, layout):
        """A step takes all the texts, so that every layout has the loss of the padded one. TRL uses its own head."""
        padded = {"per_device_train_batch_size": len(TEXTS), "max_length": None}
        changes = {"padded": {}, "packing": {"packing": True, "max_length": 24}, "padding_free": {"padding_free": True}}
        ours = self.run_trainer("SFT", model_type, "flash_attention_2", {"text": TEXTS}, padded | changes[layout])
        eager = self.run_trainer("SFT", model_type, "eager", {"text": TEXTS}, padded)
        torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)
        self.assertLess(ours[-1], ours[0])

    @parameterized.expand(TESTERS)
    def test_dpo(self, model_type):
        columns = {
            "prompt": TEXTS[:4],
            "chosen": [f" {text}" for text in TEXTS[4:]],
            "rejected": [f" {text}" for text in TEXTS[2:6]],
        }
        ours, eager = (self.run_trainer("DPO", model_type, name, columns, {}) for name in IMPLEMENTATIONS)
        torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)
        self.assertLess(ours[-1], ours[0])

    @parameterized.expand(TESTERS)
    def test_grpo(self, model_type):
        """From one seed both sample the same completions, so their rewards and gradients agree."""

        def reward(completion_ids, **kwargs):
            return [sum(tokens) / 100 for tokens in completion_ids]

        arguments = {"num_generations": 2, "max_completion_length": 4, "max_steps": 2, "max_grad_norm": 1.0}
        settings = {"prompt": TEXTS}, arguments, ("reward", "grad_norm")
        ours, eager = (
            self.run_trainer("GRPO", model_type, name, *settings, reward_funcs=reward) for name in IMPLEMENTATIONS
        )
        torch.testing.assert_close(ours, eager, atol=1e-3, rtol=1e-3)
        self.assertGreater(ours.min(), 0)
