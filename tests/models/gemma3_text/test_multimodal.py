"""Gemma 3's decoder beside its vision tower."""

import copy
import unittest
from unittest import mock

import torch
import torch.nn.functional as F
from parameterized import parameterized
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Gemma3Config

from tests.mixins.checks import DETAILS, ChecksMixin, packed_inputs
from tests.model_tester import LEFT, RIGHT, Models, random_ids, randomized, tensor
from tests.models.gemma3_text import test_modeling_gemma3_text
from tests.testing_utils import DEVICE, on_every_backend, skip_in_reference_mode, skip_when_interpreted
from transformers_fa2 import FlashCache, describe, patch
from transformers_fa2.compat import CACHE
from transformers_fa2.runtime.cuda_graphs import graphs_of
from transformers_fa2.runtime.model_runner import ModelRunner

IMAGE_TOKEN = 2
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def with_images(mask, first_columns):
    """The inputs for one image of four tokens in each row."""
    mask, columns = tensor(mask), torch.arange(len(mask[0]), device=DEVICE) - tensor(first_columns)[:, None]
    is_image = (columns >= 0) & (columns < 4)
    pixels = torch.randn(len(mask), 3, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16().to(DEVICE)
    input_ids = random_ids(*mask.shape).masked_fill(is_image, IMAGE_TOKEN)
    return {"input_ids": input_ids, "attention_mask": mask, "token_type_ids": is_image.long(), "pixel_values": pixels}


@on_every_backend
class MultimodalGemma3Test(ChecksMixin, unittest.TestCase):
    def models(self, auto_class=AutoModelForCausalLM, text_options=None, **changes):
        skip_in_reference_mode(self)
        text = test_modeling_gemma3_text.Gemma3ModelTester().config(sliding_window=3, **text_options or {})
        vision = VISION | {"image_size": 8, "patch_size": 4}
        sizes = {"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN}
        config = Gemma3Config(text_config=text, vision_config=vision, **sizes, **changes)
        torch.manual_seed(0)
        eager = randomized(auto_class.from_config(config, attn_implementation="eager"))
        return Models.of(eager, self.backend, self.dtype)

    def tokens_in_the_layers(self, models, **inputs):
        mlp = type(models.ours.model.language_model.layers[0].mlp)
        with mock.patch.object(mlp, "fast_forward", autospec=True, side_effect=mlp.fast_forward) as forward:
            models.ours(**inputs)
        return {call.args[1].shape[:2].numel() for call in forward.call_args_list}

    @parameterized.expand([(False,), (True,)])
    def test_training_on_text_skips_padding_and_keeps_documents_apart(self, fused_loss):
        skip_when_interpreted(self)
        models, (inputs, input_ids, documents) = self.models(), packed_inputs()
        inputs["token_type_ids"] = torch.zeros_like(input_ids)  # as the processor gives them
        for model in models:
            model.model.vision_tower.requires_grad_(False)
            model.model.multi_modal_projector.requires_grad_(False)
        patch(models.ours, backend=self.backend, fused_loss=fused_loss)
        self.check_training(models, inputs, input_ids, documents)
        self.assertEqual(self.tokens_in_the_layers(models, **inputs), {10})
        self.assertIn("head skips the padding: on", describe(models.ours))

    def test_loss_with_images(self):
        skip_when_interpreted(self)
        models, inputs = self.models(), with_images([[1] * 8, [1] * 6 + [0] * 2], [2, 1])
        real = inputs["attention_mask"] > 0
        labels = inputs["input_ids"].masked_fill(~real, -100)
        output, targets = models.ours(**inputs, labels=labels), F.pad(labels[:, 1:], (0, 1), value=-100)
        models.assert_matches(output.logits[real], lambda m: m(**inputs).logits[real])
        models.assert_loss_matches(output.loss, lambda m: (m(**inputs).logits[real], targets[real]))

    @parameterized.expand([(None,), ("static",)])
    def test_generate_from_text(self, cache_implementation):
        skip_when_interpreted(self)
        models = self.models()
        output = self.check_generation(models, RIGHT, cache_implementation=cache_implementation)
        self.assertIsInstance(output[CACHE], FlashCache)

    @parameterized.expand([("left", [0] * 2 + [1] * 6, 3), ("right", [1] * 6 + [0] * 2, 1)])
    def test_generate_from_images_decodes_on_the_fast_path(self, name, second_row, image_column):
        if name != "left":
            skip_when_interpreted(self)
        models, inputs = self.models(), with_images([[1] * 8, second_row], [2, image_column])
        with mock.patch.object(ModelRunner, "decode", autospec=True, side_effect=ModelRunner.decode) as step:
            output = models.ours.generate(**inputs, max_new_tokens=3, **DETAILS)
        self.assertEqual(step.call_count, 2)
        self.assertEqual(len(graphs_of(models.ours.model.language_model)), self.has_graphs)

        def each_row_alone(model):
            real, types = F.pad(inputs["attention_mask"], (0, 2), value=1) > 0, F.pad(inputs["token_type_ids"], (0, 2))
            rows = zip(output.sequences[:, :-1], types, inputs["pixel_values"], real, strict=True)
            return torch.cat(
                [
                    model(ids[kept][None], pixels[None], token_type_ids=kinds[kept][None]).logits[:, -3:]
                    for ids, kinds, pixels, kept in rows
                ]
            )

        models.assert_matches(torch.stack(output.logits, 1), each_row_alone)

    @parameterized.expand([("position_ids", [[0, 1, 2, 3, 4, 5, 0, 1, 2]]), ("cu_seq_lens_q", [0, 6, 9])])
    def test_documents_stay_apart_beside_an_image(self, name, value):
        skip_when_interpreted(self)
        models, inputs = self.models(), with_images([[1] * 9], [1])
        logits, positions = models.ours(**inputs, **{name: tensor(value)}).logits, tensor([[6, 7, 8]])
        models.assert_matches(logits[:, 6:], lambda m: m(inputs["input_ids"][:, 6:], position_ids=positions).logits)

    def test_a_later_turn_never_loses_a_cached_image(self):
        skip_when_interpreted(self)
        models, inputs = self.models(), with_images([[1] * 8], [2])
        options = {"max_new_tokens": 2, "suppress_tokens": [IMAGE_TOKEN], **DETAILS}
        first = models.ours.generate(**inputs, **options)
        text = torch.cat((first.sequences, random_ids(1, 2, seed=1)), dim=1)
        images = {"pixel_values": inputs["pixel_values"], "token_type_ids": (text == IMAGE_TOKEN).long()}
        with self.assertRaisesRegex(ValueError, "with any images"):  # this would read the whole text again
            models.ours.generate(text, prompt_lookup_num_tokens=2, **options, **{CACHE: first[CACHE]})
        for given in ({}, images):
            second = models.ours.generate(text, **given, **options, **{CACHE: copy.deepcopy(first[CACHE])})
            models.assert_matches(second.logits[0], lambda m: m(text, **images).logits[:, -1])

    def test_a_hook_on_the_decoder_gets_stocks_masks(self):
        skip_when_interpreted(self)
        models, seen = self.models(), []
        models.ours.model.language_model.register_forward_pre_hook(
            lambda module, args, kwargs: seen.append(sorted(kwargs["attention_mask"])), with_kwargs=True
        )
        self.check_generation(models, LEFT)
        self.assertEqual(seen, [["full_attention", "sliding_attention"]] * 3)

    def test_a_bidirectional_decoder_follows_the_masks_that_stock_builds(self):
        skip_when_interpreted(self)
        models = self.models(text_options={"use_bidirectional_attention": True})
        input_ids, mask = random_ids(3, 6), tensor(RIGHT)
        models.assert_same_as_stock(lambda m: m(input_ids, attention_mask=mask).logits[mask > 0])

    def test_sequence_classification(self):
        skip_when_interpreted(self)
        models = self.models(AutoModelForSequenceClassification, num_labels=16)
        input_ids, mask = random_ids(3, 6), tensor(RIGHT)
        logits = models.ours(input_ids.masked_fill(mask == 0, 1), attention_mask=mask).logits
        models.assert_matches(logits, lambda m: m(input_ids * mask, attention_mask=mask).logits)
