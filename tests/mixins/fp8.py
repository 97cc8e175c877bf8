"""FP8 models. The oracle is stock eager attention with the same roundings, put in by hooks.

A value near a tie rounds either way, so two right results differ by a share of FP8's own error. They are compared by
their mean distance, which a few such flips hardly move.
"""

import copy
import tempfile
from unittest import mock

import peft
import torch
from parameterized import parameterized
from transformers import AutoModelForCausalLM, DynamicCache

from tests.mixins.checks import DETAILS, logits_alone
from tests.mixins.generation import RIGHT
from tests.model_tester import alone, in_type, random_ids, tensor
from tests.testing_utils import DEVICE, ON_GPU, require_gpu, skip_in_reference_mode, skip_when_interpreted
from transformers_fa2 import FlashCache, describe, fp8, patch
from transformers_fa2.cache import Fp8Pool
from transformers_fa2.compat import CACHE
from transformers_fa2.ops.fp8 import has_fp8_tensor_cores
from transformers_fa2.runtime.cuda_graphs import graphs_of

FP8 = torch.float8_e4m3fn
# A name, whether it is calibrated, and the keywords of `quantize`.
SCHEMES = [
    ("default", True, {}),
    ("no_scales", False, {}),
    ("static", True, {"activations": "static"}),
    ("no_cache", False, {"kv_cache": False}),
]


def fake_round(x, scale=None):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448 if scale is None else scale
    return x + (((x.float() / scale).clamp(-448, 448).to(FP8).float() * scale).to(x.dtype) - x).detach()


class RoundingCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, *args, **kwargs):
        return tuple(map(fake_round, (keys, values), self.scales))


def simulated(eager, quantized, dtype, kv_cache=True):
    """A copy of `eager` that rounds as the tensors of `quantized` say."""
    model, tensors = in_type(eager, dtype), quantized.state_dict()
    for name, module in model.named_modules():
        if f"{name}.weight_scale" in tensors:
            module.weight.data = (tensors[f"{name}.weight"].float() * tensors[f"{name}.weight_scale"]).to(dtype)
            scale = tensors.get(f"{name}.input_scale")
            module.register_forward_pre_hook(lambda _, args, scale=scale: fake_round(args[0], scale))
        elif name.endswith("self_attn") and kv_cache:
            cache = {CACHE: RoundingCache([tensors.get(f"{name}.{part}_scale") for part in "kv"])}
            module.register_forward_pre_hook(
                lambda _, args, kwargs, cache=cache: (args, kwargs | cache), with_kwargs=True
            )
    return model


def distance(actual, reference):
    return (actual.double() - reference.double()).abs().mean().item()


def calibration():
    return [{"input_ids": random_ids(4, 12, seed=1)}]


class Fp8ChecksMixin:
    def quantized(self, calibrated=True, config=None, **options):
        eager = self.tester.eager_model(**config or {})
        ours = patch(in_type(eager, self.dtype), backend=self.backend)
        scales = fp8.measure(eager, calibration()) if calibrated else None
        return eager, fp8.quantize(ours, scales, **options)

    @torch.no_grad()
    def assert_rounds_alike(self, actual, reference, eager, ours, kv_cache=True):
        """As near to the oracle as plain torch in the same type is, or within a third of FP8's own error."""
        plain, exact = (reference(simulated(eager, ours, dtype, kv_cache)) for dtype in (self.dtype, torch.float64))
        allowed = max(2 * distance(plain, exact), distance(reference(eager), exact) / 3)
        self.assertLessEqual(distance(actual, exact), allowed)

    def check_fp8_generation(self, eager, ours, mask=RIGHT, kv_cache=True, new_tokens=3, **kwargs):
        mask = tensor(mask)
        input_ids = random_ids(*mask.shape) * mask
        output = ours.generate(input_ids, attention_mask=mask, max_new_tokens=new_tokens, **DETAILS, **kwargs)
        logits = torch.stack(output.logits, 1)
        self.assert_rounds_alike(
            logits, lambda m: logits_alone(m, output.sequences, mask, new_tokens), eager, ours, kv_cache
        )
        return output


