"""Run the FlashAttention-2 tests of transformers' own `ModelTesterMixin` on this package's families.

They come from the sdist of the installed release, which is kept in tests/.cache. Other arguments go to pytest.
"""

import argparse
import importlib.metadata
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import pytest

UTILS = Path(__file__).resolve().parent
CACHE = UTILS.parent / "tests/.cache"
# The mixin's module imports these, and the sdist leaves them out.
STAND_INS = {"exporters/test_export.py": "ExportTesterMixin", "generation/test_utils.py": "GenerationTesterMixin"}
# What `--cpu` runs by default, since CI has no time for every family.
CPU_SAMPLE = "llama", "persimmon", "qwen3", "gemma3_text"
PYTEST_OPTIONS = "-rfEs", "--show-capture=stderr", "-W", "ignore::pytest.PytestUnknownMarkWarning"


def sdist(version):
    path = CACHE / f"transformers-{version}.tar.gz"
    if not path.exists():
        options = ["--quiet", "--no-deps", "--no-binary", "transformers", "--dest", CACHE]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, f"transformers=={version}"], check=False)
    if not path.exists():
        sys.exit(f"{path} is missing. Fetch it where there is a network, with --download {version}.")
    return path


def unpack(version, package):
    for name, mixin in STAND_INS.items():
        (package / name).parent.mkdir(parents=True)
        (package / name).write_text(f"class {mixin}: ...\n")
    with tarfile.open(sdist(version)) as archive:
        source = archive.extractfile(f"transformers-{version}/tests/test_modeling_common.py").read()
    (package / "test_modeling_common.py").write_bytes(source)


class Tally:
    """A pytest plugin that keeps each test's outcome."""

    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--download", metavar="VERSION", help="only fetch that release's sdist, for an offline machine")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, lifting the tests' demand for a GPU")
    parser.add_argument("--all", action="store_true", help="run every family with --cpu too, and not just a sample")
    options, pytest_arguments = parser.parse_known_args()
    if options.download:
        print(sdist(options.download))
        return 0

    # On a GPU, the eager references would otherwise want kernels from the Hub.
    os.environ.update(RUN_SLOW="1", HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    if options.cpu:
        os.environ.update(TRANSFORMERS_TEST_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")
    os.environ["UPSTREAM_FAMILIES"] = " ".join(CPU_SAMPLE) if options.cpu and not options.all else ""
    version, tally = importlib.metadata.version("transformers"), Tally()
    with tempfile.TemporaryDirectory() as folder:
        unpack(version, Path(folder, "upstream"))
        cases = [str(UTILS / "upstream_cases.py"), "-o", f"pythonpath='{folder}'"]
        status = pytest.main([*cases, *PYTEST_OPTIONS, *pytest_arguments], plugins=[tally])
    counts = Counter(tally.outcomes.values())
    ran = counts["passed"] + counts["failed"]
    print(
        f"transformers {version}: {ran} ran, {counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['skipped']} skipped"
    )
    return status or (0 if ran else "No test ran. On a machine without a GPU, pass --cpu.")


if __name__ == "__main__":
    sys.exit(main())
