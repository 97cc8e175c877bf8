import importlib.util
import os
from unittest import mock

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def speed_up_the_interpreter():
    """Half of its time goes into work that changes no result."""
    from triton.runtime import interpreter

    # It works out overflow checks on all integer arithmetic, and applies them only in debug mode.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    # It patches the whole language again for each call of a helper, though once for each file and launch is enough.
    patch_language, launch, patched_files = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched_files:
            patched_files.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched_files.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    speed_up_the_interpreter()


def pose_as(capability):
    """Make the package choose as on an older GPU, and Triton multiply as it would there."""
    os.environ["DISABLE_MMA_V3"] = "1"
    from transformers_fa2.kernels import devices

    with mock.patch("torch.cuda.get_device_capability", return_value=divmod(capability, 10)):
        for device in ("cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
            devices.capability(torch.device(device))  # it remembers the answer


if "POSE_AS_SM" in os.environ:
    torch.cuda.init()
    pose_as(int(os.environ["POSE_AS_SM"]))


@pytest.fixture(autouse=True)
def release_large_allocations():
    """All workers share one GPU, so none may keep what a large test has left in its allocator's cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True, scope="session")
def simulate_graphs_if_asked():
    if os.environ.get("SIMULATE_GRAPHS") != "1" or torch.cuda.is_available():
        yield
        return
    from tests.simulated_graphs import simulated_graphs

    with simulated_graphs():
        yield
