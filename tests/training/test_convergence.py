"""A real model's loss curve on real text."""

import unittest
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import SMOLLM2
from tests.testing_utils import require_hub, slow

STEPS, ROWS = 50, 2


@slow
@require_hub
class ConvergenceTest(unittest.TestCase):
    def losses(self, attention):
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="right")
        paragraphs = [" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")]
        paragraphs = [text for text in paragraphs if 80 < len(text) < 400]
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation=attention)
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        )
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-3), []
        for step in range(STEPS):
            batch = tokenizer(paragraphs[step * ROWS :][:ROWS], padding=True, return_tensors="pt")
            loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    def test_lora_follows_eager_within_one_percent(self):
        ours, eager = self.losses("flash_attention_2"), self.losses("eager")
        torch.testing.assert_close(ours, eager, rtol=0.01, atol=0)
        self.assertLess(ours[-10:].mean(), ours[:10].mean())