class Fp8SchemesTesterMixin(Fp8ChecksMixin):
    @parameterized.expand(SCHEMES)
    def test_fp8_forward_and_generate(self, name, calibrated, options):
        if name != "default":
            skip_when_interpreted(self)
        (eager, ours), kv_cache = self.quantized(calibrated, **options), options.get("kv_cache", True)
        documents = tensor([[1, 1, 1, 2, 2, 2, 2, 0], [0, 0, 1, 1, 1, 1, 1, 1]])
        input_ids = random_ids(2, 8)
        logits = ours(input_ids, documents).logits[documents > 0]
        self.assert_rounds_alike(logits, lambda m: alone(m, input_ids, documents), eager, ours, kv_cache)
        cache = self.check_fp8_generation(eager, ours, kv_cache=kv_cache)[CACHE]
        self.assertEqual(
            {pool.pages.element_size() for pool in cache.block_manager.pools}, {1 if kv_cache else self.dtype.itemsize}
        )
        self.assertEqual(cache.layers[0].keys.dtype, self.dtype)
        self.assertEqual(("FP8 weights" in describe(ours), "FP8 cache" in describe(ours)), (True, kv_cache))
        # The fused decoder reads an FP8 cache with the FP8 tensor cores, which sm80 lacks.
        has_graph = self.has_graphs and (not kv_cache or DEVICE.type == "cpu" or has_fp8_tensor_cores(DEVICE))
        self.assertEqual(len(graphs_of(ours.model)), int(has_graph))

    def test_fp8_under_a_window_and_with_beams(self):
        skip_when_interpreted(self)
        skip_in_reference_mode(self)
        eager, ours = self.quantized(config=self.tester.window(5))
        self.check_fp8_generation(eager, ours, [[1] * 140, [0] * 137 + [1] * 3])
        output = ours.generate(random_ids(1, 5), max_new_tokens=3, num_beams=2, num_return_sequences=2, **DETAILS)
        logits = torch.stack(
            [step[beams] for step, beams in zip(output.logits, output.beam_indices.T.long(), strict=True)], 1
        )
        self.assert_rounds_alike(logits, lambda m: m(output.sequences[:, :-1]).logits[:, -3:], eager, ours)


