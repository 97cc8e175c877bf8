"""`flash_attn_with_kvcache` against the definition, on every back end."""

import itertools
import unittest

import numpy as np
import torch
from parameterized import parameterized

from tests.ops.reference import (
    SCORE_OPTIONS,
    assert_finite_part_matches,
    random_states,
    reference_rows,
    score_options,
    skip_what_flash_attn_lacks,
)
from tests.testing_utils import (
    DEVICE,
    ON_GPU,
    assert_as_accurate,
    on_every_backend,
    require_gpu,
    skip_in_reference_mode,
    slow,
)
from transformers_fa2 import flash_attn_with_kvcache

CAPACITY = 384


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_rows_match(out, q, keys, values, part=0, **options):
    """`keys` and `values` list each row's tokens. `part` is 0 for the output, and 1 for the log-sum-exp."""

    def reference(dtype):
        rows = ([row.to(dtype) for row in side] for side in (q, keys, values))
        return torch.stack(list(reference_rows(*rows, **options))[part])

    assert_finite_part_matches(out, reference(q.dtype), reference(torch.float64), factor=3)


def rotated(states, cos, sin, positions, interleaved):
    """RoPE on the first channels of one row's `(tokens, heads, head_dim)`, in the type of `states`."""
    cos, sin = (table[positions, None].to(states.dtype) for table in (cos, sin))
    pairs = torch.arange(cos.shape[-1], device=DEVICE)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = states.clone()
    result[..., first] = states[..., first] * cos - states[..., second] * sin
    result[..., second] = states[..., second] * cos + states[..., first] * sin
    return result


