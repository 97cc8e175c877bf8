"""`flash_attn_varlen_func` over a block table, against the definition."""

import random
import unittest
from typing import NamedTuple

import torch
from parameterized import parameterized
from torch import Tensor

from tests.ops.reference import (
    SCORE_OPTIONS,
    assert_finite_part_matches,
    assert_matches,
    hopper_passes,
    offsets,
    packed_reference,
    random_states,
    score_options,
    skip_what_flash_attn_lacks,
    with_gradients,
)
from tests.testing_utils import (
    DEVICE,
    ON_GPU,
    assert_as_accurate,
    on_every_backend,
    require_gpu,
    require_hopper,
    skip_in_reference_mode,
)
from transformers_fa2 import flash_attn_varlen_func
from transformers_fa2.integers import cdiv

MASKS = [
    ("full", {}),
    ("causal", {"causal": True}),
    ("causal_window", {"causal": True, "window_size": (21, 0)}),
    ("two_sided_window", {"window_size": (5, 9)}),
    ("own_key_only", {"window_size": (0, 0)}),
]


class PagedInputs(NamedTuple):
    q: Tensor
    k_pages: Tensor
    v_pages: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    block_table: Tensor

    def attend(self, max_seqlen_q, max_seqlen_k, **options):
        return flash_attn_varlen_func(*self[:5], max_seqlen_q, max_seqlen_k, block_table=self.block_table, **options)


