"""FP8 arithmetic in torch. It defines what the kernels compute, and runs wherever they cannot.

A tensor is held as e4m3 codes times fp32 scales. A scale is static, or comes from the largest magnitude along the last
dimension. A value beyond its scale's range saturates. Gradients pass through the rounding as if it were not there.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.devices import capability
from ..kernels.fp8 import FAST_SUM_INPUTS, LARGEST, LEAST_SCALE
from .availability import HALF_TYPES

FP8 = torch.float8_e4m3fn
# A product with a bias uses fast accumulation only if its result has at least this many elements. For a wide input and
# a result of up to about 2**17 elements, cuBLAS has no kernel that does both, and raises.
FAST_SUM_BIASED_OUTPUTS = 2**20


@torch.compiler.assume_constant_result
def has_fp8_tensor_cores(device: torch.device) -> bool:
    return capability(device) >= (8, 9)


def to_fp8(x: Tensor, static: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes, and the scales with a last dimension of 1."""
    x = x.detach().float()
    scales = x.abs().amax(-1, keepdim=True) / LARGEST if static is None else static.to(x).expand(*x.shape[:-1], 1)
    scales = scales.clamp(min=LEAST_SCALE)
    return (x / scales).clamp_(-LARGEST, LARGEST).to(FP8), scales


def from_fp8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.float().mul_(scales).to(dtype)


def rounded(x: Tensor, static: Tensor | None = None) -> Tensor:
    """`x` as FP8 would hold it."""
    held = from_fp8(*to_fp8(x, static), x.dtype)
    return held + (x - x.detach()) if x.requires_grad else held


def fits_fp8_tensor_cores(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether `multiply` can run there, with an output of this type."""
    return (
        has_fp8_tensor_cores(weight.device)
        and dtype in HALF_TYPES
        and not (weight.shape[0] % 16 or weight.shape[1] % 16)
    )


def multiply(
    x: tuple[Tensor, Tensor], weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A linear layer on the codes and scales of `(tokens, inputs)`. Without FP8 tensor cores, it expands the weight."""
    codes, scales = x
    bias = None if bias is None else bias.to(dtype)
    if fits_fp8_tensor_cores(weight, dtype) and len(codes):
        if bias is None and dtype == torch.float16:
            # Without a bias, torch's CUTLASS kernel (sm89, Blackwell, and Hopper before CUDA 12.9) writes bf16 bits.
            bias = weight_scale.new_zeros(len(weight), dtype=dtype)
        fast_sum = weight.shape[1] <= FAST_SUM_INPUTS
        if bias is not None and len(codes) * len(weight) < FAST_SUM_BIASED_OUTPUTS:
            fast_sum = False
        return torch._scaled_mm(
            codes, weight.T, scales, weight_scale.view(1, -1), bias, out_dtype=dtype, use_fast_accum=fast_sum
        )
    return F.linear(from_fp8(codes, scales, dtype), from_fp8(weight, weight_scale, dtype), bias)
