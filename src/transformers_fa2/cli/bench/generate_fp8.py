"""`bench generate --fp8`: one model in 16 bits, then quantized, then as stock transformers loads that checkpoint."""

import importlib.util
import tempfile
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from ... import fp8
from ...fp8.targets import attention_modules
from ...layers.attention import FP8_CACHE_ATTRIBUTE
from ...ops.fp8 import has_fp8_tensor_cores
from ..report import Row
from .geometries import SMOLLM2, build_model
from .measuring import release
from .timed_generation import Case, Contender, measure

FP8_CASES = {
    "cuda": {
        "short": Case(1, 128, 256),
        "long-batch": Case(7, 32000, 512),
        "wide": Case(896, 128, 128),
        "long-output": Case(120, 128, 2048),
        "long-input": Case(120, 2048, 128),
        "long-both": Case(44, 2048, 2048),
        "medium": Case(256, 128, 256),
    },
    "cpu": {"short": Case(1, 64, 8, SMOLLM2)},
}
STOCK = "stock FP8"


def fp8_rows(
    cases: dict[str, Case],
    device: torch.device,
    dtype: torch.dtype,
    bandwidth: float | None,
    peers: bool,
    peer_tokens: int | None,
) -> list[Row]:
    """The cases share one model. Only one form of it is on the device at a time, so that each peak is its own."""
    model = build_model(next(iter(cases.values())).model, device, dtype)

    def timed(contender: Contender, *names: str) -> Iterator[Row]:
        for name in (name for name in cases if not names or name in names):
            yield from measure(model, name, cases[name], [contender], bandwidth)

    ours = Contender("ours, FP8", flash=True)
    rows = list(timed(ours._replace(name=f"ours, {str(dtype).removeprefix('torch.')}")))
    fp8.quantize(model)
    rows += timed(ours)
    if peers:
        rows += timed(Contender("ours, FP8, flash attention off", most_tokens=peer_tokens), "long-batch")
        if not has_fp8_tensor_cores(device) or not importlib.util.find_spec("compressed_tensors"):
            rows.append({"contender": STOCK, "note": "needs FP8 tensor cores and the compressed-tensors package"})
        else:
            with tempfile.TemporaryDirectory() as folder:
                # Stock would round its 16-bit cache, and save nothing by it.
                for attention in attention_modules(model).values():
                    delattr(attention, FP8_CACHE_ATTRIBUTE)
                model.save_pretrained(folder)
                model = None
                release()
                settings = CompressedTensorsConfig(use_optimized_inference=True)
                model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=settings)
                model.to(device)
            rows += timed(Contender(STOCK, most_tokens=peer_tokens))
    return [row for name in (*cases, None) for row in rows if row.get("case") == name]
