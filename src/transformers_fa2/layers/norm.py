"""RMSNorm and LayerNorm on the package's kernels. The families' classes keep the stock names."""

from typing import Any

import torch
from torch import Tensor, nn

from ..attention.settings import settings_of
from ..ops.fusing import can_fuse
from ..ops.norm import Norm, fused_norm
from .stand_in import StandIn


class FusedNorm(StandIn):
    weight: nn.Parameter

    def as_norm(self) -> Norm:
        """What the kernels need to know of this module."""
        raise NotImplementedError

    def output_dtype(self, x: Tensor) -> torch.dtype:
        """The type that the stock `forward` returns."""
        raise NotImplementedError

    def fast_forward(self, *args: Any, **kwargs: Any) -> Tensor | None:
        if len(args) != 1 or kwargs or not can_fuse(settings_of(self).backend, args[0], *self._parameters.values()):
            return None
        x, weight = args[0], self.weight
        if weight is None or weight.shape != x.shape[-1:] or weight.dtype == torch.float64 or not self.may_stand_in():
            return None
        return fused_norm(x, self.as_norm(), self.output_dtype(x))


class FusedRMSNorm(FusedNorm):
    """For a norm of Llama's form."""

    variance_epsilon: float

    def as_norm(self) -> Norm:
        return Norm(self.weight, None, float(self.variance_epsilon), centered=False)

    def output_dtype(self, x: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, self.weight.dtype)


class FusedOlmoRMSNorm(FusedRMSNorm):
    """For a norm of OLMo's form, which rounds to the input's type last."""

    def output_dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype


class FusedGemmaRMSNorm(FusedNorm):
    """For a norm of Gemma's form, which multiplies by `1 + weight` in fp32."""

    eps: float

    def as_norm(self) -> Norm:
        return Norm(self.weight, None, float(self.eps), centered=False, unit_offset=True)

    def output_dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype


class LayerNorm(FusedNorm, nn.LayerNorm):
    """`nn.LayerNorm` on the package's kernels."""

    def as_norm(self) -> Norm:
        return Norm(self.weight, self.bias, float(self.eps), centered=True)

    def output_dtype(self, x: Tensor) -> torch.dtype:
        return torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
