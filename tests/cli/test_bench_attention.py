"""`bench attention` on a CPU, with tiny shapes and stand-ins for CUDA's events and for FA3."""

import contextlib
import importlib
import itertools
import json
import tempfile
import time
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from parameterized import parameterized
from typer.testing import CliRunner

from transformers_fa2 import flash_attn_func, flash_attn_varlen_func
from transformers_fa2.cli import app
from transformers_fa2.cli.bench import attention_contenders, attention_shapes, measuring
from transformers_fa2.cli.bench.attention_shapes import PagedShape, Shape

# In the package, the command's name hides that of its module.
command = importlib.import_module("transformers_fa2.cli.bench.attention")

CPU = torch.device("cpu")
TINY = Shape((6, 6), heads=4, kv_heads=2, head_dim=16)
PREFILL = PagedShape((3, 5), (9, 5), heads=4, kv_heads=2, head_dim=16, page_size=4)
MIXED = PREFILL._replace(query_lengths=(1, 1, 5), key_lengths=(9, 2, 5))
FA3 = SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)


def events_on(clock):
    """Replace CUDA's events with ones that read `clock`, which counts seconds."""

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self):
            self.time = clock()

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return (end.time - self.time) * 1e3

    return mock.patch.object(torch.cuda, "Event", Event)


class ShapeTest(unittest.TestCase):
    def test_drawn_shapes_stay_in_their_ranges(self):
        shapes = [shape for seed in range(40) for shape in attention_shapes.draw_shapes(seed)]
        for shape in shapes:
            self.assertTrue(shape.is_dense and 200 <= shape.lengths[0] <= 16_000, shape)
            self.assertTrue(12_000 <= sum(shape.lengths) <= 32_000 and 16 <= shape.heads <= 40, shape)
        self.assertEqual({shape.heads / shape.kv_heads for shape in shapes}, set(range(1, 9)))
        self.assertEqual({shape.head_dim for shape in shapes}, {64, 80, 96, 128})

    @parameterized.expand([(attention_shapes.draw_shapes,), (attention_shapes.draw_mixed_batch,)])
    def test_the_seed_decides(self, draw):
        self.assertEqual(draw(1), draw(1))
        self.assertNotEqual(draw(1), draw(2))


class ClockTest(unittest.TestCase):
    def test_only_the_calls_are_timed(self):
        clock = SimpleNamespace(now=0.0)

        def spend(seconds):
            clock.now += seconds

        @contextlib.contextmanager
        def slow_context():
            spend(1)
            yield
            spend(1)

        contenders = {
            "fast": measuring.Contender(lambda: spend(0.001), slow_context),
            "slow": measuring.Contender(lambda: spend(0.04)),
        }
        with events_on(lambda: clock.now), mock.patch.object(time, "perf_counter", lambda: clock.now):
            results = measuring.seconds_per_call(contenders), measuring.host_seconds_per_call(contenders, CPU)
        for seconds in results:
            self.assertAlmostEqual(seconds["fast"], 0.001)
            self.assertAlmostEqual(seconds["slow"], 0.04)


class ContenderTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(mock.patch.object(attention_contenders, "DTYPE", torch.float32))

    @parameterized.expand(itertools.product((True, False), (True, False)))
    def test_peers_compute_what_we_do(self, training, causal):
        shape, results = TINY._replace(causal=causal), {}
        contenders = attention_contenders.attention_contenders(shape, CPU, training, ("FA2", "cuDNN", "math"))
        for name, contender in contenders.items():
            with contender.context():
                results[name] = contender.work() if training else [contender.work()]
        self.assertEqual(list(results), ["ours", "FA2", "math"])
        for name in ("FA2", "math"):
            packed = [tensor.transpose(1, 2).flatten(0, 1) for tensor in results[name]]
            torch.testing.assert_close(packed, list(results["ours"]))

    def test_paged_contenders_compute_the_same(self):
        prefill = attention_contenders.prefill_contenders(PREFILL, CPU)
        torch.testing.assert_close(prefill["paged"].work(), prefill["contiguous"].work())
        mixed = attention_contenders.mixed_contenders(MIXED, CPU)
        decoded, chunk = mixed["apart"].work()
        torch.testing.assert_close(mixed["together"].work(), torch.cat((decoded[:, 0], chunk)))


