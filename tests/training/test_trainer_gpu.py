"""`Trainer` on the GPU kernels in bf16: alone, under FSDP2, and over quantized weights."""

import os
import tempfile
import unittest
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from tests.testing_utils import assert_as_accurate, load_model, require_bitsandbytes, require_gpu
from tests.training.common import (
    FAMILIES,
    LOOPBACK,
    ROWS,
    logged,
    saved_model,
    training_arguments,
    word_tokenizer,
)
from transformers_fa2 import describe, fp8, patch

FLASH = "flash_attention_2"


def train(model, arguments):
    """The logits of every row after training. They show more than the losses, whose errors may cancel."""
    collator = DataCollatorForLanguageModeling(word_tokenizer(), mlm=False)
    logged(Trainer(model, TrainingArguments(**arguments), collator, [{"input_ids": row} for row in ROWS]), "loss")
    with torch.no_grad():
        return torch.cat([model(input_ids=torch.tensor([row], device="cuda")).logits[0].float().cpu() for row in ROWS])


def fsdp_worker(rank, folder, arguments, work):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", **LOOPBACK)
    dist.init_process_group("nccl", init_method=(work / "store").as_uri(), rank=0, world_size=1)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=FLASH)
    logits = train(model, arguments | {"fsdp": True})
    are_sharded = [isinstance(parameter, DTensor) for parameter in model.model.layers.parameters()]
    torch.save((logits, are_sharded, describe(model)), work / "result.pt")
    dist.destroy_process_group()


@require_gpu
class GpuTrainerTest(unittest.TestCase):
    def arguments(self, bf16=True):
        return training_arguments(self, use_cpu=False, bf16=bf16, gradient_checkpointing=True)

    def logits(self, folder, attention, prepare=lambda model: model, bf16=True, **loading):
        model = load_model(folder, attention, **loading)
        torch.manual_seed(0)
        return train(prepare(model), self.arguments(bf16))

    def assert_as_eager(self, ours, folder):
        assert_as_accurate(ours, self.logits(folder, "eager"), self.logits(folder, "eager", bf16=False), factor=3)

    @parameterized.expand(FAMILIES)
    def test_fused_loss(self, model_type):
        folder = saved_model(self, model_type)
        self.assert_as_eager(self.logits(folder, FLASH, lambda model: patch(model, fused_loss=True)), folder)

    def test_fsdp2(self):
        folder, work = saved_model(self, "llama"), Path(self.enterContext(tempfile.TemporaryDirectory()))
        torch.multiprocessing.spawn(fsdp_worker, (folder, self.arguments(), work))
        logits, are_sharded, description = torch.load(work / "result.pt")
        self.assertEqual(set(are_sharded), {True})
        self.assertIn("real tokens only: on", description)
        self.assert_as_eager(logits, folder)

    def check_lora(self, quantize=lambda model: model, **loading):
        folder, config = saved_model(self, "llama"), peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")

        def prepare(model):
            return peft.get_peft_model(quantize(model), config)

        ours, eager = (self.logits(folder, name, prepare, dtype=torch.bfloat16, **loading) for name in (FLASH, "eager"))
        exact = self.logits(folder, "eager", lambda model: peft.get_peft_model(model, config), bf16=False)
        assert_as_accurate(ours, eager, exact)

    def test_lora_over_fp8(self):
        self.check_lora(lambda model: fp8.quantize(model, kv_cache=False))

    @parameterized.expand([("load_in_4bit",), ("load_in_8bit",)])
    @require_bitsandbytes
    def test_lora_over_bitsandbytes(self, option):
        loading = {"quantization_config": BitsAndBytesConfig(**{option: True}), "device_map": 0}
        self.check_lora(peft.prepare_model_for_kbit_training, **loading)
