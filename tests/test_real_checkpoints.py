"""Trained weights against stock eager attention."""

import gc
import importlib.util
import unittest
from unittest import mock

import torch
import torch.nn.functional as F
from parameterized import parameterized
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSpeechSeq2Seq, AutoTokenizer, pipeline

from tests.checkpoints import PHI, SMOLLM2, TEXTS, smollm2_slice
from tests.mixins.checks import DETAILS, logits_alone
from tests.model_tester import Models, alone, next_token_terms, tensor
from tests.testing_utils import (
    DEVICE,
    ON_GPU,
    RUN_SLOW,
    assert_as_accurate,
    load_model,
    on_every_backend,
    require_hub,
    skip_when_interpreted,
    slow,
)
from transformers_fa2 import FlashCache, LlamaFlashAttention2, patch
from transformers_fa2.attention import function
from transformers_fa2.compat import CACHE
from transformers_fa2.models import FAMILIES


@on_every_backend
class SmolLM2SliceTest(unittest.TestCase):
    def setUp(self):
        if not RUN_SLOW:
            skip_when_interpreted(self)
        folder, rows = smollm2_slice()
        eager = load_model(folder, "eager", dtype=torch.float32)
        self.models = Models.of(eager.to(DEVICE), self.backend, self.dtype)
        rows[-1] *= 3 if ON_GPU else 1  # enough for the Hopper kernels
        self.input_ids = pad_sequence([tensor(row) for row in rows[1:]], True, -1, "left")
        self.mask = (self.input_ids >= 0).long()
        self.input_ids = self.input_ids.clamp(min=0)

    def test_logits_and_gradients(self):
        models, input_ids, mask = self.models, self.input_ids, self.mask
        output = models.ours(input_ids, mask, labels=input_ids)
        models.assert_matches(output.logits[mask > 0], lambda m: alone(m, input_ids, mask))
        output.loss.backward()
        for model in models[1:]:
            logits, targets = next_token_terms(model, input_ids, mask)
            F.cross_entropy(logits.float(), targets).backward()
        models.assert_gradients_match()

    def test_generate(self):
        settings = {"max_new_tokens": 3, "eos_token_id": None, **DETAILS}
        output = self.models.ours.generate(self.input_ids, attention_mask=self.mask, **settings)
        self.models.assert_matches(
            torch.stack(output.logits, 1), lambda m: logits_alone(m, output.sequences, self.mask, 3)
        )


