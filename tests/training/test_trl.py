"""TRL's trainers against the same trainers on stock eager attention."""

import importlib.util
import itertools
import tempfile
import unittest

import peft
import torch
from parameterized import parameterized
from transformers import AutoModelForCausalLM

from tests.fast_paths import assert_fast_paths_are_on
from tests.testing_utils import DEVICE, ON_GPU, load_model
from tests.training.common import FAMILIES, TEXTS, logged, saved_model, training_arguments, word_tokenizer
from transformers_fa2.runtime.cuda_graphs import graphs_of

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

    @parameterized.expand(itertools.product(FAMILIES, ("padded", "packing", "padding_free")))
    def test_sft(self, model_type, layout):
        """A step takes all the texts, so that every layout has the loss of the padded one. TRL uses its own head."""
        padded = {"per_device_train_batch_size": len(TEXTS), "max_length": None}
        changes = {"padded": {}, "packing": {"packing": True, "max_length": 24}, "padding_free": {"padding_free": True}}
        ours = self.run_trainer("SFT", model_type, "flash_attention_2", {"text": TEXTS}, padded | changes[layout])
        eager = self.run_trainer("SFT", model_type, "eager", {"text": TEXTS}, padded)
        torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)
        self.assertLess(ours[-1], ours[0])

    @parameterized.expand([("SFT", "text", True), ("GRPO", "prompt", True), ("GRPO", "prompt", False)])
    def test_the_defaults_leave_the_fast_paths_on(self, method, column, with_lora):
        model = load_model(saved_model(self, "llama"), "flash_attention_2", dtype=torch.bfloat16, device_map=DEVICE)
        folder = self.enterContext(tempfile.TemporaryDirectory())
        reward = {"reward_funcs": lambda completion_ids, **kwargs: [sum(ids) / 100 for ids in completion_ids]}
        short = {"max_completion_length": 4} if method == "GRPO" else {}
        trainer = getattr(trl, f"{method}Trainer")(
            model,
            args=getattr(trl, f"{method}Config")(folder, max_steps=1, use_cpu=not ON_GPU, **short),
            train_dataset=Dataset.from_dict({column: TEXTS}),
            processing_class=word_tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if with_lora else None,
            **(reward if method == "GRPO" else {}),
        )
        trainer.train()
        self.assertEqual(len(graphs_of(model.model)) > 0, ON_GPU and method == "GRPO")  # of its rollouts
        assert_fast_paths_are_on(trainer.model)
        if with_lora:
            assert_fast_paths_are_on(trainer.model.merge_and_unload())

    @parameterized.expand(FAMILIES)
    def test_dpo(self, model_type):
        columns = {
            "prompt": TEXTS[:4],
            "chosen": [f" {text}" for text in TEXTS[4:]],
            "rejected": [f" {text}" for text in TEXTS[2:6]],
        }
        ours, eager = (self.run_trainer("DPO", model_type, name, columns, {}) for name in IMPLEMENTATIONS)
        torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)
        self.assertLess(ours[-1], ours[0])

    @parameterized.expand(FAMILIES)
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
