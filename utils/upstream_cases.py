"""The test classes that upstream_tests.py hands to pytest. The sdist has the mixin, but no model's tester."""

import functools
import importlib
import os
import unittest
from unittest import mock

import torch
import transformers
from transformers import testing_utils

from transformers_fa2.attention import function
from transformers_fa2.models import FAMILIES, load_spec

# The gates are decorators, so they are lifted before the mixin is imported.
testing_utils.require_flash_attn = lambda test: test
if os.environ.get("TRANSFORMERS_TEST_DEVICE") == "cpu":
    testing_utils.require_torch_accelerator = lambda test: test
    # Inductor's C++ for Phi's float16 backward pass does not compile, with stock attention either.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
common = importlib.import_module("upstream.test_modeling_common")

HEADS = "Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"


class ModelTester:
    batch_size, seq_length, vocab_size = 13, 7, 99

    def __init__(self, model_type):
        self.model_type = model_type

    def prepare_config_and_inputs_for_common(self):
        config = transformers.AutoConfig.for_model(
            self.model_type,
            vocab_size=self.vocab_size,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            # Newer releases set the norms' epsilon to 1, and the default weights then pass with any attention.
            initializer_range=0.1,
            rms_norm_eps=1.0,
            layer_norm_eps=1.0,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            **({} if self.model_type == "persimmon" else {"num_key_value_heads": 2}),
        )
        input_ids = common.ids_tensor([self.batch_size, self.seq_length], self.vocab_size)
        return config, {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids).tril()}


def on_our_attention(test):
    """Fails a test that passes without having called the package's attention."""

    @functools.wraps(test)
    def checked(self):
        attend, calls = function.attend_as_sdpa_does, []  # every call of `attention_forward` tries this first

        def recorded(module, *args):
            calls.append(module.layer_idx)
            return attend(module, *args)

        with mock.patch.object(function, "attend_as_sdpa_does", recorded):
            test(self)
        assert calls, "transformers_fa2's attention never ran"

    return checked


def case_for(model_type):
    """A test class with the mixin's FlashAttention-2 tests, and none of its others."""
    architecture = load_spec(model_type).decoder.__name__.removesuffix("Model")
    members = {
        name: on_our_attention(test) if "flash_attn_2" in name or "flash_attention_2" in name else None
        for name, test in vars(common.ModelTesterMixin).items()
        if name.startswith("test_") and callable(test)
    }
    names = [architecture + head for head in HEADS]
    members |= {
        "model_tester": ModelTester(model_type),
        "all_model_classes": tuple(getattr(transformers, name) for name in names if hasattr(transformers, name)),
        "_torch_compile_train_cls": getattr(transformers, f"{architecture}ForCausalLM"),
    }
    return type(f"{architecture}ModelTest", (common.ModelTesterMixin, unittest.TestCase), members)


globals().update({case.__name__: case for case in map(case_for, FAMILIES)})
