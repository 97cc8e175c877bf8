"""Seeded property tests of the batch description, against the rules written as a loop."""

import itertools
import random
import unittest

import torch
from parameterized import parameterized

from tests.testing_utils import DEVICE
from transformers_fa2 import pad_input, unpad_input
from transformers_fa2.attention.from_inputs import describe_batch

SEEDS = [(seed,) for seed in range(5)]


def documents_by_the_rules(mask, positions, offsets):
    """Each document's flat indices. A row that is all padding has one empty document."""
    documents = []
    columns = len(mask[0])
    for row, values in enumerate(mask):
        documents.append([])
        previous = None
        for column in (column for column, value in enumerate(values) if value):
            if previous is not None and (
                positions[row][column] < positions[row][previous]
                or positions[row][column] == 0
                or values[column] != values[previous]
                or any(row * columns + previous < offset <= row * columns + column for offset in offsets)
            ):
                documents.append([])
            documents[-1].append(row * columns + column)
            previous = column
    return documents


def random_matrix(draw, rows, columns, values):
    return [draw.choices(values, k=columns) for _ in range(rows)]


class DescribeBatchTest(unittest.TestCase):
    @parameterized.expand(SEEDS)
    def test_documents_follow_the_rules(self, seed):
        draw = random.Random(seed)
        for _ in range(100):
            rows, columns = draw.randint(1, 4), draw.randint(1, 9)
            mask = random_matrix(draw, rows, columns, draw.choice([[1], [0], [0, 1, 1], [0, 1, 1, 1, 2]]))
            steps = random_matrix(draw, rows, columns, draw.choice([[1], [1, 1, 1, 0, 3, -2]]))
            positions = [[max(position, 0) for position in itertools.accumulate(row)] for row in steps]
            offsets = sorted([0, rows * columns, *draw.choices(range(rows * columns + 1), k=draw.choice([0, 3]))])
            inputs = (torch.tensor(values, device=DEVICE) for values in (mask, positions, offsets))
            batch = describe_batch((rows, columns), DEVICE, *inputs)

            expected = documents_by_the_rules(mask, positions, offsets)
            flat = batch.unpad(torch.arange(rows * columns, device=DEVICE).view(rows, columns))[0]
            lengths = [columns] * rows if batch.cu_seqlens_q is None else batch.cu_seqlens_q.cu_seqlens.diff().tolist()
            self.assertEqual([part.tolist() for part in flat.split(lengths)], expected)
            self.assertEqual(batch.is_packed, len(expected) > rows)
            self.assertEqual(batch.token_indices is None, all(map(all, mask)))
            if batch.cu_seqlens_q is not None:
                self.assertEqual(batch.cu_seqlens_q.max_seqlen, max(lengths))
                for number, document in enumerate(expected):
                    self.assertEqual((batch.document_ids.flatten() == number).nonzero()[:, 0].tolist(), document)

    @parameterized.expand(SEEDS)
    def test_pad_undoes_unpad(self, seed):
        torch.manual_seed(seed)
        mask = (torch.rand(3, 7) < seed / 4).to(DEVICE)
        states = torch.randn(3, 7, 2, 5, device=DEVICE)
        batch = describe_batch((3, 7), DEVICE, mask)
        self.assertTrue(torch.equal(batch.pad(batch.unpad(states)), states * mask[..., None, None]))

    def test_a_float_mask_only_marks_real_tokens(self):
        batch = describe_batch((1, 4), DEVICE, torch.tensor([[0.25, 1.0, 0.0, 2.0]], device=DEVICE))
        self.assertEqual(batch.cu_seqlens_q.cu_seqlens.tolist(), [0, 3])

    def test_offsets_may_count_real_tokens(self):
        mask = torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1]], device=DEVICE)
        batch = describe_batch((2, 4), DEVICE, mask, None, torch.tensor([0, 1, 3, 5]))
        self.assertEqual(batch.cu_seqlens_q.cu_seqlens.tolist(), [0, 1, 3, 5])

    def test_tokens_past_the_last_offset_are_a_document(self):
        batch = describe_batch((1, 6), DEVICE, None, None, torch.tensor([0, 2, 4]))
        self.assertEqual(batch.cu_seqlens_q.cu_seqlens.tolist(), [0, 2, 4, 6])


class UnpadInputTest(unittest.TestCase):
    @parameterized.expand(SEEDS)
    def test_results_and_gradients(self, seed):
        torch.manual_seed(seed)
        kinds = torch.randint(3, (4, 6), device=DEVICE)
        mask, unused = (kinds == 1).long(), (kinds == 2).long() if seed % 2 else None
        taken = kinds > 0 if seed % 2 else kinds == 1
        states = torch.randn(4, 6, 3, device=DEVICE, requires_grad=True)

        tokens, indices, cu_seqlens, longest, used = unpad_input(states, mask, unused)
        self.assertTrue(torch.equal(tokens, states[taken]))
        self.assertEqual(cu_seqlens.tolist(), [0, *taken.sum(1).cumsum(0).tolist()])
        self.assertEqual((cu_seqlens.dtype, used.dtype), (torch.int32, torch.int32))
        self.assertEqual((longest, used.tolist()), (taken.sum(1).max().item(), mask.sum(1).tolist()))
        padded = pad_input(tokens, indices, 4, 6)
        self.assertTrue(torch.equal(padded, states * taken[..., None]))
        padded.sum().backward()
        self.assertTrue(torch.equal(states.grad, taken[..., None].expand(-1, -1, 3).float()))

    def test_wrong_shapes(self):
        with self.assertRaisesRegex(ValueError, r"attention_mask has shape \(2, 3\).*\(2, 4, 8\)"):
            unpad_input(torch.zeros(2, 4, 8), torch.ones(2, 3))
        with self.assertRaisesRegex(ValueError, r"indices has shape \(2,\).*\(3, 8\)"):
            pad_input(torch.zeros(3, 8), torch.arange(2), 2, 4)
