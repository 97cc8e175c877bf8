"""Other people's code runs: wrappers of the attention function, replaced names, and hooks that edit the cache."""

import unittest
from unittest import mock

import torch
from parameterized import parameterized
from transformers import AttentionInterface, DynamicCache, modeling_flash_attention_utils
from transformers.integrations import flash_attention
from transformers.models.llama import modeling_llama

from tests.mixins.checks import DETAILS, ChecksMixin
from tests.model_tester import LEFT, RIGHT, Models, random_ids, tensor
from tests.other_architectures import exaone4
from tests.testing_utils import DEVICE, ON_GPU
from tests.training.common import TESTERS
from transformers_fa2 import FlashCache, describe, patch
from transformers_fa2.compat import CACHE

FLASH = "flash_attention_2"
DOCUMENTS = [[0, 1, 1, 2, 2, 2], [1, 1, 1, 1, 2, 2]]


def halve_attention(models):
    """Halving each attention's output projection is what a wrapper that halves the output does."""
    for model in models[1:]:
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.data /= 2


class OtherCodeTest(ChecksMixin, unittest.TestCase):
    tester, backend, dtype = TESTERS["llama"], "auto", torch.bfloat16 if ON_GPU else torch.float32

    def install_wrapper(self, place, wrap):
        """`wrap(original, length_dim)` makes the wrapper, for states that have their length in that dimension."""
        if place == "interface":
            wrapper = wrap(AttentionInterface()[FLASH], 2)
            self.enterContext(mock.patch.dict(AttentionInterface._global_mapping, {FLASH: wrapper}))
        else:
            file = flash_attention if place == "integrations" else modeling_flash_attention_utils
            self.enterContext(
                mock.patch.object(file, "_flash_attention_forward", wrap(file._flash_attention_forward, 1))
            )

    def check_every_path(self, models):
        self.check_batch(models, DOCUMENTS, {"attention_mask": DOCUMENTS})
        self.check_batch(models, [[1, 1, 2, 2]], {"attention_mask": [[1, 1, 2, 2]]})
        self.check_batch(models, [[1, 1, 2, 2]] * 2, {"position_ids": [[0, 1, 0, 1]]})
        self.check_generation(models, LEFT)
        self.check_steps(models, [[1] * 5], [3, 2], self.cache("static", models.ours.config))

    @parameterized.expand(
        [(place, family) for place in ("interface", "integrations", "utils") for family in (True, False)]
    )
    def test_a_wrapper_runs_and_calls_through(self, place, is_family):
        def halving(original, _):
            def wrapper(*args, **kwargs):
                output = original(*args, **kwargs)
                return (output[0] / 2, None) if isinstance(output, tuple) else output / 2

            return wrapper

        models = self.models() if is_family else Models.of(exaone4(), self.backend, self.dtype)
        models.ours.generate(random_ids(3, 6), max_new_tokens=3)  # on a GPU this leaves a graph
        halve_attention(models)
        self.install_wrapper(place, halving)
        self.check_every_path(models)
        self.assertIn("another attention function has been installed", describe(models.ours))
        if is_family:
            self.check_generation(models, RIGHT, **{CACHE: FlashCache(models.ours.config)})
            patch(models.ours, keep_padding=False)
            self.check_generation(models, LEFT)

    @parameterized.expand(["interface", "integrations"])
    def test_a_wrapper_may_gather_a_longer_sequence(self, place):
        """As sequence parallelism does. Here the other rank's part is a document of zeros that comes first."""

        def gathering(original, dim):
            def wrapper(*args, position_ids, **kwargs):
                *module, query, key, value, mask = args
                self.assertIsNone(mask)
                states = (torch.cat((torch.zeros_like(it), it), dim) for it in (query, key, value))
                kwargs["position_ids"], length = position_ids.repeat(1, 2), query.shape[dim]
                output = original(*module, *states, mask, **kwargs)
                return (output[0][:, length:], None) if module else output[:, length:]

            return wrapper

        self.install_wrapper(place, gathering)
        self.check_batch(self.models(), [[1, 1, 1, 2, 2]], {"position_ids": [[0, 1, 2, 0, 1]]})

    @parameterized.expand(["forward", "apply_rotary_pos_emb", "rotate_half"])
    def test_a_replaced_name_runs(self, name):
        models, forward = self.models(), modeling_llama.LlamaAttention.forward
        models.ours.generate(random_ids(3, 6), max_new_tokens=3)
        replacements = {
            "forward": lambda *args, **kwargs: (forward(*args, **kwargs)[0] / 2, None),
            "apply_rotary_pos_emb": lambda query, key, cos, sin: (query, key),
            "rotate_half": lambda x: torch.cat((x.chunk(2, -1)[1], -x.chunk(2, -1)[0]), -1),
        }
        owner = modeling_llama.LlamaAttention if name == "forward" else modeling_llama
        self.enterContext(mock.patch.object(owner, name, replacements[name]))
        self.check_every_path(models)
        self.assertIn("has been replaced", describe(models.ours))

    def test_a_replaced_mask_function_runs(self):
        def everything_visible(inputs_embeds, **kwargs):
            return inputs_embeds.new_zeros(1, 1, 1, 1).expand(-1, -1, inputs_embeds.shape[1], 99)

        def logits(model):
            return model(random_ids(2, 5), tensor([[1] * 5, [0] + [1] * 4]), use_cache=False).logits[0]

        models = self.models()
        with mock.patch.object(modeling_llama, "create_causal_mask", lambda **it: everything_visible(**it)[..., :5]):
            models.assert_same_as_stock(logits)
            self.assertIn("create_causal_mask has been replaced", describe(models.ours))

    def test_a_subclass_of_the_stock_attention_keeps_its_code(self):
        class Halved(modeling_llama.LlamaAttention):
            def forward(self, *args, **kwargs):
                return super().forward(*args, **kwargs)[0] / 2, None

        eager = self.tester.eager_model()
        eager.model.layers[1].self_attn.__class__ = Halved
        models = Models.of(eager, self.backend, self.dtype)
        self.check_every_path(models)
        self.assertIn("attention of layer 1 has a forward of its own", describe(models.ours))

    def test_a_hook_that_shortens_the_cache(self):
        def keep_every_other_token(module, args, kwargs, output):
            layer = kwargs[CACHE].layers[module.layer_idx]
            if kwargs["hidden_states"].shape[1] > 1:
                layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]

        def forced_logits(model):
            for layer in model.model.layers:
                layer.self_attn.register_forward_hook(keep_every_other_token, with_kwargs=True)
            output = model.generate(
                random_ids(2, 9), max_new_tokens=4, prefix_allowed_tokens_fn=lambda *_: [5], **DETAILS
            )
            self.assertEqual((type(output[CACHE]), output[CACHE].get_seq_length()), (DynamicCache, 8))
            return torch.stack(output.logits)

        self.models().assert_same_as_stock(forced_logits)

    @parameterized.expand(
        [(output, how) for output in ("logits", "hidden_states") for how in ("retain", "hook", "grad")]
    )
    def test_the_outputs_of_a_padded_batch_are_on_the_graph_of_the_loss(self, name, how):
        input_ids, mask = random_ids(3, 6), tensor(RIGHT)

        @torch.enable_grad()
        def gradient(model):
            labels = input_ids.masked_fill(mask == 0, -100)
            output, seen = model(input_ids, mask, labels=labels, output_hidden_states=name != "logits"), []
            watched, loss = output.logits if name == "logits" else output.hidden_states[1], output.loss
            if how == "grad":
                return torch.autograd.grad(loss, [watched, model.lm_head.weight])[0]
            if how == "hook":
                watched.register_hook(seen.append)
                del watched, output
            else:
                watched.retain_grad()
            loss.backward()
            return seen[0] if seen else watched.grad

        models = self.models()
        models.assert_same_as_stock(gradient)
        if how != "grad":
            models.assert_gradients_match()

    def test_hidden_states_on_the_graph_are_zero_at_padding(self):
        models, input_ids, mask = self.models(), random_ids(3, 6), tensor(RIGHT)
        for model in models:
            states = model(input_ids, mask, output_hidden_states=True).hidden_states[1]
            model.lm_head(states if model is models.ours else states * mask[..., None]).float().sin().sum().backward()
            model.model.layers[1].requires_grad_(False), model.model.norm.requires_grad_(False)
        models.assert_gradients_match()

    def test_functions_for_code_that_asks_transformers_for_flash_attn(self):
        (dense, varlen, *_), _ = modeling_flash_attention_utils.lazy_import_flash_attention(FLASH)
        q, offsets = torch.ones(1, 2, 1, 16, device=DEVICE), tensor([0, 2], torch.int32)
        sinks = tensor([0.25 * 16])  # the same score as each of the two keys
        for output in (dense(q, q, q, s_aux=sinks), varlen(q[0], q[0], q[0], offsets, offsets, 2, 2, s_aux=sinks)):
            torch.testing.assert_close(output, torch.full_like(output, 2 / 3))
