"""What a CUDA graph needs to know of bitsandbytes' layers, which the fused decoder calls as they are."""

from typing import Any

from .user_code import Obstacle


def is_from_bitsandbytes(value: Any) -> bool:
    """Its weights and its state objects keep their scales in attributes, and not in parameters or buffers."""
    return type(value).__module__.startswith("bitsandbytes.")


def has_lasting_state(value: Any) -> bool:
    """The state of an 8-bit layer that looks for outliers changes with each pass, and no graph depends on it."""
    return is_from_bitsandbytes(value) and not vars(value).get("threshold")


def why_not_captured(name: str, module: Any) -> Obstacle | None:
    """For a module whose weight is no plain parameter."""
    kind = type(module).__name__ if is_from_bitsandbytes(module) else None
    if kind in ("Linear4bit", "LinearNF4", "LinearFP4"):
        return None
    if kind != "Linear8bitLt" or module.state.has_fp16_weights:
        return Obstacle(f"{name} is quantized by another library", "Load it in 16 bits, or use fp8.quantize.")
    if module.state.threshold > 0:
        return Obstacle(
            f"{name} is an 8-bit layer that looks for outliers on the host",
            "Load it in 4 bits, or with llm_int8_threshold=0.",
        )
    return None
