"""The test classes that upstream_tests.py hands to pytest. The sdist has the mixin, but no model's tester."""

import dataclasses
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

VOCAB_SIZE = 99
# A family takes those of these settings that its config has.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    # The tests of equivalence shrink the window to two tokens, but only where one is switched on.
    "use_sliding_window": True,
    "sliding_window": 4096,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    # Newer releases set the norms' epsilon to 1, and the default weights then pass with any attention.
    "initializer_range": 0.1,
    "rms_norm_eps": 1.0,
    "layer_norm_eps": 1.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class ModelTester:
    batch_size, seq_length, vocab_size = 13, 7, VOCAB_SIZE

    def __init__(self, config_class):
        self.config_class = config_class

    def prepare_config_and_inputs_for_common(self):
        names = {field.name for field in dataclasses.fields(self.config_class)}
        config = self.config_class(**{name: value for name, value in TINY.items() if name in names})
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
    spec = load_spec(model_type)
    config_class = spec.decoder.config_class
    members = {
        name: on_our_attention(test) if "flash_attn_2" in name or "flash_attention_2" in name else None
        for name, test in vars(common.ModelTesterMixin).items()
        if name.startswith("test_") and callable(test)
    }
    heads = (
        transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING.get(config_class, None),
        transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING.get(config_class, None),
    )
    members |= {
        "model_tester": ModelTester(config_class),
        "all_model_classes": tuple(filter(None, (spec.decoder, spec.causal_lm, spec.sequence_classifier, *heads))),
        "_torch_compile_train_cls": spec.causal_lm,
    }
    return type(f"{spec.decoder.__name__}Test", (common.ModelTesterMixin, unittest.TestCase), members)


# upstream_tests.py names a sample here, or leaves it empty for every family.
families = os.environ.get("UPSTREAM_FAMILIES", "").split() or FAMILIES
globals().update({case.__name__: case for case in map(case_for, families)})