def paged_inputs(states, q_lengths, k_lengths, page_size, left=-1, layout="separate", room=None):
    """Scatter packed keys and values over shuffled pages. All that a call must not read is NaN, or -1 in the table.

    That is the queries past the last offset, the slots past a row's end, and the pages behind a window of `left` keys.
    `room` fixes the number of query tokens and of keys a row, so that different batches have the same shapes.
    """
    q, k, v = states[:3]
    tokens, keys = room or (len(q) + 3, max(k_lengths) + page_size)
    width = cdiv(keys, page_size)
    count = len(k_lengths) * width + 1
    k_pages, v_pages = (tensor.new_full((count, page_size, *tensor.shape[1:]), torch.nan) for tensor in (k, v))
    # The last page stays unused, since an entry of -1 would index it.
    table = torch.randperm(count - 1, generator=torch.Generator().manual_seed(len(k))).view(-1, width).int().to(DEVICE)
    for pages, queries, row_keys, row_values in zip(
        table, q_lengths, k.split(k_lengths), v.split(k_lengths), strict=True
    ):
        length = len(row_keys)
        first_page = max(length - queries - left, 0) // page_size if left >= 0 else 0
        places = torch.arange(first_page * page_size, length, device=DEVICE)
        slots = pages[places // page_size], places % page_size
        k_pages[slots], v_pages[slots] = row_keys[places], row_values[places]
        pages[:first_page] = pages[cdiv(length, page_size) :] = -1

    if layout == "heads_first":
        k_pages, v_pages = (pages.transpose(1, 2).contiguous().transpose(1, 2) for pages in (k_pages, v_pages))
    elif layout != "separate":
        axis = {"paired_pages": 1, "paired_tokens": 2}[layout]
        k_pages, v_pages = torch.stack((k_pages, v_pages), dim=axis).unbind(axis)
    q = torch.cat((q, q.new_full((tokens - len(q), *q.shape[1:]), torch.nan)))
    return PagedInputs(q, k_pages, v_pages, offsets(q_lengths), offsets(k_lengths), table)


def assert_paged_matches(out, lse, states, q_lengths, k_lengths, **options):
    """Rows may be decoding, so the factor is that of decoding. `lse` may be None."""
    plain = packed_reference(*states[:3], q_lengths, k_lengths, **options)
    exact = packed_reference(*(tensor.double() for tensor in states[:3]), q_lengths, k_lengths, **options)
    tokens = sum(q_lengths)
    assert_as_accurate(out[:tokens], plain[0], exact[0], 3, "out")
    assert (out[tokens:] == 0).all(), "the output past the last offset is not 0"
    if lse is not None:
        assert lse.shape == (out.shape[1], len(out))
        assert_finite_part_matches(lse[:, :tokens], plain[1], exact[1], 3, "the log-sum-exp")


class PagedTesterMixin:
    """The rows decode, prefill on a cache, have no query, have no key, and have more queries than keys."""

    head_dim = 32
    lengths = [1, 19, 0, 2, 5], [70, 48, 9, 0, 3]

    def attend(self, inputs, longest, **options):
        return inputs.attend(*longest, backend=self.backend, **options)

    def check(self, lengths=None, page_size=16, group=4, head_dim=None, value_dim=None, layout="separate", **options):
        head_dim = head_dim or self.head_dim
        skip_what_flash_attn_lacks(self, options, head_dim)
        lengths = q_lengths, k_lengths = lengths or self.lengths
        states = random_states([sum(q_lengths)], [sum(k_lengths)], self.dtype, 2 * group, 2, head_dim, value_dim)
        inputs = paged_inputs(states, *lengths, page_size, options.get("window_size", (-1, -1))[0], layout)
        out, lse, _ = self.attend(inputs, (max(q_lengths), max(k_lengths)), return_attn_probs=True, **options)
        assert_paged_matches(out, lse, states, *lengths, **options)

    @parameterized.expand([(2**31 - 1,), (2**32 + 3,), (2**40,)])
    def test_a_window_beyond_32_bits_hides_nothing(self, left):
        skip_in_reference_mode(self)
        states = random_states([sum(self.lengths[0])], [sum(self.lengths[1])], self.dtype, 8, 2, self.head_dim)
        out = paged_inputs(states, *self.lengths, 16).attend(500, 500, window_size=(left, 0), backend=self.backend)
        assert_paged_matches(out, None, states, *self.lengths, causal=True)

    def test_gradients_reach_the_queries_and_the_pages(self):
        skip_in_reference_mode(self)
        options, (q_lengths, k_lengths) = {"causal": True, "window_size": (21, 0)}, self.lengths
        states = random_states([sum(q_lengths)], [sum(k_lengths)], self.dtype, 8, 2, self.head_dim)

        def paged(*qkv):
            out = paged_inputs(qkv, *self.lengths, 16, left=21).attend(500, 500, backend=self.backend, **options)
            return out[: sum(q_lengths)]

        results = with_gradients(paged, *states)
        assert_matches(results, lambda *qkv: packed_reference(*qkv, *self.lengths, **options)[0], *states)

    @parameterized.expand(MASKS)
    def test_odd_lengths(self, _, options):
        self.check(**options)

    @parameterized.expand([(1,), (6,), (48,), (64,), (256,)])
    def test_odd_page_size(self, page_size):
        self.check(page_size=page_size, causal=True, window_size=(21, 0))

    @parameterized.expand([("paired_pages",), ("paired_tokens",), ("heads_first",)])
    def test_odd_strides(self, layout):
        self.check(layout=layout, causal=True)

    @parameterized.expand([(group,) for group in (1, 3, 7, 8, 24)])
    def test_odd_group(self, group):
        self.check(group=group, causal=True)

    @parameterized.expand([(80, 80), (64, 128), (128, 64)])
    def test_odd_head_and_value_size(self, head_dim, value_dim):
        self.check(head_dim=head_dim, value_dim=value_dim, causal=True)

    @parameterized.expand([("soft_cap_and_sinks", SCORE_OPTIONS[:2]), ("all", SCORE_OPTIONS)])
    def test_odd_score_options(self, _, names):
        k_lengths = self.lengths[1]
        options = score_options(names, self.dtype, 8, max(k_lengths), len(k_lengths))
        self.check(causal=True, window_size=(21, 0), softmax_scale=0.2, **options)

    def test_odd_rows_that_only_decode(self):
        self.check(([1, 1, 0, 1], [130, 1, 7, 64]), causal=True)

    def test_loose_upper_bounds_and_no_log_sum_exp(self):
        skip_what_flash_attn_lacks(self)
        q_lengths, k_lengths = self.lengths
        states = random_states([sum(q_lengths)], [sum(k_lengths)], self.dtype, 8, 2, self.head_dim)
        inputs = paged_inputs(states, *self.lengths, 16)
        out = self.attend(inputs, (len(inputs.q), 16 * inputs.block_table.shape[1]), causal=True)
        assert_paged_matches(out, None, states, *self.lengths, causal=True)

    def test_random_problems(self):
        draw, (q_lengths, k_lengths) = random.Random(0), self.lengths
        for _ in range(30 if ON_GPU else 3):
            # The last row keeps the batch as large as the others of this class.
            queries = [draw.choice([0, 1, draw.randrange(max(q_lengths))]) for _ in range(3)] + [max(q_lengths)]
            keys = [draw.choice([0, 16, draw.randrange(max(k_lengths))]) for _ in range(3)] + [max(k_lengths)]
            self.check((queries, keys), window_size=(draw.randrange(max(k_lengths)), draw.choice([0, 9])))


@on_every_backend
class PagedTest(PagedTesterMixin, unittest.TestCase):
    @parameterized.expand([(20, 20), (512, 512)])
    def test_odd_small_and_large_heads(self, head_dim, value_dim):
        self.check(([1, 5], [35, 20]), head_dim=head_dim, value_dim=value_dim, causal=True)

    @parameterized.expand([("no_queries", [0, 0], [5, 3]), ("no_keys", [2, 1], [0, 0])])
    def test_empty(self, _, q_lengths, k_lengths):
        self.check((q_lengths, k_lengths), causal=True)

    def test_rows_that_share_their_pages(self):
        skip_what_flash_attn_lacks(self)
        q, k, v, _ = random_states([7], [40], self.dtype, 8, 2)
        inputs = paged_inputs((q, k, v), [7], [40], 16)
        shared = {"cu_seqlens_q": offsets([4, 3]), "cu_seqlens_k": offsets([40, 32])}
        inputs = inputs._replace(block_table=inputs.block_table.expand(2, -1), **shared)
        states = q, torch.cat((k, k[:32])), torch.cat((v, v[:32]))
        assert_paged_matches(self.attend(inputs, (4, 40), causal=True), None, states, [4, 3], [40, 32], causal=True)


@require_hopper
class HopperPagedTest(PagedTesterMixin, unittest.TestCase):
    """The same tests, on sizes that the Hopper kernel takes. Each call also checks which kernel ran."""

    backend, dtype, head_dim = "triton", torch.float16, 128
    lengths = [1, 203, 0, 17, 1, 70, 128], [500, 333, 9, 0, 64, 25, 128]

    def attend(self, inputs, longest, **options):
        with hopper_passes() as passes:
            result = super().attend(inputs, longest, **options)
        is_for_hopper = longest[0] > 16 and inputs.k_pages.shape[1] % 16 == 0 and "alibi_slopes" not in options
        self.assertEqual(passes, {"forward"} if is_for_hopper else set())
        return result

    @parameterized.expand([((-1, -1),), ((700, 0),)])
    def test_odd_many_decoding_rows_and_one_long_chunk(self, window_size):
        keys = random.Random(0).choices(range(1, 900), k=150)
        self.check(([*[1] * 150, 1100], [*keys, 3100]), page_size=64, causal=True, window_size=window_size)

    def test_few_queries_on_many_keys_take_the_kernel_that_splits_the_keys(self):
        states = random_states([32], [4096], self.dtype, 16, 4, 128)
        with hopper_passes() as passes:
            out = paged_inputs(states, [32], [4096], 64).attend(32, 4096, causal=True, backend="triton")
        self.assertEqual(passes, set())
        assert_paged_matches(out, None, states, [32], [4096], causal=True)


@require_gpu
class PagedGpuTest(unittest.TestCase):
    @parameterized.expand([("decode", 1, 32), ("prefill", 200, 128)])
    def test_a_cuda_graph_follows_the_offsets_and_the_table(self, _, chunk, head_dim):
        options, room = {"causal": True, "window_size": (210, 0)}, (2 * chunk + 8, 600)
        batches = [
            ([1, chunk, 1, 0], [40, 250, 17, 0]),
            ([chunk, 0, 1, chunk], [600, 30, 599, chunk]),
            ([0, 1, 0, 0], [0, 1, 0, 5]),
            ([1, 1, 1, 1], [300, 0, 64, 600]),
        ]

        def prepare(lengths):
            states = random_states([sum(lengths[0])], [sum(lengths[1])], torch.float16, 8, 2, head_dim)
            return states, paged_inputs(states, *lengths, 16, left=210, room=room)

        captured, graph = prepare(batches[0])[1], torch.cuda.CUDAGraph()
        captured.attend(chunk, 600, return_attn_probs=True, **options)
        with torch.cuda.graph(graph):
            out, lse, _ = captured.attend(chunk, 600, return_attn_probs=True, **options)
        for lengths in batches:
            states, inputs = prepare(lengths)
            for tensor, source in zip(captured, inputs, strict=True):
                tensor.copy_(source)
            graph.replay()
            assert_paged_matches(out, lse, states, *lengths, **options)

    def test_more_than_two_to_the_31_elements(self):
        pages = torch.empty(132_000, 16, 8, 128, dtype=torch.float16, device=DEVICE)
        table = torch.arange(len(pages) - 8, len(pages), dtype=torch.int32, device=DEVICE)[None]
        for queries in (1, 100):
            q, k, _, _ = random_states([queries], [128], torch.float16, 32, 8, 128)
            pages[-8:] = k.view(8, 16, 8, 128)
            inputs = PagedInputs(q, pages, pages, offsets([queries]), offsets([128]), table)
            out = inputs.attend(queries, 128, causal=True, backend="triton")
            assert_paged_matches(out, None, (q, k, k), [queries], [128], causal=True)


class PagedArgumentTest(unittest.TestCase):
    def inputs(self):
        q, pages = torch.ones(3, 2, 16), torch.ones(4, 8, 1, 16)
        cu_seqlens = torch.tensor([[0, 1, 3], [0, 9, 14]], dtype=torch.int32)
        return PagedInputs(q, pages, pages.clone(), *cu_seqlens, torch.tensor([[2, 0], [3, -1]], dtype=torch.int32))

    @parameterized.expand(
        [
            ("past_the_pages", [[2, 4], [3, -1]], "block_table holds 4"),
            ("too_narrow", [[2], [3]], "9 keys.*block_table"),
            ("too_few_rows", [[2, 0]], "block_table"),
            ("one_dimension", [2, 3], "block_table"),
            ("not_integers", [[2.0, 0.0], [3.0, 1.0]], "block_table"),
        ]
    )
    def test_bad_table(self, _, table, message):
        with self.assertRaisesRegex(ValueError, message):
            self.inputs()._replace(block_table=torch.tensor(table)).attend(2, 9)

    def test_dropout_is_applied(self):
        torch.manual_seed(0)
        out = self.inputs().attend(2, 9, dropout_p=0.5)
        self.assertGreater(out.std(), 0.05)  # every value is 1, and so is every output without dropout
        self.assertAlmostEqual(out.mean().item(), 1, delta=0.5)
