"""Losses and gradients, the fused modules, and the head."""

import contextlib
import itertools
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from parameterized import parameterized
from transformers import DataCollatorWithFlattening

from tests.mixins.checks import packed_inputs
from tests.model_tester import LEFT, RIGHT, VOCAB_SIZE, Models, document_columns, next_token_terms, random_ids, tensor
from tests.testing_utils import DEVICE, skip_when_interpreted, skip_with_experts
from transformers_fa2 import describe, patch


class TrainingTesterMixin:
    @parameterized.expand([("left", LEFT), ("right", RIGHT), ("none", [[1] * 6] * 3)])
    def test_padded_gradients(self, _, mask):
        input_ids, mask = random_ids(3, 6), tensor(mask)
        inputs = {"input_ids": input_ids, "attention_mask": mask, "labels": input_ids.masked_fill(mask == 0, -100)}
        self.check_training(self.models(), inputs, input_ids, mask)

    @parameterized.expand([(False,), (True,)])
    def test_flattening_collator_gives_the_padded_gradients(self, with_offsets):
        input_ids = random_ids(3, 6)
        examples = [{"input_ids": input_ids[row, columns].tolist()} for row, columns in document_columns(RIGHT)]
        batch = DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)(examples)
        inputs = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}
        self.check_training(self.models(), inputs, input_ids, RIGHT)

    @parameterized.expand([("labels",), ("shift_labels",)])
    def test_no_loss_from_padding_or_across_documents(self, name):
        input_ids, documents = random_ids(2, 6), [[0, 0, 1, 1, 2, 2], [1, 2, 2, 2, 3, 3]]
        labels = {"labels": input_ids.clone(), "shift_labels": F.pad(input_ids[:, 1:], (0, 1), value=-100)}
        inputs = {"input_ids": input_ids, "attention_mask": tensor(documents), "labels": input_ids, name: labels[name]}
        self.check_training(self.models(), inputs, input_ids, documents)
        self.assertTrue(torch.equal(labels["labels"], input_ids))

    def test_a_labelled_pad_after_the_last_token_is_a_term_and_the_count_is_as_given(self):
        model, input_ids = self.models().ours, random_ids(1, 5)
        output = model(input_ids, tensor([[1, 1, 1, 0, 0]]), labels=input_ids, num_items_in_batch=10)
        total = F.cross_entropy(output.logits[0, :3].float(), input_ids[0, 1:4], reduction="sum")
        torch.testing.assert_close(output.loss, total / 10)

    def test_no_dropout_in_eval_mode(self):
        self.check_batch(self.models(attention_dropout=0.5), [[0, 1, 1, 1]], {"attention_mask": [[0, 1, 1, 1]]})

    @parameterized.expand([(False,), (True,)])
    def test_dropout_under_gradient_checkpointing(self, reentrant):
        input_ids, mask = random_ids(1, 9), tensor([[0] + [1] * 8])
        gradients = []
        for dropout, checkpointing in ((0.0, False), (0.5, False), (0.5, True)):
            model = self.models(attention_dropout=dropout).ours.train()
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            torch.manual_seed(3)
            model(input_ids, mask, labels=input_ids, use_cache=False).loss.backward()
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        self.assertFalse(torch.allclose(gradients[0], gradients[1], atol=1e-2))
        torch.testing.assert_close(gradients[1], gradients[2])

    def head_inputs(self, model, **inputs):
        """The output, and the tokens in each of the head's products."""
        with mock.patch("torch.nn.functional.linear", wraps=F.linear) as linear:
            output = model(**inputs)
        return output, [
            call.args[0][..., 0].numel() for call in linear.call_args_list if len(call.args[1]) == VOCAB_SIZE
        ]

    def with_fused_loss(self, models):
        patch(models.ours, backend=self.backend, fused_loss=True)
        return models

    def test_the_head_sees_only_real_tokens(self):
        model, inputs = self.models().ours, packed_inputs()[0]
        for labels in (inputs.pop("labels"), None):
            output, tokens = self.head_inputs(model, **inputs, labels=labels)
            self.assertEqual((output.logits.shape, output.logits.dtype, tokens), ((2, 6, VOCAB_SIZE), self.dtype, [10]))

    def test_a_loss_of_the_users_on_the_returned_logits(self):
        models, input_ids, mask = self.models(), random_ids(3, 6), tensor(RIGHT)
        for model in models:
            output = model.train()(input_ids, mask, labels=input_ids.masked_fill(mask == 0, -100))
            output.loss.backward(retain_graph=True)
            output.logits[mask > 0].float().square().mean().backward()
        models.assert_gradients_match()

    @parameterized.expand([("labels",), ("shift_labels",)])
    def test_fused_loss(self, name):
        inputs, input_ids, documents = packed_inputs()
        if name == "shift_labels":
            inputs |= {"labels": torch.zeros_like(input_ids), name: F.pad(input_ids[:, 1:], (0, 1), value=-100)}
        self.check_training(self.with_fused_loss(self.models(tie_word_embeddings=True)), inputs, input_ids, documents)

    def test_fused_loss_holds_a_part_of_the_logits(self):
        model, inputs = self.with_fused_loss(self.models()).ours.train(), packed_inputs()[0]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it.shape) or it, lambda it: it):
            output, tokens = self.head_inputs(model, **inputs)
        self.assertEqual((output.logits, output.hidden_states, sum(tokens), max(tokens)), (None, None, 10, 2))
        self.assertFalse([shape for shape in saved if shape[-1:] == (VOCAB_SIZE,) and shape.numel()])
        self.assertIn("loss without the whole logits: on", describe(model))
        self.assertEqual(model(inputs["input_ids"]).logits.shape, (2, 6, VOCAB_SIZE))
        self.assertEqual(model.eval()(**inputs).logits.shape, (2, 6, VOCAB_SIZE))

    @parameterized.expand([(False,), (True,)])
    def test_the_losses_options_keep_their_meaning(self, fused_loss):
        skip_when_interpreted(self)
        models, input_ids = self.models(), random_ids(2, 6)
        patch(models.ours.train(), backend=self.backend, fused_loss=fused_loss)
        for options in (
            {"labels": input_ids, "num_items_in_batch": 7},
            {"labels": input_ids, "num_items_in_batch": tensor(7), "ignore_index": input_ids[0, 2].item()},
            {"labels": input_ids[:, -4:], "logits_to_keep": 4},
            {"labels": input_ids, "shift_labels": input_ids[:, :2].flatten(), "logits_to_keep": tensor([4, 1])},
        ):
            with self.subTest(list(options)):
                logits = models.ours(input_ids, logits_to_keep=options.get("logits_to_keep", 0)).logits
                expected = models.plain.loss_function(logits, vocab_size=VOCAB_SIZE, **options)
                tolerance = max(torch.finfo(self.dtype).eps, 1e-6)  # a product of other rows may round the other way
                torch.testing.assert_close(models.ours(input_ids, **options).loss, expected, rtol=tolerance, atol=0)
        loss, *rest = models.ours(input_ids, labels=input_ids * 0 - 100, output_hidden_states=True, return_dict=False)
        self.assertEqual((loss.item(), len(rest), len(rest[-1])), (0, 3 - fused_loss, 3))
        with self.assertRaisesRegex(ValueError, r"labels has shape \(2, 5\).*\(2, 6\)"):
            models.ours(input_ids, labels=input_ids[:, 1:])

    def test_fused_loss_with_an_adapter_on_the_head_and_checkpointing(self):
        skip_when_interpreted(self)
        config = peft.LoraConfig(r=4, target_modules=[*self.tester.lora_targets, "lm_head"], init_lora_weights=False)
        models = Models.of(peft.get_peft_model(self.tester.eager_model(), config), self.backend, self.dtype)
        self.with_fused_loss(models).ours.gradient_checkpointing_enable()
        self.assertIn("loss without the whole logits: on", describe(models.ours))
        self.check_training(models, *packed_inputs())

    @parameterized.expand([(False,), (True,)])
    def test_training_under_autocast(self, fused_loss):
        skip_when_interpreted(self)
        models = self.tester.models(self.backend, torch.float32)
        patch(models.ours, backend=self.backend, fused_loss=fused_loss)
        with torch.autocast(DEVICE.type, self.half):
            inputs, input_ids, documents = packed_inputs()
            losses = [models.ours.train()(**inputs).loss]
            losses += [F.cross_entropy(*next_token_terms(model, input_ids, documents)) for model in models[1:]]
        sum(losses).backward()
        models.assert_gradients_match()

    @parameterized.expand(itertools.product(("lm_head", "model", "loss_function"), (False, True)))
    def test_a_users_code_around_the_head(self, place, fused_loss):
        skip_when_interpreted(self)
        models, input_ids, mask = self.models(), random_ids(3, 6), tensor(RIGHT)
        patch(models.ours, backend=self.backend, fused_loss=fused_loss)

        def scale_a_row(module, args, output):
            (output if place == "lm_head" else output.last_hidden_state)[1].mul_(3)

        for model in models:
            if place == "loss_function":
                model.loss_function = lambda logits, *args, **kwargs: logits[1, :3].float().square().mean()
            else:
                getattr(model, place).register_forward_hook(scale_a_row)
            model.train()(input_ids, mask, labels=input_ids.masked_fill(mask == 0, -100)).loss.backward()
        models.assert_gradients_match()
        self.assertIn("head skips the padding: off, because", describe(models.ours))

    def test_hooks_may_go_before_the_checkpointed_backward_pass(self):
        models, input_ids = (
            Models.of(self.lora_model(target_modules="all-linear"), self.backend, self.dtype),
            random_ids(1, 4),
        )
        calls = []
        for model in models:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
            seen = []
            with contextlib.ExitStack() as hooks:
                for module in model.get_base_model().model.layers[0].modules():
                    hooks.enter_context(module.register_forward_hook(lambda *arguments, seen=seen: seen.append(1)))
                loss = model(input_ids, labels=input_ids).loss
            loss.backward()
            calls.append(len(seen))
        self.assertEqual(calls[0], calls[1])
        models.assert_gradients_match()

    def mixed_lora_models(self, eager):
        """A 16-bit base, with fp32 adapters where PEFT's default is safe without loss scaling."""
        models = Models.of(eager, self.backend, self.dtype)
        for model in models[:2] if self.dtype == torch.bfloat16 else ():
            for name, parameter in model.named_parameters():
                parameter.data = parameter.data.float() if "lora_" in name else parameter.data
        return models

    def test_lora_gradients_with_two_adapters(self):
        eager = self.lora_model(("a", "b"), target_modules="all-linear", lora_alpha=3, use_rslora=True)
        eager.base_model.set_adapter(["a", "b"])
        models, (inputs, *documents) = self.mixed_lora_models(eager), packed_inputs()
        self.check_training(models, inputs, *documents)
        is_fused = self.backend in ("triton", "auto")
        self.assertEqual("LoRA: two 16-bit products" in describe(models.ours), is_fused)
        with mock.patch.object(peft.tuners.lora.Linear, "_check_forward_args") as entered:
            models.ours(**inputs)
        self.assertEqual(entered.called, not is_fused)

    def test_lora_that_is_scaled_disabled_merged_or_biased(self):
        skip_when_interpreted(self)
        models = self.mixed_lora_models(self.lora_model(lora_dropout=0.5))
        for context in (lambda m: peft.helpers.rescale_adapter_scale(m, 0.25), lambda m: m.disable_adapter()):
            with contextlib.ExitStack() as stack:
                for model in models:
                    stack.enter_context(context(model))
                self.check_left_padded(models)
        first, second = (models.ours.train()(random_ids(1, 4)).logits for _ in range(2))
        self.assertFalse(torch.equal(first, second))
        for model in models:
            model.eval().merge_adapter()
        self.check_left_padded(models)
        self.check_left_padded(self.mixed_lora_models(self.lora_model(lora_bias=True)))

    def test_hooks_inside_the_mlp_keep_what_they_saw(self):
        skip_with_experts(self)
        models, input_ids, parts = self.models(), random_ids(1, 4), self.tester.attention_class.spec

        def seen_after_backward(model):
            seen = []
            for layer, name in zip(model.model.layers, (parts.mlp_inputs[0], parts.activation), strict=True):
                getattr(layer.mlp, name).register_forward_hook(lambda module, args, output: seen.append(output))
            with torch.enable_grad():
                model(input_ids, labels=input_ids).loss.backward()
            return torch.cat(seen, dim=-1).detach()

        models.assert_same_as_stock(seen_after_backward)
