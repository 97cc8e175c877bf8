"""`Trainer`, with PEFT, bitsandbytes and FP8, against stock eager attention."""

import itertools
import os
import unittest
from unittest import mock

import peft
import torch
from parameterized import parameterized
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

from tests.testing_utils import assert_as_accurate, load_model, require_bitsandbytes
from tests.training.common import FAMILIES, ROWS, TESTERS, logged, saved_model, training_arguments, word_tokenizer
from transformers_fa2 import fp8, patch

FLASH = "flash_attention_2"


class TrainerTest(unittest.TestCase):
    def losses(self, model_type, attention, prepare=lambda model: model, loading=None, collator=None, **arguments):
        folder = saved_model(self, model_type)
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, **loading or {})
        torch.manual_seed(0)
        trainer = Trainer(
            prepare(model),
            TrainingArguments(**training_arguments(self, **arguments)),
            collator or DataCollatorForLanguageModeling(word_tokenizer(), mlm=False),
            [{"input_ids": row} for row in ROWS],
        )
        losses = torch.tensor(logged(trainer, "loss"))
        self.assertEqual(len(losses.unique()), 3)
        return losses

    def assert_like_eager(self, model_type, *arguments, **settings):
        ours, eager = (self.losses(model_type, name, *arguments, **settings) for name in (FLASH, "eager"))
        torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)

    def lora(self, model_type, **settings):
        config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=TESTERS[model_type].lora_targets, **settings)
        return lambda model: peft.get_peft_model(model, config)

    @parameterized.expand(itertools.product(FAMILIES, (False, True)))
    def test_accumulation_with_checkpointing(self, model_type, reentrant):
        self.assert_like_eager(
            model_type,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        )

    @parameterized.expand(FAMILIES)
    def test_packed_batches_train_as_padded_ones(self, model_type):
        ours = self.losses(model_type, FLASH, collator=DataCollatorWithFlattening())
        torch.testing.assert_close(ours, self.losses(model_type, "eager"), atol=1e-3, rtol=0)

    @parameterized.expand(
        itertools.product(
            ("left", "packed"),
            (
                {},
                {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
                {"label_smoothing_factor": 0.1},
            ),
        )
    )
    def test_only_the_terms_that_the_loss_keeps_are_counted(self, layout, arguments):
        """Both collators leave a label on each document's first token, which nothing in that document predicts."""

        def packed(examples):
            batch = DataCollatorWithFlattening()(examples)
            return batch | {"labels": batch["input_ids"]}

        left = DataCollatorForLanguageModeling(word_tokenizer(padding_side="left"), mlm=False)
        ours = self.losses("llama", FLASH, self.lora("llama"), None, left if layout == "left" else packed, **arguments)
        torch.testing.assert_close(
            ours, self.losses("llama", "eager", self.lora("llama"), **arguments), atol=1e-3, rtol=0
        )

    def test_evaluation_with_fused_loss_has_logits_and_the_right_loss(self):
        def evaluate(attention, side):
            model = load_model(saved_model(self, "llama"), attention)
            return Trainer(
                patch(model, fused_loss=True) if attention == FLASH else model,
                TrainingArguments(**training_arguments(self)),
                DataCollatorForLanguageModeling(word_tokenizer(padding_side=side), mlm=False),
                compute_metrics=lambda result: {"vocabulary": result.predictions.shape[-1]},
            ).evaluate([{"input_ids": row} for row in ROWS])

        ours, eager = evaluate(FLASH, "left"), evaluate("eager", "right")
        self.assertEqual(ours["eval_vocabulary"], eager["eval_vocabulary"])
        self.assertAlmostEqual(ours["eval_loss"], eager["eval_loss"], delta=1e-3)

    @parameterized.expand(itertools.product(FAMILIES, ("lora", "dora", "prefix")))
    def test_peft(self, model_type, kind):
        prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        if kind == "prefix":
            self.assert_like_eager(model_type, lambda model: peft.get_peft_model(model, prefix))
        else:
            self.assert_like_eager(
                model_type, self.lora(model_type, use_dora=kind == "dora"), gradient_checkpointing=True
            )

    @parameterized.expand(itertools.product(("llama", "persimmon"), ("load_in_4bit", "load_in_8bit")))
    @require_bitsandbytes
    def test_lora_over_bitsandbytes(self, model_type, option):
        def prepare(model):
            return self.lora(model_type)(peft.prepare_model_for_kbit_training(model))

        loading = {"quantization_config": BitsAndBytesConfig(**{option: True}), "device_map": "cpu"}
        ours, eager = (self.losses(model_type, name, prepare, loading) for name in (FLASH, "eager"))
        unquantized = self.losses(model_type, "eager", self.lora(model_type))
        assert_as_accurate(ours, unquantized, eager, factor=1)

    @parameterized.expand(FAMILIES)
    def test_lora_over_fp8(self, model_type):
        def prepare(model):
            return self.lora(model_type)(fp8.quantize(model, kv_cache=False))

        ours, eager = (self.losses(model_type, name, prepare, gradient_checkpointing=True) for name in (FLASH, "eager"))
        assert_as_accurate(ours, self.losses(model_type, "eager", self.lora(model_type)), eager, factor=1)

    @parameterized.expand(FAMILIES)
    def test_autocast(self, model_type):
        ours, plain = (self.losses(model_type, name, bf16=True) for name in (FLASH, "eager"))
        assert_as_accurate(ours, plain, self.losses(model_type, "eager"), factor=3)

    def test_full_determinism(self):
        self.addCleanup(torch.use_deterministic_algorithms, False)
        self.enterContext(mock.patch.dict(os.environ))
        self.enterContext(torch.backends.cudnn.flags(enabled=True))
        loading = {"attention_dropout": 0.2}
        first, second = (self.losses("llama", FLASH, loading=loading, full_determinism=True) for _ in range(2))
        self.assertTrue(torch.equal(first, second))
