"""The device, the back ends that it has, the skips, and the measured tolerance."""

import importlib.util
import os
import unittest
from typing import NamedTuple

import torch
from parameterized import parameterized_class
from transformers import AutoModelForCausalLM

from transformers_fa2.kernels.devices import is_hopper
from transformers_fa2.ops.availability import flash_attn_obstacle, triton_obstacle
from transformers_fa2.ops.fp8 import has_fp8_tensor_cores

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
RUN_SLOW = os.environ.get("RUN_SLOW") == "1"
ON_GPU = DEVICE.type == "cuda"
HAS_TRITON = triton_obstacle(DEVICE, torch.float16, 64) is None
HAS_GRAPHS = ON_GPU or os.environ.get("SIMULATE_GRAPHS") == "1"
HAS_FLASH_ATTN = flash_attn_obstacle(DEVICE, torch.float16) is None

require_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")
require_hopper = unittest.skipUnless(is_hopper(DEVICE), "needs a Hopper GPU")
require_two_gpus = unittest.skipUnless(torch.cuda.device_count() > 1, "needs two GPUs")
require_triton = unittest.skipUnless(HAS_TRITON, "needs Triton")
require_bitsandbytes = unittest.skipUnless(importlib.util.find_spec("bitsandbytes"), "needs bitsandbytes")
require_fp8_kernels = unittest.skipUnless(
    HAS_TRITON and (not ON_GPU or has_fp8_tensor_cores(DEVICE)), "needs FP8 tensor cores"
)
require_compressed_tensors = unittest.skipUnless(
    importlib.util.find_spec("compressed_tensors"), "needs compressed-tensors"
)
require_hub = unittest.skipIf(os.environ.get("HF_HUB_OFFLINE") == "1", "needs the Hub")
slow = unittest.skipUnless(RUN_SLOW, "slow: set RUN_SLOW=1")

if HAS_FLASH_ATTN and not ON_GPU:
    # flash-attn's reference mode is plain torch, but its ops are registered for CUDA only.
    from flash_attn import flash_attn_interface

    for op in (flash_attn_interface._flash_attn_varlen_forward, flash_attn_interface._flash_attn_varlen_backward):
        op.register_kernel("cpu")(op._init_fn)


class Setup(NamedTuple):
    backend: str
    dtype: torch.dtype


# Triton's interpreter multiplies bf16 wrongly.
SETUPS = [
    Setup("torch", torch.float32),
    *[Setup("triton", torch.float16)] * HAS_TRITON,
    *[Setup("torch", torch.float16), Setup("auto", torch.bfloat16)] * ON_GPU,
    *[Setup("flash_attn", torch.float16)] * HAS_FLASH_ATTN,
]


def on_every_backend(cls):
    """Repeat a test class for each of `SETUPS`, with `backend` and `dtype` as attributes."""

    def name(cls, index, values):
        return f"{cls.__name__}_on_{values['backend']}_{str(values['dtype']).removeprefix('torch.')}"

    parameterized_class(Setup._fields, SETUPS, class_name_func=name)(cls)
    return None  # the repeats are in the module now, and the class itself must not be collected


def skip_in_reference_mode(test):
    if test.backend == "flash_attn" and not ON_GPU:
        test.skipTest("not in flash-attn's reference mode")


def skip_when_interpreted(test):
    if test.backend == "triton" and not ON_GPU:
        test.skipTest("too slow in Triton's interpreter")


def skip_with_experts(test):
    if test.tester.routings:
        test.skipTest("needs a dense MLP")


def load_model(folder, attention, **settings):
    """Flash attention gets the defaults. A stock reference is kept from downloading the Hub's kernels on a GPU."""
    kernels = {} if attention == "flash_attention_2" else {"use_kernels": False}
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, **kernels, **settings)


def largest_error(actual, reference):
    assert actual.shape == reference.shape, f"{actual.shape} is not {reference.shape}"
    return (actual.double() - reference.double()).abs().max().item() if actual.numel() else 0.0


def assert_as_accurate(actual, plain, reference, factor=2, what="result"):
    """`actual` may be `factor` times as far from `reference` as `plain` is, which is plain torch in the same type."""
    error, allowed = largest_error(actual, reference), factor * largest_error(plain, reference) + 1e-5
    assert error <= allowed, f"{what} is off by {error:.3g}, and {allowed:.3g} is allowed"
