"""Compare every flash-capable type with eager attention: `python -m tests.architectures.sweep`."""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.architectures.comparison import NOT_BUILT, NOT_REACHED, PASSED, RAISED, WRONG, compare
from tests.architectures.tiny_models import flash_capable_types
from tests.testing_utils import DEVICE

FEWEST_BUILT = 150
LOWEST_PASS_RATE = 0.95
STATUSES = (PASSED, WRONG, RAISED, NOT_REACHED, NOT_BUILT)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="the types to run; all by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write the report")
    parser.add_argument("--attention", default="flash_attention_2", help="the attention to compare with eager")
    parser.add_argument("--backend", metavar="NAME", help="the back end to pass to transformers_fa2.patch")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="the number of processes")
    return parser.parse_args(arguments)


def prepare_process():
    # The models are too small to gain from more threads.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def outcomes_of(types, attention, backend, jobs):
    run = partial(compare, attention=attention, backend=backend)
    if jobs == 1:
        yield from map(run, types)
        return
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), prepare_process) as pool:
        yield from pool.map(run, types)


def report_of(outcomes, attention, backend):
    by_status = {
        status: {name: outcome.error for name, outcome in outcomes.items() if outcome.status == status}
        for status in STATUSES
    }
    counts = {status: len(types) for status, types in by_status.items()}
    return {
        "transformers": transformers.__version__,
        "torch": torch.__version__,
        "device": DEVICE.type,
        "attention": attention,
        "backend": backend,
        "counts": {"types": len(outcomes), "built": len(outcomes) - counts[NOT_BUILT], **counts},
        **by_status,
        PASSED: list(by_status[PASSED]),
        "details": {name: asdict(outcome) for name, outcome in outcomes.items() if outcome.status != NOT_BUILT},
    }


def shortfalls(counts, fewest_built):
    if counts[WRONG]:
        yield f"{counts[WRONG]} types are silently wrong."
    if counts["built"] < fewest_built:
        yield f"Only {counts['built']} types were built, and {fewest_built} are required."
    if counts[PASSED] < LOWEST_PASS_RATE * counts["built"]:
        yield f"Only {counts[PASSED]} of {counts['built']} types passed, and {LOWEST_PASS_RATE:.0%} must."


def main(arguments=None):
    options = parse_arguments(arguments)
    prepare_process()
    types = options.types or flash_capable_types()
    outcomes = {}
    for name, outcome in zip(types, outcomes_of(types, options.attention, options.backend, options.jobs), strict=True):
        outcomes[name] = outcome
        if outcome.status != PASSED:
            print(f"{name}: {outcome.status}: {outcome.error}", flush=True)
    report = report_of(outcomes, options.attention, options.backend)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {what}" for what, n in report["counts"].items()))
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n", "utf-8")
    # Types that were asked for by name must all be built.
    return "\n".join(shortfalls(report["counts"], len(options.types) or FEWEST_BUILT)) or None


if __name__ == "__main__":
    sys.exit(main())
