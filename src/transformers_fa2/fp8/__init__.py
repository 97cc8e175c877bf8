"""FP8 weights, activations and KV cache: `measure` on sample text, then `quantize` in place."""

from .calibration import measure
from .conversion import quantize
from .linear import Fp8Linear, is_quantized

__all__ = ["Fp8Linear", "is_quantized", "measure", "quantize"]
