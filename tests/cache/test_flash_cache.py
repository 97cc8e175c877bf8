"""Seeded property tests of the paged cache, against lists of tokens."""

import copy
import operator
import pickle
import random
import unittest

import numpy as np
import torch
from parameterized import parameterized
from transformers import AutoModelForCausalLM, DynamicCache, Gemma2Config, LlamaConfig

from tests.model_tester import random_ids
from tests.models.llama import test_modeling_llama
from transformers_fa2 import FlashCache
from transformers_fa2.cache import PAGE_SIZE
from transformers_fa2.compat import CACHE

CONFIG = LlamaConfig(num_hidden_layers=2)
TWO_LAYER_TYPES = Gemma2Config(num_hidden_layers=2)
# How many earlier tokens each of the two layers sees.
WINDOWS = (-1, -1), (70, 70), (70, -1)


def append(cache, values, windows=(-1, -1), chunks=1):
    """`values` is `(rows, columns)`, with 0 at padding. Each token's key is its value, and its value the negative."""
    store, real = cache.block_manager, values != 0
    store.open(real, windows)
    for part in np.array_split(np.arange(values.shape[1]), chunks):
        step = store.advance(real[:, part].sum(1))
        keys = torch.tensor(values[:, part][real[:, part]], dtype=torch.float64).view(-1, 1, 1)
        for layer in range(2):
            store.write(layer, step, keys, -keys)


