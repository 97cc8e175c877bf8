"""Architectures that are none of the families, on every back end. The sweep in `tests/architectures` has them all."""

import unittest
from unittest import mock

import torch
from parameterized import parameterized
from transformers import AutoConfig, AutoModel, DataCollatorWithFlattening

from tests import other_architectures as others
from tests.mixins.checks import ChecksMixin
from tests.model_tester import LEFT, RIGHT, Models, alone, document_columns, random_ids, tensor
from tests.testing_utils import (
    DEVICE,
    ON_GPU,
    on_every_backend,
    require_gpu,
    skip_in_reference_mode,
    skip_when_interpreted,
)
from transformers_fa2 import BackendUnavailableError, describe, patch, unpatch
from transformers_fa2.attention import function, real_tokens

DECODERS = [
    (build.__name__, build)
    for build in (others.exaone4, others.vaultgemma, others.gpt_oss, others.gpt2, others.gpt_neo)
]


@on_every_backend
class AnyArchitectureTest(ChecksMixin, unittest.TestCase):
    def models_of(self, build):
        skip_in_reference_mode(self)
        # A named back end raises for the soft cap, which it lacks.
        return Models.of(
            build(), "auto" if build is others.vaultgemma and self.backend == "triton" else self.backend, self.dtype
        )

    @parameterized.expand(DECODERS)
    def test_padded_and_packed_rows_with_gradients(self, _, build):
        documents = [[0, 1, 1, 1, 1, 1, 2, 2], [1, 1, 0, 1, 1, 1, 1, 0]]
        models, input_ids = self.models_of(build), random_ids(2, 8)
        logits = self.check_batch(models, documents, {"attention_mask": documents}).logits[tensor(documents) > 0]
        for outputs in (logits, *(alone(model, input_ids, documents) for model in models[1:])):
            outputs.float().sin().sum().backward()
        models.assert_gradients_match()

    @parameterized.expand(DECODERS)
    def test_positions_keep_documents_apart(self, _, build):
        skip_when_interpreted(self)
        positions = [[0, 1, 2, 3, 4, 0, 1], [0, 1, 0, 1, 2, 3, 4]]
        self.check_batch(self.models_of(build), [[1] * 5 + [2] * 2, [1] * 2 + [2] * 5], {"position_ids": positions})

    @parameterized.expand([(name, build, cache) for name, build in DECODERS for cache in ("dynamic", "static")])
    def test_generate(self, name, build, cache):
        skip_when_interpreted(self)
        if (name, cache) == ("gpt_neo", "static"):
            cache = None  # its eager attention is wrong over a static cache too
        for mask in (LEFT, [[1] * 5]):
            self.check_generation(self.models_of(build), mask, 4, cache_implementation=cache, disable_compile=True)

    @parameterized.expand(DECODERS[:3])
    def test_generate_batch(self, _, build):
        skip_when_interpreted(self)
        settings = {"use_cuda_graph": False} if build is others.gpt_oss else {}  # no graph can hold its eager experts
        self.check_generate_batch(self.models_of(build), **settings)

    @parameterized.expand([("exaone4", others.exaone4), ("modernbert", others.modernbert)])
    def test_the_offsets_of_a_collator(self, _, build):
        models, input_ids = self.models_of(build), random_ids(3, 6)
        examples = [{"input_ids": input_ids[row, columns].tolist()} for row, columns in document_columns(RIGHT)]
        batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(examples)
        inputs = {name: it.to(DEVICE) if torch.is_tensor(it) else it for name, it in batch.items() if name != "labels"}
        models.assert_matches(models.ours(**inputs)[0][0], lambda m: alone(m, input_ids, RIGHT))
        del inputs["max_length_q"], inputs["max_length_k"]
        models.assert_matches(models.ours(**inputs)[0][0], lambda m: alone(m, input_ids, RIGHT))

    @parameterized.expand([("padded", RIGHT), ("packed", [[1, 1, 1, 1, 1, 2, 2, 0]]), ("whole", [[1] * 7])])
    def test_an_encoder_with_a_two_sided_window(self, _, documents):
        self.check_batch(self.models_of(others.modernbert), documents, {"attention_mask": documents})

    @parameterized.expand(DECODERS[:3])
    def test_a_4d_mask_and_the_weights_keep_every_option(self, _, build):
        models, input_ids, mask = self.models_of(build), random_ids(3, 6), tensor(RIGHT)
        models.assert_same_as_stock(
            lambda m: m(input_ids, torch.zeros(3, 1, 6, 6, dtype=m.dtype, device=DEVICE)).logits
        )
        models.assert_same_as_stock(
            lambda m: torch.stack(m(input_ids, mask, output_attentions=True).attentions).transpose(2, 3)[:, mask > 0]
        )

    @parameterized.expand([(seed,) for seed in range(4)])
    def test_cross_attention_to_a_padded_encoder(self, seed):
        skip_when_interpreted(self)
        sizes = {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "decoder_layers": 1, "decoder_attention_heads": 2}
        models = self.models_of(lambda: others.eager_model("bart", AutoModel, **sizes))
        mask = tensor([RIGHT, LEFT, [[0, 1, 1, 0, 0, 0], [1] * 6, [0, 0, 0, 0, 1, 0]], [[1, 0, 1, 1, 0, 1]] * 3][seed])
        inputs = {
            "input_ids": random_ids(3, 6),
            "attention_mask": mask,
            "decoder_input_ids": random_ids(3, 4 + seed, seed=1),
        }
        models.assert_same_as_stock(lambda m: m(**inputs).last_hidden_state)

    @parameterized.expand([(name, side) for name in ("exaone4", "modernbert") for side in ("left", "right")])
    @require_gpu
    def test_long_padded_rows_with_gradients(self, name, side):
        """These are large enough for the Hopper kernels, which are given sequences with no keys or no queries."""
        if name == "exaone4":
            eager = others.eager_model(name, **others.DECODER | {"head_dim": 64})
        else:
            eager = others.eager_model(name, AutoModel, hidden_size=128, intermediate_size=96, local_attention=128)
        mask = (torch.arange(400) < torch.tensor([[400], [1], [0], [257], [130]])).long()
        documents = (mask.flip(1) if side == "left" else mask).tolist()
        models, input_ids = self.models_of(lambda: eager), random_ids(5, 400)
        ours = self.check_batch(models, documents, {"attention_mask": documents})[0][tensor(documents) > 0]
        for outputs in (ours, *(alone(model, input_ids, documents) for model in models[1:])):
            outputs.float().sin().sum().backward()
        models.assert_gradients_match()

    def test_a_head_size_that_no_kernel_has(self):
        eager = others.eager_model("exaone4", **others.DECODER | {"head_dim": 272})
        self.check_batch(
            Models.of(eager, "torch", self.dtype), [[1, 1, 2, 2, 0]], {"attention_mask": [[1, 1, 2, 2, 0]]}
        )

    def test_checkpointing_keeps_the_documents_apart(self):
        """BERT passes its mask by position, and reentrant checkpointing detaches such arguments."""
        skip_when_interpreted(self)
        settings = {"intermediate_size": 96, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        models = self.models_of(lambda: others.eager_model("bert", AutoModel, **settings))
        input_ids, documents = random_ids(1, 6), [[1, 1, 1, 2, 2, 0]]
        models.ours.train().gradient_checkpointing_enable({"use_reentrant": True})
        outputs = [
            models.ours(input_ids, tensor(documents))[0][0, :5],
            *(alone(m, input_ids, documents) for m in models[1:]),
        ]
        for model, output in zip(models, outputs, strict=True):
            model.pooler.requires_grad_(False)
            output.float().sin().sum().backward()
        models.assert_gradients_match()


class SwitchingTest(unittest.TestCase):
    @parameterized.expand([*DECODERS, ("modernbert", others.modernbert)])
    def test_patch_describe_and_unpatch(self, _, build):
        model, inputs = build(), {"input_ids": random_ids(1, 6), "attention_mask": tensor([[1, 1, 1, 2, 2, 2]])}
        classes, expected, attributes = list(map(type, model.modules())), model(**inputs)[0], set(vars(model))
        self.assertIn("stock eager attention", describe(model))
        self.assertRegex(describe(patch(model, backend="torch")), "backend='torch'\n  prefill, unpadded: torch")
        self.assertFalse(torch.allclose(model(**inputs)[0], expected, atol=1e-2))
        with self.assertRaisesRegex(BackendUnavailableError, "flash_attn"):
            patch(model.double(), backend="flash_attn")(**inputs)
        self.assertEqual(list(map(type, unpatch(model.float()).modules())), classes)
        self.assertEqual((model.config._attn_implementation, set(vars(model))), ("eager", attributes))
        torch.testing.assert_close(model(**inputs)[0], expected)

    def test_an_architecture_without_flash_attention_is_refused(self):
        config = AutoConfig.for_model("bloom", n_layer=1, hidden_size=16, n_head=2, vocab_size=8)
        with self.assertRaisesRegex(ValueError, "does not support Flash Attention"):
            AutoModel.from_config(config, attn_implementation="flash_attention_2")
        for use in (patch, describe):
            with self.assertRaisesRegex(ValueError, "BloomModel holds no transformers model that supports flash"):
                use(AutoModel.from_config(config, attn_implementation="eager"))

    def test_a_long_padded_batch_is_not_masked_and_is_read_once_for_each_kind_of_layer(self):
        model, length = patch(others.modernbert().to(torch.bfloat16)), 4096 if ON_GPU else 300
        mask = (torch.arange(length) < torch.linspace(1, length, 64 if ON_GPU else 2)[:, None]).long().to(DEVICE)
        with (
            mock.patch.object(real_tokens, "attend", wraps=real_tokens.attend) as attend,
            mock.patch("transformers_fa2.attention.from_call.describe_batch") as read_again,
        ):
            model(mask * 5, mask)
        for args in (call.args[0] for call in attend.call_args_list):
            has_queries = args.queries.host.diff() > 0
            self.assertEqual(args.keys.host.diff()[has_queries].sum(), mask.sum().item())
        self.assertEqual(attend.call_count, 2)
        read_again.assert_not_called()

    @require_gpu
    def test_generate_compiles_over_a_static_cache_as_on_sdpa(self):
        from transformers import CompileConfig

        torch.compiler.reset()
        eager, inputs = (
            others.exaone4(),
            {"input_ids": random_ids(3, 6), "attention_mask": tensor(LEFT), "max_new_tokens": 5},
        )
        expected = eager.generate(**inputs)
        compiled = {"cache_implementation": "static", "compile_config": CompileConfig(backend="eager", mode=None)}
        self.assertTrue(torch.equal(patch(eager).generate(**inputs, **compiled), expected))


class DefaultsTest(ChecksMixin, unittest.TestCase):
    """With no back end named, small calls in 16 bits go straight to SDPA wherever that needs nothing more."""

    @parameterized.expand(DECODERS)
    def test_a_decoder(self, _, build):
        models = Models.of(build(), "auto", torch.bfloat16)
        self.check_batch(models, LEFT, {"attention_mask": LEFT})
        self.check_batch(models, [[1, 1, 1, 2, 2]], {"position_ids": [[0, 1, 2, 0, 1]]})
        for mask in (LEFT, [[1] * 6]):
            self.check_generation(models, mask)
        self.check_steps(models, [[1] * 6], [3, 2, 1], self.cache("dynamic", models.ours.config))

    def test_all_layers_but_the_first_reuse_its_mask(self):
        model = patch(others.gpt2().bfloat16())
        with mock.patch.object(function, "_attend", wraps=function._attend) as longer_way:
            model(random_ids(3, 6))
            self.assertEqual(longer_way.call_count, 0)
            model(random_ids(3, 6), attention_mask=tensor(LEFT))
            self.assertEqual(longer_way.call_count, 1)
