"""A process that serves calls of many kinds and shapes holds no more memory as time goes on."""

import gc
import random
import unittest

import peft
import torch

from tests.model_tester import in_type, random_ids
from tests.models.llama import test_modeling_llama
from tests.testing_utils import ON_GPU, require_gpu, slow
from transformers_fa2 import FlashCache, patch
from transformers_fa2.compat import CACHE

MIB = 2**20


class MixedCalls:
    """Makes calls of each kind in turn, in seeded random shapes of up to `rows` x `length` and `new_tokens`."""

    def __init__(self, dtype, rows, length, new_tokens):
        tester = test_modeling_llama.LlamaModelTester()
        self.model, self.draft, base = (
            patch(in_type(tester.eager_model(num_hidden_layers=layers), dtype)) for layers in (2, 1, 2)
        )
        self.adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).eval()
        self.limits, self.numbers = (rows, length, new_tokens), random.Random(0)
        torch.manual_seed(0)
        sampling = {"do_sample": True, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.1}
        ending = {"do_sample": True, "num_return_sequences": 2, "eos_token_id": list(range(3, 30))}
        self.kinds = [
            self.generate,
            self.score,
            self.chat,
            lambda ids, count: self.generate(ids, count, **sampling),
            lambda ids, count: self.generate(ids, count, **ending),
            lambda ids, count: self.generate(ids, count, num_beams=4),
            lambda ids, count: self.generate(ids, count, cache_implementation="static"),
            lambda ids, count: self.generate(ids[:1].repeat(1, 2), count, prompt_lookup_num_tokens=5),
            lambda ids, count: self.generate(ids[:1], count, assistant_model=self.draft),
            lambda ids, count: self.adapted.generate(ids, max_new_tokens=count),
            lambda ids, count: self.own_loop(ids, count, FlashCache(self.model.config)),
            lambda ids, count: self.own_loop(ids, count, None),
        ]

    def generate(self, ids, count, **options):
        """Each row after the first has one more column of padding."""
        mask = torch.ones_like(ids).triu()
        mask[:, -1] = 1
        return self.model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)

    def score(self, ids, count):
        self.model(ids, use_cache=False)

    def chat(self, ids, count):
        first = self.generate(ids[:1], count, return_dict_in_generate=True)
        self.generate(torch.cat((first.sequences, ids[:1]), dim=1), count, **{CACHE: first[CACHE]})

    def own_loop(self, ids, count, cache):
        for _ in range(count):
            outputs = self.model(ids, use_cache=True, **{CACHE: cache})
            ids, cache = outputs.logits[:, -1:].argmax(-1), outputs[CACHE]

    @torch.no_grad()
    def run(self, calls):
        for index in range(calls):
            rows, length, count = (self.numbers.randint(1, limit) for limit in self.limits)
            self.kinds[index % len(self.kinds)](random_ids(rows, length, seed=index), count)

    def run_each_kind_alike(self):
        """Whatever is kept from the last call of a kind, such as stock's static cache, then has the same size."""
        with torch.no_grad():
            for kind in self.kinds:
                kind(random_ids(2, 5), 2)


def gpu_bytes():
    """Allocated and reserved. The second includes the graphs' private pools."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def live_tensors():
    """Keys, values and activations. Torch's back end keeps the indices of its last four batches, which vary."""
    gc.collect()
    return sum(type(it) is torch.Tensor and it.is_floating_point() for it in gc.get_objects())


class FlatMemoryTest(unittest.TestCase):
    @require_gpu
    @slow
    def test_2000_calls_leave_gpu_memory_flat(self):
        """The first half fills the bounded store of graphs, and the second half may not add to it."""
        calls, readings = MixedCalls(torch.float16, rows=16, length=100, new_tokens=12), []
        for _ in range(8):
            calls.run(250)
            calls.run_each_kind_alike()
            readings.append(gpu_bytes())
        # Which graphs are held varies, and so do their buffers. The allocator reserves up to 20 MiB at a time.
        allocated, reserved = zip(*readings, strict=True)
        self.assertLessEqual(max(allocated[4:]), max(allocated[:4]) + 2 * MIB, allocated)
        self.assertLessEqual(max(reserved[4:]), max(reserved[:4]) + 20 * MIB, reserved)

    @unittest.skipIf(ON_GPU, "on a GPU, the graphs of the first calls keep tensors")
    def test_a_few_calls_keep_no_tensor(self):
        calls = MixedCalls(torch.float32, rows=3, length=20, new_tokens=3)
        calls.run_each_kind_alike()
        before = live_tensors()
        calls.run(len(calls.kinds))
        self.assertLessEqual(live_tensors(), before)
