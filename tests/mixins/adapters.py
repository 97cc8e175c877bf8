"""Hooks, replaced code, adapters and mixed types."""

import copy
import functools
import itertools
from unittest import mock

import peft
import torch
from transformers.integrations.neftune import neftune_post_forward_hook

from tests.mixins.checks import LEFT
from tests.model_tester import Models, in_type, random_ids, tensor
from tests.testing_utils import DEVICE, skip_when_interpreted
from transformers_fa2 import describe, patch


def steer(module, args, output):
    output = output.clone()
    output[:, -1] += torch.linspace(-2, 2, output.shape[-1], device=output.device)
    return output


class KeywordDroppingLayer(torch.nn.Module):
    """A user's layer that mixes columns, and passes on only the arguments that it knows."""

    def __init__(self, layer):
        super().__init__()
        self.self_attn = layer.self_attn

    def forward(self, hidden_states, attention_mask, position_embeddings, **kwargs):
        output, _ = self.self_attn(
            hidden_states, attention_mask=attention_mask, position_embeddings=position_embeddings
        )
        return hidden_states + output + hidden_states[:, -1:]


class AdapterTesterMixin:
    def check_left_padded(self, models, **kwargs):
        input_ids, mask = random_ids(2, 5), tensor(LEFT)
        models.assert_same_as_stock(lambda m: m(input_ids=input_ids, attention_mask=mask, **kwargs).logits[mask > 0])

    def rows_seen_by_the_mlp(self, model):
        with mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear:
            model(input_ids=random_ids(2, 5), attention_mask=tensor(LEFT))
        # The last call is the head's. Experts always get flat tokens, so their layer's attention stands in for them.
        inputs = [call.args[0] for call in linear.call_args_list[:-1] if call.args[0].ndim == 3]
        return tuple(inputs[-1].shape[:2])

    def test_plain_layers_see_only_real_tokens(self):
        model = self.models().ours
        model(random_ids(1, 2), output_hidden_states=True)  # leaves transformers' hooks installed
        self.assertEqual(self.rows_seen_by_the_mlp(model), (1, 8))
        self.assertEqual(self.rows_seen_by_the_mlp(patch(model, backend=self.backend, keep_padding=True)), (2, 5))
        self.assertEqual(self.rows_seen_by_the_mlp(Models.of(self.lora_model(), self.backend, self.dtype).ours), (1, 8))

    def test_layer_hook(self):
        models = self.models()
        for model in models:
            model.model.layers[0].register_forward_hook(steer)
        self.check_left_padded(models)
        self.assertIn("layers.0 has a hook", describe(models.ours))
        self.assertEqual(
            self.rows_seen_by_the_mlp(patch(models.ours, backend=self.backend, keep_padding=False)), (1, 8)
        )

    def test_global_hook(self):
        models = self.models()
        mlp = type(models.plain.model.layers[0].mlp)
        handle = torch.nn.modules.module.register_module_forward_hook(
            lambda *a: steer(*a) if isinstance(a[0], mlp) else None
        )
        self.addCleanup(handle.remove)
        self.check_left_padded(models)

    def test_forward_set_on_instances(self):
        eager = self.tester.eager_model()
        models = Models(*(in_type(eager, dtype) for dtype in (self.dtype, self.dtype, torch.float64)))
        for model in models:
            mlp, attention = model.model.layers[0].mlp, model.model.layers[1].self_attn
            mlp.forward = lambda x, forward=mlp.forward: steer(None, None, forward(x))
            attention.forward = lambda *args, forward=attention.forward, **kwargs: forward(*args, **kwargs)
        patch(models.ours, backend=self.backend)
        self.check_left_padded(models)
        self.check_steps(models, [[0, 1, 1, 1]], [4], self.cache("static", eager.config))

    def test_forward_replaced_on_a_class(self):
        models = self.models()
        mlp = type(models.plain.model.layers[0].mlp)
        replacement = functools.wraps(mlp.forward)(lambda *args, forward=mlp.forward: steer(None, None, forward(*args)))
        self.enterContext(mock.patch.object(mlp, "forward", replacement))
        self.check_left_padded(models)
        self.assertIn(f"in chunks: off, because the forward of {mlp.__name__} has been replaced", describe(models.ours))

    def test_unknown_layer_class(self):
        models = self.models()
        for model in models:
            model.model.layers[1] = KeywordDroppingLayer(model.model.layers[1])
        self.check_left_padded(models, use_cache=False)

    def test_neftune(self):
        models, input_ids, mask = self.models(), random_ids(2, 5), tensor(LEFT)

        def noisy(model):
            embedding = model.train().get_input_embeddings()
            embedding.neftune_noise_alpha = 5.0
            with (
                embedding.register_forward_hook(neftune_post_forward_hook),
                mock.patch.object(torch.Tensor, "uniform_", lambda noise, low, high: noise.fill_(high)),
            ):
                return model(input_ids, mask).logits[mask > 0]

        models.assert_same_as_stock(noisy)

    def test_layer_called_directly(self):
        models, mask = self.models(), tensor([[0, 1, 1, 1, 1, 1]])
        hidden, positions = torch.randn(1, 6, 64, device=DEVICE).to(self.dtype), tensor([[0, 0, 1, 2, 0, 1]])

        def call(model, columns, attention_mask):
            states, position_ids = hidden[:, columns].to(model.dtype), positions[:, columns]
            layer_type = self.tester.attention_class.spec.rope_layer_types(model.config)[0]
            rotary = model.model.rotary_emb(states, position_ids, *filter(None, [layer_type]))
            layer = model.model.layers[0]
            return layer(states, attention_mask=attention_mask, position_ids=position_ids, position_embeddings=rotary)

        def each_alone(model):
            causal = torch.full((1, 1, 3, 3), -torch.inf, dtype=model.dtype, device=DEVICE).triu(1)
            return torch.cat([call(model, [1, 2, 3], causal), call(model, [4, 5], causal[..., :2, :2])], dim=1)

        models.assert_matches(call(models.ours, slice(None), mask)[:, 1:], each_alone)

    def test_adapter_names(self):
        self.check_left_padded(
            Models.of(self.lora_model(("a", "b")), self.backend, self.dtype), adapter_names=["b", "a"]
        )

    def test_generate_sees_adapters_that_change_in_place(self):
        skip_when_interpreted(self)
        models = Models.of(self.lora_model(), self.backend, self.dtype)
        for _ in range(2):
            self.check_generation(models, LEFT)
            for name, parameter in itertools.chain.from_iterable(model.named_parameters() for model in models):
                parameter.data.mul_(2 if "lora_" in name else 1)

    def test_activated_lora(self):
        invocation = random_ids(2, 5)[1, 3:4].tolist()
        model = self.lora_model(task_type="CAUSAL_LM", alora_invocation_tokens=invocation)
        self.check_left_padded(Models.of(model, self.backend, self.dtype))

    def test_prefix_tuning(self):
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        models = Models.of(peft.get_peft_model(self.tester.eager_model(), config), self.backend, self.dtype)
        mask = tensor([row[::-1] for row in LEFT])
        input_ids = random_ids(2, 5)
        for model in models:
            model(
                input_ids=input_ids, attention_mask=mask, labels=input_ids.masked_fill(mask == 0, -100)
            ).loss.backward()
        models.assert_gradients_match()

    def test_autocast_over_fp32_weights(self):
        eager = self.tester.eager_model()
        with torch.autocast(DEVICE.type, self.half):
            self.check_runs_in_half(copy.deepcopy(eager), eager, in_type(eager, torch.float64))

    def test_generate_with_fp32_norms_under_autocast(self):
        models = self.tester.models(self.backend, self.half)
        for model in models[:2]:
            for name, parameter in model.named_parameters():
                parameter.data = parameter.data.float() if "norm" in name else parameter.data
        with torch.autocast(DEVICE.type, self.half):
            self.check_generation(models, LEFT, 2)

    def test_dora_in_fp32_on_keys_and_values(self):
        eager = self.lora_model(use_dora=True, target_modules=self.tester.lora_targets[-2:])
        ours = in_type(eager, self.half)
        for name, parameter in ours.named_parameters():
            parameter.data = parameter.data.float() if "lora_" in name else parameter.data
        self.check_runs_in_half(ours, in_type(eager, self.half), eager)