@require_hub
class WholeCheckpointTest(unittest.TestCase):
    @torch.no_grad()
    def check_against_eager(self, name):
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="flash_attention_2")
        model.to(DEVICE)
        batch = tokenizer(TEXTS[:3], padding=True, return_tensors="pt").to(DEVICE)
        rows = [tensor([row]) for row in tokenizer(TEXTS[:3]).input_ids]
        positions = torch.cat([torch.arange(row.shape[1], device=DEVICE) for row in rows])[None]
        padded = model(**batch, position_ids=batch.attention_mask.cumsum(1) - 1).logits[batch.attention_mask > 0]
        packed = model(torch.cat(rows, dim=1), position_ids=positions).logits[0]
        tokens = model.generate(**batch, max_new_tokens=8, eos_token_id=None, pad_token_id=0)[:, -8:]

        model.set_attn_implementation("eager")
        expected = torch.cat([model(row).logits[0] for row in rows])
        torch.testing.assert_close(padded, expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(packed, expected, atol=1e-3, rtol=0)
        for row, continued in zip(rows, tokens, strict=True):
            stock = model.generate(row, max_new_tokens=8, eos_token_id=None, pad_token_id=0)
            self.assertEqual(continued.tolist(), stock[0, -8:].tolist())

    def test_smollm2(self):
        self.check_against_eager(SMOLLM2)

    @slow
    def test_phi_1_5(self):
        self.check_against_eager(PHI)

    def test_pipeline(self):
        ours, stock = (
            pipeline("text-generation", SMOLLM2, dtype=torch.float32, model_kwargs={"attn_implementation": name})
            for name in ("flash_attention_2", "eager")
        )
        self.assertIsInstance(ours.model.model.layers[0].self_attn, LlamaFlashAttention2)
        settings = {"max_new_tokens": 6, "do_sample": False}
        self.assertEqual(ours(TEXTS[:2], batch_size=2, **settings), stock(TEXTS[:2], **settings))


@slow
@require_hub
class LargeCheckpointTest(unittest.TestCase):
    """Each takes 10 to 12 GB in fp32, so one copy of the model is switched between the two attentions."""

    @parameterized.expand([("smollm3", "HuggingFaceTB/SmolLM3-3B"), ("granite", "ibm-granite/granite-3.3-2b-instruct")])
    @torch.no_grad()
    def test_logits_and_greedy_tokens(self, family, name):
        self.addCleanup(gc.collect)  # the next checkpoint may not fit beside this one
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        batch = tokenizer(TEXTS[:2], padding=True, return_tensors="pt").to(DEVICE)
        self.assertFalse(batch.attention_mask.all())
        model = load_model(name, "eager", dtype=torch.float32).to(DEVICE)

        def run():
            generated = model.generate(**batch, max_new_tokens=4, do_sample=False, eos_token_id=None, **DETAILS)
            return model(**batch).logits[batch.attention_mask > 0], generated

        expected_logits, expected = run()
        patch(model)
        self.assertEqual(type(model.model.layers[0].self_attn).__name__, FAMILIES[family])
        logits, generated = run()
        self.assertIsInstance(generated[CACHE], FlashCache)
        torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
        torch.testing.assert_close(generated.logits, expected.logits, atol=1e-3, rtol=0)
        self.assertEqual(generated.sequences.tolist(), expected.sequences.tolist())


@require_hub
class OtherArchitecturesTest(unittest.TestCase):
    """Each is held to `sdpa`, on a text that is long enough for its real tokens to be gathered, and on short ones."""

    texts = [" ".join(TEXTS * 4), *TEXTS[:2]]

    def setUp(self):
        self.enterContext(torch.no_grad())
        self.attend = self.enterContext(mock.patch.object(function, "_attend", wraps=function._attend))

    def assert_as_on_sdpa(self, auto_class, name, run):
        model = auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="flash_attention_2").to(
            DEVICE
        )
        ours = run(model)
        self.attend.assert_called()
        model.set_attn_implementation("sdpa")
        assert_as_accurate(ours, run(model), run(model.double()), factor=3)

    def test_modernbert(self):
        name = "answerdotai/ModernBERT-base"
        batch = AutoTokenizer.from_pretrained(name)(self.texts, padding=True, return_tensors="pt").to(DEVICE)
        self.assertGreater(batch.input_ids.shape[1], function.MAX_MASKED_LENGTH)
        self.assert_as_on_sdpa(AutoModelForMaskedLM, name, lambda m: m(**batch).logits[batch.attention_mask > 0])

    def test_gpt2(self):
        name = "openai-community/gpt2"
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
        batch = tokenizer(self.texts, padding=True, return_tensors="pt").to(DEVICE)
        self.assert_as_on_sdpa(
            AutoModelForCausalLM, name, lambda m: torch.stack(m.generate(**batch, max_new_tokens=4, **DETAILS).logits)
        )

    def test_whisper(self):
        features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)).to(DEVICE) / 4
        settings = {"language": "en", "max_new_tokens": 4, **DETAILS}
        self.assert_as_on_sdpa(
            AutoModelForSpeechSeq2Seq,
            "openai/whisper-tiny",
            lambda m: torch.stack(m.generate(features.to(m.dtype), **settings).logits),
        )

    @parameterized.expand([("minilm", "sentence-transformers/all-MiniLM-L6-v2"), ("llama", SMOLLM2)])
    @unittest.skipUnless(importlib.util.find_spec("sentence_transformers"), "needs sentence-transformers")
    def test_sentence_transformers_takes_its_unpadded_path(self, _, name):
        from sentence_transformers import SentenceTransformer

        ours, stock = (
            SentenceTransformer(name, model_kwargs={"dtype": torch.float32, "attn_implementation": attention})
            for attention in ("flash_attention_2", "sdpa")
        )
        self.assertTrue(ours[0].can_flatten_inputs)
        torch.testing.assert_close(
            *(model.encode(TEXTS[:3], convert_to_tensor=True) for model in (ours, stock)), atol=1e-4, rtol=1e-4
        )
        self.assertEqual({len(call.args[1]) for call in self.attend.call_args_list}, {1})  # the three texts are one row
