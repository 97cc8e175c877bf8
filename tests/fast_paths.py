"""Whether a model is on every fast path that this machine has."""

from unittest import mock

import torch

from tests.model_tester import random_ids
from tests.testing_utils import ON_GPU
from transformers_fa2 import describe
from transformers_fa2.runtime.cuda_graphs import graphs_of
from transformers_fa2.runtime.model_runner import ModelRunner


def assert_fast_paths_are_on(model):
    """For a model in 16 bits. `describe` must say so, and `generate` must bear it out."""
    description = describe(model)
    lines = ["real tokens only: on", "head skips the padding: on", "prefill in chunks: on"]
    if ON_GPU:
        lines += ["fused Triton kernels", "decode on fused Triton layers: on", "decode as a CUDA graph: on"]
    assert all(line in description for line in lines), description

    input_ids = random_ids(3, 4)
    with (
        mock.patch.object(ModelRunner, "decode", autospec=True, side_effect=ModelRunner.decode) as step,
        mock.patch.object(ModelRunner, "_fused", autospec=True, side_effect=ModelRunner._fused) as from_python,
    ):
        model.generate(
            input_ids=input_ids, attention_mask=torch.ones_like(input_ids), min_new_tokens=6, max_new_tokens=6
        )
    assert step.call_count == 5, "the decode steps did not take the path that needs no sync"
    if ON_GPU:
        assert from_python.call_count <= 3, "more than the prefill, one step and its capture ran from Python"
        assert len(graphs_of(model.get_decoder())) > 0
