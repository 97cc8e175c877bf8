"""The four functions on stacked tensors, against the two functions that they call."""

import inspect
import unittest
from unittest import mock

import torch
from parameterized import parameterized

import transformers_fa2
from tests.testing_utils import DEVICE, on_every_backend, skip_in_reference_mode
from transformers_fa2 import flash_attn_func, flash_attn_varlen_func
from transformers_fa2.ops.attention import packed

LEADING_PARAMETERS = {
    "flash_attn_qkvpacked_func": ["qkv"],
    "flash_attn_kvpacked_func": ["q", "kv"],
    "flash_attn_varlen_qkvpacked_func": ["qkv", "cu_seqlens", "max_seqlen"],
    "flash_attn_varlen_kvpacked_func": ["q", "kv", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"],
}
DEFAULTS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
    "sinks": None,
    "backend": "auto",
}


def make_arguments(name, dtype=torch.float32):
    """The tensors of a call, the lengths that follow them, and the lengths that the unpacked function takes."""
    queries, keys = (torch.tensor(ends, dtype=torch.int32, device=DEVICE) for ends in ([0, 2, 7], [0, 6, 9]))
    shapes, lengths, unpacked_lengths = {
        "flash_attn_qkvpacked_func": ([(2, 7, 3, 4)], (), ()),
        "flash_attn_kvpacked_func": ([(2, 7, 4), (2, 9, 2, 2)], (), ()),
        "flash_attn_varlen_qkvpacked_func": ([(7, 3, 4)], (queries, 5), (queries, queries, 5, 5)),
        "flash_attn_varlen_kvpacked_func": ([(7, 4), (9, 2, 2)], (queries, keys, 5, 6), (queries, keys, 5, 6)),
    }[name]
    tensors = [torch.randn(*shape, 16, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]
    return tensors, lengths, unpacked_lengths


@on_every_backend
class PackedResultsTest(unittest.TestCase):
    @parameterized.expand(list(LEADING_PARAMETERS))
    def test_outputs_and_gradients_on_odd_lengths(self, name):
        skip_in_reference_mode(self)
        torch.manual_seed(0)
        tensors, lengths, unpacked_lengths = make_arguments(name, self.dtype)
        options = {"causal": True, "deterministic": True, "return_attn_probs": True, "backend": self.backend}
        *query, stacked = tensors
        parts = [stacked.select(-3, index).contiguous() for index in range(stacked.shape[-3])]
        unpacked = flash_attn_varlen_func if lengths else flash_attn_func
        expected = unpacked(*query, *parts, *unpacked_lengths, **options)
        actual = getattr(transformers_fa2, name)(*tensors, *lengths, **options)
        torch.testing.assert_close(actual, expected)
        grad_out = torch.randn_like(actual[0])
        torch.testing.assert_close(*(torch.autograd.grad(out, tensors, grad_out) for out, *_ in (actual, expected)))


class PackedInterfaceTest(unittest.TestCase):
    @parameterized.expand(LEADING_PARAMETERS.items())
    def test_the_signature_is_that_of_flash_attn(self, name, leading):
        parameters = inspect.signature(getattr(transformers_fa2, name)).parameters.values()
        expected = dict.fromkeys(leading, inspect.Parameter.empty) | DEFAULTS
        self.assertEqual([(it.name, it.default) for it in parameters], list(expected.items()))
        self.assertEqual([it.name for it in parameters if it.kind is it.KEYWORD_ONLY], ["sinks", "backend"])

    @parameterized.expand(list(LEADING_PARAMETERS))
    def test_every_option_arrives_under_its_name(self, name):
        tensors, lengths, _ = make_arguments(name)
        unpacked = flash_attn_varlen_func if lengths else flash_attn_func
        options = {option: object() for option in DEFAULTS}
        with mock.patch.object(packed, unpacked.__name__) as called:
            getattr(packed, name)(*tensors, *lengths, **options)
        received = inspect.signature(unpacked).bind(*called.call_args.args, **called.call_args.kwargs).arguments
        self.assertEqual({option: received[option] for option in options}, options)

    @parameterized.expand(list(LEADING_PARAMETERS))
    def test_one_step_of_the_backward_pass_writes_the_stacked_gradient(self, name):
        tensors, lengths, _ = make_arguments(name)
        with mock.patch.object(packed, "flash_attn_varlen_func" if lengths else "flash_attn_func") as called:
            getattr(packed, name)(*tensors, *lengths)
        _, k, v, *_ = called.call_args.args
        self.assertIs(k.grad_fn, v.grad_fn)
        self.assertIs(k.grad_fn.next_functions[0][0].variable, tensors[-1])

    @parameterized.expand(list(LEADING_PARAMETERS))
    def test_a_wrong_shape(self, name):
        (*query, stacked), lengths, _ = make_arguments(name)
        message = r"^kv must have shape \(.*, 2, kv_heads" if query else r"^qkv must have shape \(.*, 3, heads"
        for wrong in (stacked[None], stacked.narrow(-3, 0, 1), stacked.flatten()):
            with self.assertRaisesRegex(ValueError, message):
                getattr(packed, name)(*query, wrong, *lengths)