class Fp8TesterMixin:
    @parameterized.expand(
        [
            ("one_row", [[1] * 62], {"new_tokens": 5}),
            ("chunks", [[1] * 40], {"prefill_chunk_size": 18}),
            ("dynamic", RIGHT, {"cache_implementation": "dynamic"}),
            ("several_samples", RIGHT[:2], {"do_sample": True, "num_return_sequences": 2}),
        ]
    )
    def test_fp8_generate(self, _, mask, kwargs):
        skip_when_interpreted(self)
        self.check_fp8_generation(*self.quantized(), mask, **kwargs)

    @parameterized.expand([(40,), (200,), (600,)])
    @require_gpu
    def test_fp8_generate_many_rows(self, rows):
        eager, ours = self.quantized()
        output = ours.generate(random_ids(rows, 4), max_new_tokens=3, **DETAILS)
        logits = torch.stack(output.logits, 1)
        self.assert_rounds_alike(logits, lambda m: m(output.sequences[:, :-1]).logits[:, -3:], eager, ours)

    @torch.no_grad()
    def test_fp8_pages_are_not_expanded_for_ragged_steps(self):
        eager, ours = self.quantized()
        mask = tensor([[1] * 30, [0] * 4 + [1] * 8 + [0] * 17 + [1]])
        input_ids, cache, logits = random_ids(*mask.shape), FlashCache(ours.config), []
        with mock.patch.object(Fp8Pool, "read", autospec=True, side_effect=Fp8Pool.read) as read:
            for start, end in ((0, 9), (9, 29), (29, 30)):
                logits.append(ours(input_ids[:, start:end], mask[:, :end], **{CACHE: cache}).logits)
        has_kernel = self.backend in ("triton", "auto") and (not ON_GPU or has_fp8_tensor_cores(DEVICE))
        self.assertEqual(read.called, not has_kernel)
        self.assert_rounds_alike(torch.cat(logits, 1)[mask > 0], lambda m: alone(m, input_ids, mask), eager, ours)

    def test_fp8_checkpoint_loads_onto_the_fast_path(self):
        skip_when_interpreted(self)
        (eager, ours), folder = self.quantized(activations="static"), self.enterContext(tempfile.TemporaryDirectory())
        ours.save_pretrained(folder)
        loaded = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="flash_attention_2", device_map=DEVICE
        )
        patch(loaded, backend=self.backend)
        self.assertEqual(describe(loaded), describe(ours))
        first, second = (self.check_fp8_generation(eager, model).logits for model in (ours, loaded))
        torch.testing.assert_close(first, second, atol=0, rtol=0)

    def test_fp8_without_fp8_units(self):
        skip_when_interpreted(self)
        with mock.patch("transformers_fa2.ops.fp8.capability", return_value=(8, 0)):
            for kv_cache in (True, False):
                eager, ours = self.quantized(kv_cache=kv_cache)
                self.check_fp8_generation(eager, ours, kv_cache=kv_cache)
                self.assertEqual("has no FP8 tensor cores" in describe(ours), ON_GPU and kv_cache)

    def test_fp8_shared_pages_are_copied_with_their_scales(self):
        skip_when_interpreted(self)
        eager, ours = self.quantized(False)
        cache, input_ids = FlashCache(ours.config), torch.cat((random_ids(1, 5).expand(2, 5), random_ids(2, 1, 3)), 1)
        with torch.no_grad():
            ours(input_ids[:1, :5], **{CACHE: cache})
            cache.batch_repeat_interleave(2)
            logits = ours(input_ids[:, 5:], **{CACHE: copy.deepcopy(cache)}).logits
        self.assert_rounds_alike(logits, lambda m: m(input_ids).logits[:, 5:], eager, ours)

    def test_fp8_odd_widths_and_a_row_of_zeros(self):
        skip_when_interpreted(self)
        eager = self.tester.eager_model(hidden_size=56, intermediate_size=100)
        for module in eager.model.layers.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.data[1] = 0
        ours = fp8.quantize(patch(in_type(eager, self.dtype), backend=self.backend))
        self.check_fp8_generation(eager, ours)
        self.check_fp8_generation(eager, ours, [[1] * 20])

    def test_fp8_saturates_far_beyond_the_calibration(self):
        skip_when_interpreted(self)
        eager = self.tester.eager_model()
        scales = fp8.measure(eager, calibration())
        scales = {name: value if name.endswith("weight") else value / 50 for name, value in scales.items()}
        ours = fp8.quantize(patch(in_type(eager, self.dtype), backend=self.backend), scales, activations="static")
        cache = self.check_fp8_generation(eager, ours)[CACHE]
        limit = ours.model.layers[0].self_attn.k_scale.item() * 448
        self.assertAlmostEqual(cache.layers[0].keys.abs().max().item() / limit, 1, delta=0.01)

    def test_fp8_cache_for_an_unquantized_model_and_the_reverse(self):
        skip_when_interpreted(self)
        eager, ours = self.quantized()
        cache = FlashCache(ours.config, dtype=self.dtype)
        self.check_fp8_generation(eager, ours, **{CACHE: cache})
        self.assertEqual(cache.block_manager.stored_dtype, self.dtype)

        model, input_ids = self.models().ours, random_ids(2, 9)
        caches = [FlashCache(model.config, dtype=dtype) for dtype in (FP8, None)]
        for cache in caches:
            model.generate(input_ids, max_new_tokens=2, **{CACHE: cache})
        eight, sixteen = (cache.layers[0].values[:, :, :9] for cache in caches)
        self.assertLess(distance(eight, fake_round(sixteen.float())), distance(eight, sixteen) / 3)
        self.assertLess(caches[0].nbytes, 0.6 * caches[1].nbytes)

    @parameterized.expand([({},), ({"max_batch_size": 3, "max_cache_len": 9},)])
    def test_fp8_does_not_outlast_a_reset_of_the_cache(self, limits):
        skip_when_interpreted(self)
        eager, ours = self.quantized()
        cache = FlashCache(ours.config, **limits)
        self.check_fp8_generation(eager, ours, **{CACHE: cache})
        self.assertEqual(cache.block_manager.stored_dtype, FP8)
        cache.reset()
        self.check_generation(self.models(), RIGHT, **{CACHE: cache})

    def test_fp8_with_lora_and_its_gradients(self):
        skip_when_interpreted(self)
        eager, ours = self.quantized()
        models, input_ids = (
            [ours, *(simulated(eager, ours, dtype) for dtype in (self.dtype, torch.float64)), eager],
            random_ids(2, 12),
        )
        adapters, gradients = None, []
        for model in models:
            torch.manual_seed(0)
            config = peft.LoraConfig(r=4, target_modules=self.tester.lora_targets, init_lora_weights=False)
            model = peft.get_peft_model(model, config)
            adapters = adapters or peft.get_peft_model_state_dict(model)
            peft.set_peft_model_state_dict(model, adapters)
            model(input_ids=input_ids).logits.float().square().mean().backward()
            gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
        actual, plain, exact, unquantized = gradients
        self.assertLessEqual(distance(actual, exact), max(2 * distance(plain, exact), distance(unquantized, exact) / 3))
        self.assertIn("real tokens only: on", describe(ours))
        output = ours.generate(input_ids, max_new_tokens=3, **DETAILS)
        with torch.no_grad():
            plain, exact, unquantized = (model(output.sequences[:, :-1]).logits[:, -3:] for model in models[1:])
        allowed = max(2 * distance(plain, exact), distance(unquantized, exact) / 3)
        self.assertLessEqual(distance(torch.stack(output.logits, 1), exact), allowed)