class FlashCacheTest(unittest.TestCase):
    def test_an_edit_in_place_is_refused_and_a_copy_is_free(self):
        cache = FlashCache(CONFIG)
        append(cache, np.array([[1, 2, 3]]))
        values = cache.layers[0].values
        for edit in (
            lambda: operator.setitem(values, (0, 0, slice(2)), 0),
            lambda: values[:, :, 1:].zero_(),
            lambda: operator.imul(values.transpose(1, 2), 2),
            lambda: values.data.add_(1),
            lambda: torch.neg(values, out=values),
        ):
            self.assertRaisesRegex(RuntimeError, "read-only", edit)
        for own in (values.clone(), values * 1, copy.deepcopy(values), pickle.loads(pickle.dumps(values))):
            self.assertEqual((type(own), own.neg_().flatten().tolist()), (torch.Tensor, [1, 2, 3]))

    def test_a_layer_cannot_be_reset_or_cropped_alone(self):
        cache = FlashCache(CONFIG)
        self.assertFalse(cache.is_initialized)
        append(cache, np.array([[1, 2, 3]]))
        self.assertTrue(cache.is_initialized)
        for edit in (cache.layers[0].reset, lambda: cache.layers[0].crop(-1)):
            self.assertRaisesRegex(NotImplementedError, "whole cache", edit)
        self.assertEqual(cache.lengths, [3])

    @parameterized.expand(
        [(seed, windows, fixed) for seed in range(3) for windows in WINDOWS for fixed in (False, True)]
    )
    def test_random_use(self, seed, windows, fixed):
        draw, numbers = random.Random(seed), np.random.default_rng(seed)
        config = CONFIG if windows[0] == windows[1] else TWO_LAYER_TYPES
        cache = FlashCache(config, **{"max_batch_size": 4, "max_cache_len": 9000} if fixed else {})
        expected = np.zeros((3, 0), dtype=np.int64)
        for action in ["append", *draw.choices(["append", "decode", "decode", "crop", "select", "fail", "copy"], k=60)]:
            shape = len(expected), 1 if action == "decode" else draw.choice([3, 64, 300])
            values = numbers.integers(1, 10**9, shape) * (numbers.random(shape) < draw.choice([0.7, 1]))
            if action in ("append", "decode"):
                append(cache, values, windows, chunks=min(shape[1], draw.choice([1, 3])))
                expected = np.concatenate((expected, values), axis=1)
            elif action == "fail":
                append(cache, values, windows, chunks=3)
                cache.block_manager.roll_back()
            elif action == "crop" and expected.shape[1] > 2:
                cache.crop(-2)
                expected = expected[:, :-2]
            elif action == "select":
                rows = draw.choices(range(len(expected)), k=draw.randint(1, 4))
                cache.reorder_cache(torch.tensor(rows))
                expected = expected[rows]
            elif action == "copy":
                cache = copy.deepcopy(cache)

            visible = [expected if left < 0 else expected[:, -left:] for left in windows]
            self.assertEqual(cache.layers[0].keys[:, 0, :, 0].tolist(), visible[0].tolist())
            self.assertEqual(cache.layers[1].values[:, 0, :, 0].tolist(), (-visible[1]).tolist())
            self.assertEqual(
                (cache.get_seq_length(), cache.lengths), (expected.shape[1], (expected != 0).sum(1).tolist())
            )
        if windows[0] > 0:
            self.assertLessEqual(cache.block_manager.groups[0].capacity, 4 * 3 * 5)

    def test_memory_follows_the_real_tokens(self):
        cache, values = FlashCache(CONFIG), np.zeros((8, 100 * PAGE_SIZE), dtype=np.int64)
        values[0], values[:, -1] = 1, 1
        append(cache, values)
        self.assertLessEqual(cache.nbytes, 1.15 * (100 + 7) * PAGE_SIZE * 2 * 2 * 8)
        cache.reset()
        self.assertEqual((cache.nbytes, cache.get_seq_length(), cache.layers[0].keys), (0, 0, None))

    def test_sliding_layers_hold_little_more_than_their_window(self):
        cache = FlashCache(TWO_LAYER_TYPES)
        append(cache, np.ones((1, 32_000), dtype=np.int64), (1023, -1))
        for _ in range(300):
            append(cache, np.ones((1, 1), dtype=np.int64), (1023, -1))
        sliding, full = (pool.pages.shape[1] * PAGE_SIZE for pool in cache.block_manager.pools)
        self.assertLessEqual(sliding, 1024 + 3 * PAGE_SIZE)
        self.assertTrue(32_300 <= full <= 1.07 * 32_300, full)

    def test_decoding_grows_the_pool_a_few_times_only(self):
        cache, capacities = FlashCache(CONFIG), set()
        for _ in range(2000):
            append(cache, np.ones((2, 1), dtype=np.int64))
            capacities.add(cache.block_manager.groups[0].capacity)
        self.assertLessEqual(len(capacities), 6)

    def test_a_crop_behind_the_window_needs_recording(self):
        for recording in (False, True):
            cache = FlashCache(CONFIG)
            append(cache, np.ones((1, 10), dtype=np.int64), (3, 3))
            if recording:
                cache.activate_past_recording()
            append(cache, np.ones((1, 500), dtype=np.int64), (3, 3))
            if recording:
                cache.crop(torch.tensor(-400))
            else:
                self.assertRaisesRegex(ValueError, "window has moved on", cache.crop, -400)
            self.assertEqual(cache.layers[0].keys.sum(), 3)

    @parameterized.expand([({"max_batch_size": 0},), ({"max_cache_len": -1},), ({"dtype": torch.int8},)])
    def test_bad_argument(self, kwargs):
        with self.assertRaisesRegex(ValueError, next(iter(kwargs))):
            FlashCache(CONFIG, **kwargs)

    def test_it_converts_to_a_dynamic_cache_and_cannot_be_edited(self):
        cache = FlashCache(CONFIG)
        append(cache, np.array([[0, 7, 8]]))
        self.assertEqual(DynamicCache(cache).layers[1].keys.flatten().tolist(), [0, 7, 8])
        self.assertEqual(cache.layers[0].dtype, torch.float64)
        with self.assertRaisesRegex(AttributeError, 'cache_implementation="dynamic"'):
            cache.layers[0].keys = cache.layers[0].keys[:, :, :1]

    def test_a_stock_model_can_use_it(self):
        model, prompt = test_modeling_llama.LlamaModelTester().eager_model(), random_ids(2, 4)
        tokens = model.generate(prompt, max_new_tokens=4, **{CACHE: FlashCache(model.config)})
        self.assertTrue(torch.equal(tokens, model.generate(prompt, max_new_tokens=4)))

    def test_a_cache_of_another_model_or_batch_raises(self):
        tester, flash = test_modeling_llama.LlamaModelTester(), {"attn_implementation": "flash_attention_2"}
        model, input_ids = AutoModelForCausalLM.from_config(tester.config(), **flash), random_ids(3, 4).cpu()
        cache = model(input_ids, **{CACHE: FlashCache(model.config)})[CACHE]
        for changes, rows, message in (
            ({"num_hidden_layers": 3}, 3, "2 layers"),
            ({"num_key_value_heads": 2}, 3, r"heads of shape \(1, 32\)"),
            ({}, 2, "holds 3 rows"),
        ):
            other = AutoModelForCausalLM.from_config(tester.config(**changes), **flash)
            with self.assertRaisesRegex(ValueError, message):
                other(input_ids[:rows], **{CACHE: cache})
            self.assertEqual(cache.lengths, [4] * 3)
