"""Forward passes that continue a cache."""

import itertools
from unittest import mock

import torch
from parameterized import parameterized
from transformers import DynamicCache, StaticCache

from tests.model_tester import alone, random_ids, tensor
from tests.testing_utils import ON_GPU, skip_in_reference_mode
from transformers_fa2 import FlashCache, patch
from transformers_fa2.cache import Pool
from transformers_fa2.compat import CACHE

MASKS = {"unpadded": [[1] * 7] * 2, "padded": [[0, 0, 0, 0, 1, 1, 1], [1, 1, 0, 1, 0, 1, 1]]}


class CacheTesterMixin:
    @parameterized.expand(itertools.product(("dynamic", "static", "flash"), MASKS))
    def test_cache(self, kind, mask):
        models = self.models()
        self.check_steps(models, MASKS[mask], [4, 1, 2], self.cache(kind, models.ours.config))

    @parameterized.expand([("dynamic",), ("static",), ("flash",)])
    def test_cache_with_padding_kept_or_weights_wanted(self, kind):
        models = self.models()
        self.check_steps(models, MASKS["padded"], [5, 2], self.cache(kind, models.ours.config), output_attentions=True)
        patch(models.ours, backend=self.backend, keep_padding=True)
        self.check_steps(models, MASKS["padded"], [5, 2], self.cache(kind, models.ours.config))

    @parameterized.expand([("dynamic",), ("flash",)])
    @torch.no_grad()
    def test_cache_with_fractional_positions(self, kind):
        models, input_ids, positions = self.models(), random_ids(1, 4), tensor([[0, 0.25, 0.5, 0.75]])
        cache = self.cache(kind, models.ours.config)
        steps = zip(input_ids.split([2, 1, 1], dim=1), positions.split([2, 1, 1], dim=1), strict=True)
        logits = [models.ours(ids, position_ids=own, **{CACHE: cache}).logits[0] for ids, own in steps]
        models.assert_matches(torch.cat(logits), lambda m: alone(m, input_ids, [[1] * 4], positions))

    @parameterized.expand([("no_window", None), ("window", 70)])
    def test_the_kernels_continue_a_flash_cache_in_place(self, _, window):
        skip_in_reference_mode(self)
        # On a GPU the batch is large enough for the Hopper kernel.
        chunk, copies = (200, 8) if ON_GPU else (20, 1)
        models, length = self.models(**self.tester.window(window) if window else {}), 70 + 2 * chunk
        mask = [[1] * length, [0] * 60 + [1] * 13 + [0] * (length - 74) + [1]] * copies
        with mock.patch.object(Pool, "read", autospec=True, side_effect=Pool.read) as read:
            self.check_steps(models, mask, [70, chunk, chunk], FlashCache(models.ours.config))
        if window is None:  # a chunk that outruns its window is not stored whole, and so is gathered
            self.assertEqual(read.called, self.backend in ("torch", "flash_attn"))

    def test_a_head_size_above_256(self):
        if self.backend == "flash_attn":
            self.skipTest("flash-attn has no sinks and no head size above 256")
        sizes = {"hidden_size": 640} if self.tester.model_type == "persimmon" else {"head_dim": 320}
        self.check_generation(self.models(**sizes), MASKS["padded"][:1])

    def test_flash_cache_reads_back_in_the_stock_shape(self):
        models, input_ids, mask = self.models(), random_ids(2, 7), tensor(MASKS["padded"])

        @torch.no_grad()
        def states(model, cache=None):
            layer = model(input_ids, mask, **{CACHE: cache})[CACHE].layers[1]
            return torch.stack((layer.keys, layer.values)).where(mask[:, None, :, None] > 0, 0)

        models.assert_matches(states(models.ours, FlashCache(models.ours.config)), states)

    def test_flash_cache_with_gradients_on(self):
        models, input_ids, mask = self.models(), random_ids(2, 7), tensor(MASKS["padded"])
        for model in models:
            cache = FlashCache(model.config) if model is models.ours else DynamicCache()
            with torch.no_grad():
                model(input_ids[:, :5], mask[:, :5], **{CACHE: cache})
            model(input_ids[:, 5:], mask, labels=input_ids[:, 5:], **{CACHE: cache}).loss.backward()
        models.assert_gradients_match()

        cache = FlashCache(models.ours.config)
        models.ours(input_ids[:, :5], **{CACHE: cache})
        with self.assertRaisesRegex(RuntimeError, "no gradient back to earlier passes"):
            models.ours(input_ids[:, 5:], **{CACHE: cache}).logits.sum().backward()

    @torch.no_grad()
    def test_flash_cache_knows_its_padding_and_obeys_a_narrower_mask(self):
        models, input_ids = self.models(), random_ids(1, 6)
        for later_mask, documents in ((None, [[0, 1, 1, 1, 1, 1]]), ([[0, 1, 1, 1, 0, 1]], [[0, 1, 1, 1, 0, 1]])):
            cache = FlashCache(models.ours.config)
            models.ours(input_ids[:, :5], tensor([[0, 1, 1, 1, 1]]), **{CACHE: cache})
            logits = models.ours(input_ids[:, 5:], later_mask and tensor(later_mask), **{CACHE: cache}).logits[0]
            models.assert_matches(logits, lambda m, documents=documents: alone(m, input_ids, documents)[-1:])
        with self.assertRaisesRegex(ValueError, "does not hold"):
            models.ours(input_ids[:, 5:], tensor([[1] * 7]), **{CACHE: cache})

    @torch.no_grad()
    def test_packed_prefill_of_a_flash_cache(self):
        models, input_ids, documents = self.models(), random_ids(1, 5), [[1, 1, 2, 2, 2]]
        cache = FlashCache(models.ours.config)
        logits = models.ours(input_ids, tensor(documents), **{CACHE: cache}).logits[0]
        models.assert_matches(logits, lambda m: alone(m, input_ids, documents))
        with self.assertRaisesRegex(ValueError, "packed row"):
            models.ours(input_ids[:, :1], **{CACHE: cache})

    def test_unwritten_static_slots_are_never_read(self):
        models = self.models()
        cache = self.cache("static", models.ours.config)

        def poison():
            for layer in cache.layers:
                layer.keys[:, :, cache.get_seq_length() :] = layer.values[:, :, cache.get_seq_length() :] = torch.nan

        self.check_steps(models, [[1] * 6], [4, 1, 1], cache, poison)

    def test_a_full_static_cache_raises(self):
        model = self.models(**self.tester.window(None) if self.tester.routings else {}).ours
        with self.assertRaisesRegex(ValueError, "room for 3 positions, but 4"):
            model(random_ids(1, 4), **{CACHE: StaticCache(model.config, max_cache_len=3)})

    @parameterized.expand(
        [
            ("packed_cache", {"position_ids": [[0, 1, 0]]}, {"position_ids": [[1, 2]]}, "packed row"),
            ("restart", {}, {"position_ids": [[0, 1]]}, "restarts at position 0"),
            ("fall", {"position_ids": [[7, 8, 9]]}, {"position_ids": [[5, 6]]}, "restarts at position 5"),
            ("packed_step", {}, {"position_ids": [[3, 0]]}, "new document"),
            ("numbered_step", {}, {"attention_mask": [[1, 1, 1, 2, 2]]}, "numbers several"),
            ("mask_dropped", {"attention_mask": [[0, 1, 1]]}, {}, "holds padding"),
            ("mask_of_the_step_only", {}, {"attention_mask": [[1, 1]]}, r"\(1, 2\).*3 cached.*\(1, 5\)"),
        ]
    )
    def test_a_cache_continues_one_document(self, _, first, second, message):
        model = self.models().ours
        cache = model(random_ids(1, 3), **{name: tensor(value) for name, value in first.items()})[CACHE]
        with self.assertRaisesRegex(ValueError, message):
            model(random_ids(1, 2), **{name: tensor(value) for name, value in second.items()}, **{CACHE: cache})
        self.assertEqual(cache.get_seq_length(), 3)

    def test_a_packed_cache_cropped_to_one_document_continues(self):
        models, input_ids = self.models(), random_ids(1, 4)
        cache = models.ours(input_ids, position_ids=tensor([[0, 1, 0, 1]]))[CACHE]
        cache.crop(-2)
        models.assert_matches(
            models.ours(input_ids[:, 2:], **{CACHE: cache}).logits, lambda m: m(input_ids).logits[:, 2:]
        )
