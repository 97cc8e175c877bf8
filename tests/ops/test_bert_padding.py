"""The helpers of `flash_attn.bert_padding` that gather and scatter rows, and that unpad rows of several documents."""

import unittest

import torch

from tests.testing_utils import DEVICE
from transformers_fa2 import (
    index_first_axis,
    index_first_axis_residual,
    index_put_first_axis,
    pad_input,
    unpad_input_for_concatenated_sequences,
)


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


class IndexingTest(unittest.TestCase):
    def setUp(self):
        self.rows, self.indices = tensor([[1.0], [2.0], [3.0]], requires_grad=True), tensor([2, 0])

    def test_gather(self):
        gathered = index_first_axis(self.rows, self.indices)
        gathered.backward(tensor([[10.0], [20.0]]))
        self.assertEqual((gathered.tolist(), self.rows.grad.tolist()), ([[3], [1]], [[20], [0], [10]]))

    def test_the_residual_adds_its_gradient(self):
        gathered, residual = index_first_axis_residual(self.rows, self.indices)
        (10 * gathered.sum() + residual.sum()).backward()
        self.assertEqual((gathered.tolist(), residual.tolist()), ([[3], [1]], self.rows.tolist()))
        self.assertEqual(self.rows.grad.tolist(), [[11], [1], [11]])

    def test_scatter(self):
        scattered = index_put_first_axis(self.rows, tensor([3, 0, 1], dtype=torch.int32), 4)
        scattered.backward(tensor([[10.0], [20.0], [30.0], [40.0]]))
        self.assertEqual((scattered.tolist(), self.rows.grad.tolist()), ([[2], [3], [0], [1]], [[40], [10], [20]]))

    def test_bad_indices(self):
        for indices in (self.indices[None], self.indices.bool()):
            with self.assertRaisesRegex(ValueError, r"indices must be int32 or int64 of shape \(count,\)"):
                index_first_axis(self.rows, indices)
        with self.assertRaisesRegex(ValueError, r"indices has shape \(2,\).*needs \(3,\)"):
            index_put_first_axis(self.rows, self.indices, 4)


class ConcatenatedSequencesTest(unittest.TestCase):
    def setUp(self):
        self.states = torch.arange(1, 13, device=DEVICE).view(3, 4, 1)

    def test_each_document_gets_an_offset(self):
        lengths = tensor([[2, 1, 0, 0], [0, 0, 0, 0], [1, 0, 3, 0]])
        tokens, indices, cu_seqlens, longest = unpad_input_for_concatenated_sequences(self.states, lengths)
        self.assertEqual((cu_seqlens.tolist(), cu_seqlens.dtype, longest), ([0, 2, 3, 4, 7], torch.int32, 3))
        self.assertEqual(pad_input(tokens, indices, 3, 4)[..., 0].tolist(), [[1, 2, 3, 0], [0] * 4, [9, 10, 11, 12]])

    def test_a_batch_of_padding(self):
        tokens, _, cu_seqlens, longest = unpad_input_for_concatenated_sequences(self.states, tensor([[0] * 4] * 3))
        self.assertEqual((tokens.shape, cu_seqlens.tolist(), longest), ((0, 1), [0], 0))

    def test_bad_lengths(self):
        for message, lengths in (
            (r"needs \(3, 4\)", [[2, 2]] * 3),
            ("one of them is -1", [[2, -1, 0, 0]] * 3),
            ("Row 1 .* adds up to 5 tokens, but a row has 4", [[4, 0, 0, 0], [3, 2, 0, 0], [1, 0, 0, 0]]),
        ):
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                unpad_input_for_concatenated_sequences(self.states, tensor(lengths))