@on_every_backend
class KVCacheTest(unittest.TestCase):
    def check(self, lengths, queries=1, new=1, page_size=None, heads=4, kv_heads=2, head_dim=32, splits=0, **options):
        """Every slot that holds no key holds NaN, and K and V are views of one buffer."""
        if "window_size" in options:
            skip_in_reference_mode(self)
        rows = len(lengths)
        q, k, v, _ = random_states([rows, queries], [rows, CAPACITY], self.dtype, heads, kv_heads, head_dim)
        buffer = torch.stack((k, v), dim=2)
        for row, length in enumerate(lengths):
            buffer[row, length:] = torch.nan
        table = None
        if page_size:
            order = torch.randperm(rows * CAPACITY // page_size, generator=torch.Generator().manual_seed(0)).to(DEVICE)
            buffer, table = buffer.view(-1, page_size, *buffer.shape[2:])[order], order.argsort().view(rows, -1).int()
        appended = [torch.stack([t[row, n : n + new] for row, n in enumerate(lengths)]) for t in (k, v)] if new else []

        settings = {"cache_seqlens": integers(lengths), "block_table": table, "num_splits": splits}
        out = flash_attn_with_kvcache(q, *buffer.unbind(2), *appended, **settings, backend=self.backend, **options)
        keys, values = ([t[row, : n + new] for row, n in enumerate(lengths)] for t in (k, v))
        assert_rows_match(out, q, keys, values, **options)
        in_order = (buffer if table is None else buffer[table.flatten()]).view(rows, CAPACITY, 2, kv_heads, head_dim)
        for row, key, value in zip(in_order, keys, values, strict=True):
            self.assertTrue(torch.equal(row[: len(key)], torch.stack((key, value), dim=1)))
            self.assertTrue(row[len(key) :].isnan().all())

    @parameterized.expand(itertools.product((None, 6, 64, 128), (0, 1, 5)))
    def test_odd_lengths(self, page_size, splits):
        self.check([0, 63, 64, 383, 113], page_size=page_size, splits=splits, causal=True)

    @parameterized.expand(
        itertools.product(
            (1, 3, 21), ({"causal": True}, {}, {"causal": True, "window_size": (70, 0)}, {"window_size": (3, 1)})
        )
    )
    def test_odd_queries_and_masks(self, queries, options):
        self.check([2, 203], queries, queries, page_size=64, splits=2, **options)

    def test_odd_queries_with_no_key(self):
        self.check([0, 2, 130], queries=4, new=0, splits=2, causal=True)

    @parameterized.expand(
        [(20, 2, 2), (64, 1, 1), (80, 3, 3), (96, 7, 1), (128, 24, 1), (256, 4, 2), (300, 4, 2), (512, 4, 2)]
    )
    def test_odd_heads(self, head_dim, heads, kv_heads):
        if head_dim > 256:
            skip_what_flash_attn_lacks(self, head_dim=head_dim)
        self.check([5, 130], heads=heads, kv_heads=kv_heads, head_dim=head_dim, page_size=64, splits=2)

    @parameterized.expand(itertools.product((56, 59, 60, 121), (None, 6)))
    def test_odd_heads_with_more_pairs_than_one_small_tile(self, head_dim, page_size):
        self.check([5, 130], 3, 3, page_size, heads=8, kv_heads=1, head_dim=head_dim, splits=2, causal=True)

    def test_integers_from_numpy_and_tensors(self):
        skip_in_reference_mode(self)
        q, k, v, _ = random_states([2, 3], [2, 20], self.dtype)
        settings = {"cache_seqlens": np.int64(17), "num_splits": np.int32(2), "window_size": torch.tensor([3, 2])}
        out = flash_attn_with_kvcache(q, k, v, **settings, backend=self.backend)
        assert_rows_match(out, q, k[:, :17], v[:, :17], window_size=(3, 2))

    @parameterized.expand([(None,), (17,)])
    def test_one_length_for_all_rows_and_chosen_rows(self, length):
        q, k, v, _ = random_states([2, 1], [3, 40], self.dtype)
        k, v = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (k, v))
        out = flash_attn_with_kvcache(
            q, k, v, cache_seqlens=length, cache_batch_idx=integers([2, 0]), backend=self.backend
        )
        assert_rows_match(out, q, k[[2, 0], :length], v[[2, 0], :length])

    def test_append_at_one_length(self):
        q, k, v, _ = random_states([2, 2], [2, 9], self.dtype)
        caches = [torch.cat((tensor[:, :7], torch.zeros_like(tensor)), dim=1) for tensor in (k, v)]
        out = flash_attn_with_kvcache(
            q, *caches, k[:, 7:], v[:, 7:], cache_seqlens=7, causal=True, backend=self.backend
        )
        assert_rows_match(out, q, k, v, causal=True)

    def test_log_sum_exp(self):
        skip_in_reference_mode(self)
        q, k, v, _ = random_states([2, 3], [2, 200], self.dtype)
        settings = {"cache_seqlens": integers([2, 200]), "return_softmax_lse": True, "num_splits": 3}
        _, lse = flash_attn_with_kvcache(q, k, v, causal=True, backend=self.backend, **settings)
        assert_rows_match(lse, q, [k[0, :2], k[1]], [v[0, :2], v[1]], part=1, causal=True)

    def test_one_needle_among_many_keys(self):
        length = 131_072 if ON_GPU else 1500
        q, k, v, _ = random_states([1, 1], [1, length], self.dtype, head_dim=64)
        k[0, length // 3, 0] = q[0, 0, 0] * 4
        assert_rows_match(flash_attn_with_kvcache(q, k, v, backend=self.backend), q, k, v)


@on_every_backend
class KVCacheOptionsTest(unittest.TestCase):
    def check(self, names=(), queries=3, pads=None, rotary=None, sizes=(32, 32), paged=False, splits=2, **options):
        """Append to three rows, and check the output, the log-sum-exp and the cache. Slots with no key hold NaN.

        `rotary` is the number of rotated channels, and whether they are interleaved.
        """
        skip_what_flash_attn_lacks(self, names)
        lengths, capacity, heads = [0, 77, 20], 96, 4
        q, k, v, _ = random_states([3, queries], [3, capacity], self.dtype, heads, 2, *sizes)
        options |= score_options(names, self.dtype, heads, capacity, len(lengths))
        starts = pads or [0] * 3
        new_places = [torch.arange(length, length + queries, device=DEVICE) for length in lengths]
        new = [torch.stack([row[places] for row, places in zip(side, new_places, strict=True)]) for side in (k, v)]
        slots = torch.arange(capacity, device=DEVICE)
        is_empty = (slots < integers(starts)[:, None]) | (slots >= integers(lengths)[:, None])
        # The cache holds the rows in reverse, so that a row's index in it differs from its index in the batch.
        caches = [tensor.masked_fill(is_empty[..., None, None], torch.nan).flip(0) for tensor in (k, v)]
        settings = {"cache_seqlens": integers(lengths), "num_splits": splits, "return_softmax_lse": True}
        if paged:
            settings["block_table"] = integers(range(18)).view(3, 6).flip(0)
        else:
            settings["cache_batch_idx"] = integers([2, 1, 0])
        if pads:
            settings["cache_leftpad"] = integers(pads)
        if rotary:
            angles = torch.rand(capacity, rotary[0] // 2, generator=torch.Generator().manual_seed(0)) * 2 * torch.pi
            cos, sin = angles.cos().to(DEVICE, self.dtype), angles.sin().to(DEVICE, self.dtype)
            settings |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": rotary[1]}

        def reference(dtype):
            """The output, the log-sum-exp, and the keys that the cache should hold."""
            rows, keys = q.to(dtype, copy=True), k.to(dtype, copy=True)
            for row, places in enumerate(new_places if rotary else ()):
                keys[row, places] = rotated(keys[row, places], cos, sin, places, rotary[1])
                # With no mask, every query takes the position of the first new key.
                is_masked = options.get("causal") or "window_size" in options
                rows[row] = rotated(rows[row], cos, sin, places if is_masked else places[:1], rotary[1])
            outputs, lses = reference_rows(rows, held(keys), held(v.to(dtype)), **options)
            return torch.stack(outputs), torch.stack(lses), torch.cat(held(keys))

        def held(rows):
            return [row[start : length + queries] for row, start, length in zip(rows, starts, lengths, strict=True)]

        inputs = [tensor.clone() for tensor in (q, *new)]
        pages = [cache.view(18, 16, *cache.shape[2:]) if paged else cache for cache in caches]
        out, lse = flash_attn_with_kvcache(inputs[0], *pages, *inputs[1:], **settings, backend=self.backend, **options)
        results = out, lse, torch.cat(held(caches[0].flip(0)))
        names = "out", "the log-sum-exp", "the cache's keys"
        for name, *triple in zip(names, results, reference(self.dtype), reference(torch.float64), strict=True):
            assert_as_accurate(*triple, 3, name)
        self.assertTrue(torch.equal(torch.cat(held(caches[1].flip(0))), torch.cat(held(v))))
        self.assertEqual(caches[0][..., 0, 0].isfinite().sum(), len(results[2]))
        self.assertTrue(all(map(torch.equal, inputs, (q, *new))))

    @parameterized.expand(SCORE_OPTIONS)
    def test_odd_one_score_option(self, name):
        self.check([name], causal=True)

    @parameterized.expand([(1,), (5,)])
    def test_odd_every_score_option(self, splits):
        """The sink must count once, however many parts the keys are split into."""
        self.check(SCORE_OPTIONS, paged=True, splits=splits)

    @parameterized.expand([("causal", {"causal": True}), ("window", {"window_size": (9, 1)})])
    def test_odd_left_padding(self, _, options):
        self.check(pads=[0, 67, 20], **options)

    @parameterized.expand(
        [
            ("interleaved", (32, True), {"causal": True}),
            ("halves", (32, False), {"causal": True, "paged": True}),
            ("partial_with_a_window", (16, False), {"window_size": (9, 1)}),
            ("partial_with_no_mask", (16, True), {}),
        ]
    )
    def test_odd_rotary(self, _, rotary, options):
        self.check(rotary=rotary, **options)

    @parameterized.expand([(1,), (3,)])
    def test_odd_every_option(self, queries):
        """A position for RoPE counts the left padding, and a distance for ALiBi does not depend on it."""
        self.check(SCORE_OPTIONS, queries, pads=[0, 5, 19], rotary=(16, True), causal=True)

    @parameterized.expand([(32, 64), (192, 128), (20, 7)])
    def test_odd_value_size(self, head_dim, value_dim):
        self.check(sizes=(head_dim, value_dim), paged=True, causal=True)

    @parameterized.expand([("empty_rows", 8), ("empty_cache", 0)])
    def test_sinks_with_no_key(self, _, capacity):
        skip_what_flash_attn_lacks(self, ["sinks"])
        q, k, v, _ = random_states([2, 1], [2, capacity], self.dtype, 4, 2)
        options = score_options(["sinks"], self.dtype, 4, 1)
        results = flash_attn_with_kvcache(
            q, k, v, cache_seqlens=integers([0, 0]), return_softmax_lse=True, backend=self.backend, **options
        )
        for part, result in enumerate(results):
            assert_rows_match(result, q, k[:, :0], v[:, :0], part, **options)


@require_gpu
class LargeCacheTest(unittest.TestCase):
    def test_more_than_two_to_the_31_elements(self):
        cache = torch.empty(33_000, 64, 8, 128, dtype=torch.float16, device=DEVICE)
        q, k, _, _ = random_states([1, 1], [1, 128], torch.float16, 8, 8, 128)
        cache[-2:] = k.view(2, 64, 8, 128)
        out = flash_attn_with_kvcache(q, cache, cache, block_table=integers([[32_998, 32_999]]), backend="triton")
        assert_rows_match(out, q, k, k)


@require_gpu
class EveryHeadSizeTest(unittest.TestCase):
    @parameterized.expand(range(1, 257))
    @slow
    def test_head_size(self, head_dim):
        """Each size is a kernel of its own, and ptxas has got some of them wrong."""
        for queries in (1, 5):
            q, k, v, _ = random_states([2, queries], [2, 150], torch.float16, 8, 2, head_dim)
            out = flash_attn_with_kvcache(q, k, v, causal=True, num_splits=1, backend="triton")
            assert_rows_match(out, q, k, v, causal=True)


class ArgumentTest(unittest.TestCase):
    @parameterized.expand(
        [
            ({"cache_seqlens": 8}, ValueError, "room for 8 keys, and 1 are new"),
            ({"cache_seqlens": torch.tensor([3, -1])}, ValueError, "holds -1"),
            ({"cache_seqlens": torch.tensor([3])}, ValueError, r"cache_seqlens.*\(1,\)"),
            ({"cache_seqlens": None}, ValueError, "together"),
            ({"v": None}, ValueError, "together"),
            ({"block_table": torch.tensor([[0], [2]])}, ValueError, "block_table holds 2"),
            ({"rotary_cos": torch.ones(8, 8)}, ValueError, "rotary_sin"),
            (dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(8, 16)), ValueError, "16"),
            ({"cache_leftpad": torch.ones(2)}, ValueError, "cache_leftpad"),
            ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes"),
            ({"sinks": torch.ones(3)}, ValueError, "sinks"),
            ({"softcap": -1.0}, ValueError, "softcap"),
            ({"v": torch.ones(2, 1, 1, 8)}, ValueError, r"\(2, 1, 1, 8\)"),
        ]
    )
    def test_bad_argument_writes_nothing(self, change, error, message):
        q, cache = torch.ones(2, 1, 1, 16), torch.zeros(2, 8, 1, 16)
        with self.assertRaisesRegex(error, message):
            flash_attn_with_kvcache(q, cache, cache, **{"k": q, "v": q, "cache_seqlens": 3} | change)
        self.assertEqual(cache.count_nonzero(), 0)
