"""What the first `generate` of a process costs beyond a warm one."""

import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

from ..report import Row
from .geometries import build_model
from .measuring import wall_seconds


def _two_calls(model_name: str, device: torch.device, dtype: torch.dtype, triton_cache: str) -> Row:
    os.environ["TRITON_CACHE_DIR"] = triton_cache
    model = build_model(model_name, device, dtype)
    prompt = torch.randint(model.config.vocab_size, (1, 128), device=device)
    call = functools.partial(model.generate, prompt, max_new_tokens=32, do_sample=False, eos_token_id=None)
    first, warm = (wall_seconds(call, device) for _ in range(2))
    return {"first, s": first, "warm, s": warm, "extra, s": first - warm}


def first_call(model_name: str, device: torch.device, dtype: torch.dtype) -> list[Row]:
    """Two fresh processes. The first fills the Triton cache that the second finds."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return [
            {"Triton cache": state, **pool.submit(_two_calls, model_name, device, dtype, cache).result()}
            for state in ("empty", "filled")
        ]
