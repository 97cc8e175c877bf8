"""What the start of a capture waits for, and what waits for it."""

import threading
import unittest
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

from tests.model_tester import random_ids
from tests.models.llama import test_modeling_llama
from transformers_fa2 import patch
from transformers_fa2.generation import sampling_gate
from transformers_fa2.generation.sampling_gate import SAMPLING_GATE, SamplingGate


def pass_through(block):
    with block():
        return True


class SamplingGateTest(unittest.TestCase):
    def test_each_side_waits_for_the_other(self):
        gate = SamplingGate()
        for first, second in ((gate.inside, gate.closed), (gate.closed, gate.inside)):
            with ThreadPoolExecutor(1) as pool:
                with first():
                    other = pool.submit(pass_through, second)
                    self.assertFalse(wait([other], timeout=0.05).done)
                self.assertTrue(other.result(timeout=10))

    def test_a_thread_that_is_stuck_inside_blocks_no_capture(self):
        gate = SamplingGate()
        with mock.patch.object(sampling_gate, "PATIENCE_SECONDS", 0.01), ThreadPoolExecutor(1) as pool, gate.inside():
            self.assertTrue(pool.submit(pass_through, gate.closed).result(timeout=10))

    def test_generate_is_inside_only_between_forward_passes(self):
        model, seen = patch(test_modeling_llama.LlamaModelTester().eager_model()), []

        def look(*args):
            seen.append(threading.get_ident() in SAMPLING_GATE._inside)

        model.model.norm.register_forward_hook(look)
        model.generate(random_ids(1, 3), max_new_tokens=2, logits_processor=[lambda ids, scores: look() or scores])
        look()
        self.assertEqual(seen, [False, True, False, True, False])
