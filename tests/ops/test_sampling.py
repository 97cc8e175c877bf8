"""The sampling kernels against stock's logits processors."""

import math
import unittest

import numpy as np
import torch
from parameterized import parameterized
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.testing_utils import DEVICE, assert_as_accurate, require_gpu, require_triton, slow
from transformers_fa2.ops.sampling import process_scores

# Powers of two as factors, which every device applies exactly.
OPTIONS = {
    "top_k": {"top_k": 50},
    "top_k_beyond_the_vocabulary": {"top_k": 10**6},
    "top_p": {"top_p": 0.8713},
    "top_p_of_zero": {"top_p": 0.0},
    "min_p": {"min_p": 0.05},
    "all": {"penalty": 2.0, "temperature": 0.5, "top_k": 20, "top_p": 0.8713, "min_p": 0.05},
}


def rows_of_every_kind(size):
    """Without ties, with some, with many, with few finite scores or none, and with NaN and infinity."""
    plain, columns = torch.randn(size), torch.arange(size)
    rows = [plain * 4 - 20, plain.bfloat16().float(), (plain - 1).round().clamp(max=0)]
    rows += [plain.masked_fill(columns % (size // 3) != 1, -math.inf), torch.full((size,), -math.inf)]
    rows += [plain.masked_fill(columns == 7, value) for value in (-math.nan, math.inf)]
    return torch.stack(rows).to(DEVICE)


def stock(scores, ids=None, penalty=None, temperature=1.0, top_k=None, top_p=None, min_p=None):
    scores = (RepetitionPenaltyLogitsProcessor(penalty)(ids, scores) if penalty else scores) / temperature
    scores = TopKLogitsWarper(top_k)(ids, scores) if top_k else scores
    if top_p is not None:
        # Stock's sort may put ties in any order. Here it gets them in a stable one, and keeps as many as it will.
        ordered, order = scores.sort(stable=True)
        scores = scores.scatter(1, order, TopPLogitsWarper(top_p)(ids, ordered).sort().values)
    return MinPLogitsWarper(min_p)(ids, scores) if min_p else scores


@require_triton
class ProcessScoresTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.enterContext(np.errstate(invalid="ignore"))  # the interpreter subtracts infinities too

    def assert_as_stock(self, scores, ids=None, **options):
        before = scores.clone()
        actual = process_scores(scores, ids, **options)
        expected = stock(scores.double(), ids, **options).float()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(scores, before, rtol=0, atol=0, equal_nan=True)

    def check_every_kind_of_row(self, size, options):
        scores = rows_of_every_kind(size)
        ids = scores.topk(8).indices.repeat(1, 2) if "penalty" in options else None
        self.assert_as_stock(scores, ids, **options)

    @parameterized.expand(OPTIONS.items())
    def test_every_kind_of_row(self, name, options):
        self.check_every_kind_of_row(1001, options)

    @parameterized.expand(OPTIONS.items())
    @slow
    def test_a_real_vocabulary(self, name, options):
        self.check_every_kind_of_row(50257, options)

    @parameterized.expand([("top_k", 3), ("top_p", 0.5013)])
    def test_rows_of_several_tiles(self, name, value):
        self.assert_as_stock(torch.randn(1, 17000, device=DEVICE).mul(2).round().clamp(max=3), **{name: value})

    def test_the_penalty_on_views_and_many_ids(self):
        scores = torch.randn(2, 3, 5000, device=DEVICE)[:, 1]
        ids = torch.randint(5000, (2, 1100), device=DEVICE)[:, 3:]
        options = {"penalty": 1.3, "temperature": 0.7}
        actual = process_scores(scores, torch.cat((ids, ids + 5000, -1 - ids), dim=1)[:, 1:], **options)
        assert_as_accurate(actual, stock(scores, ids[:, 1:], **options), stock(scores.double(), ids[:, 1:], **options))

    @parameterized.expand([(1, 0.9), (64, 0.9), (256, 4.0)])
    @require_gpu
    def test_a_real_batch_repeats_without_a_sync(self, rows, spread):
        scores = (torch.randn(rows, 128256, device=DEVICE) * spread).bfloat16().float()
        ids = torch.randint(128256, (rows, 1500), device=DEVICE)
        self.assert_as_stock(scores, ids, penalty=2.0, top_k=50)
        options = {"penalty": 2.0, "top_p": 0.9}
        first = process_scores(scores, ids, **options)
        torch.cuda.set_sync_debug_mode("error")
        try:
            repeats = [process_scores(scores, ids, **options) for _ in range(5)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        self.assertTrue(all(torch.equal(first, repeat) for repeat in repeats))
        # Rounding decides about a token whose mass ends right at the edge.
        expected = stock(scores.double(), ids, **options).float()
        self.assertLessEqual((first != expected).sum(1).max().item(), 1)