class CommandTest(unittest.TestCase):
    def setUp(self):
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory()), "results.json")
        tiny_shapes = {
            "draw_shapes": lambda seed: [TINY, TINY._replace(lengths=(seed + 2,))],
            "draw_mixed_batch": lambda seed: MIXED,
            "RAGGED_SHAPES": [TINY._replace(lengths=(3, 5)), TINY._replace(window=3)],
            "OPTION_SHAPES": [TINY._replace(dropout_p=0.1), TINY._replace(causal=False)],
            "PREFILL_SHAPES": {"tiny": PREFILL},
            **dict.fromkeys(("HOST_BOUND_SHAPE", "PLAIN_SHAPE", "LARGE_HEAD_SHAPE"), TINY),
        }
        for patcher in (
            events_on(time.perf_counter),
            mock.patch.multiple(attention_shapes, **tiny_shapes),
            mock.patch.multiple(measuring, TURN_SECONDS=0, HOST_CALLS_IN_A_TURN=1),
            mock.patch.multiple(command, find_device=lambda: CPU, capability=lambda device: (9, 0)),
            mock.patch.object(attention_contenders, "find_fa3", return_value=FA3),
        ):
            self.enterContext(patcher)

    def run_command(self, *arguments):
        arguments = ["bench", "attention", "--json", str(self.path), *arguments]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    def tables(self, *arguments):
        result = self.run_command(*arguments)
        self.assertEqual(result.exit_code, 0, result.output)
        return json.loads(self.path.read_text())["tables"]

    def test_drawn_shapes(self):
        forward, training = self.tables("--case", "drawn", "--seed", "5").values()
        first, second, mean, lowest = forward
        self.assertEqual(second["shape"], "1 x 7, 4/2/16")
        self.assertAlmostEqual(first["ours / best"], first["ours"] / max(first["FA2"], first["FA3"]))
        self.assertAlmostEqual(mean["ours / best"] ** 2, first["ours / best"] * second["ours / best"])
        self.assertEqual(lowest["ours / best"], min(first["ours / best"], second["ours / best"]))
        # A CPU has no cuDNN, so its cells are empty.
        self.assertEqual((training[0]["cuDNN"], training[0]["ours / cuDNN"]), (None, None))

    @parameterized.expand(
        [
            ("ragged", [4]),
            ("host", [2]),
            ("options", [2]),
            ("large-head", [1]),
            ("scores", [2]),
            ("paged", [1, 1]),
        ]
    )
    def test_each_ratio_is_that_of_its_columns(self, case, row_counts):
        tables = self.tables("--case", case)
        self.assertEqual([len(rows) for rows in tables.values()], row_counts)
        for row in itertools.chain(*tables.values()):
            for top, bottom in (column.split(" / ") for column in row if " / " in column):
                if row.get(bottom):
                    self.assertAlmostEqual(row[f"{top} / {bottom}"], row[top] / row[bottom])

    def test_a_failure_shows_the_finished_tables_and_writes_no_file(self):
        with mock.patch.dict(command.CASES, paged=mock.Mock(side_effect=torch.OutOfMemoryError("no room"))):
            result = self.run_command("--case", "large-head", "--case", "paged")
        self.assertIn("Large heads", result.stdout)
        self.assertEqual((result.exit_code, result.stderr), (1, "Error: the benchmark failed: no room\n"))
        self.assertFalse(self.path.exists())

    def test_unknown_case(self):
        self.assertIn("unknown case nothing", self.run_command("--case", "nothing").stderr)
