"""The linear layer with FP8 weights."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from ..layers.stand_in import change_class
from ..ops.fp8 import FP8
from ..ops.fp8_linear import fp8_linear


class Fp8Linear(nn.Linear):
    """A frozen e4m3 `weight` with a `weight_scale` for each output. The input is rounded to e4m3 too: by the static
    `input_scale` if there is one, and else by a scale for each token.
    """

    weight_scale: Tensor
    input_scale: Tensor | None
    unquantized_dtype: torch.dtype

    @classmethod
    def take_over(
        cls, linear: nn.Linear, codes: Tensor, weight_scale: Tensor | None, input_scale: Tensor | None
    ) -> Self:
        """Turn `linear` into this class in place, and let go of its weight. A loader may add the scales later."""
        dtype, linear.weight = linear.weight.dtype, nn.Parameter(codes, requires_grad=False)
        linear.register_buffer("weight_scale", weight_scale)
        linear.register_buffer("input_scale", input_scale)
        change_class(linear, cls)
        cast(Self, linear).unquantized_dtype = dtype
        return cast(Self, linear)

    @property
    def compute_dtype(self) -> torch.dtype:
        """PEFT makes its adapters in this type, and without it in the weight's."""
        return self.unquantized_dtype

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.weight_scale, self.bias, self.input_scale)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (dtype := state_dict.get(f"{prefix}weight", self.weight).dtype) != FP8:
            raise ValueError(f"{prefix}weight is in {dtype}, but the layer holds FP8 codes. Load it before quantizing.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """The codes go as bytes, since `pickle.loads` fails on an FP8 tensor."""
        state = super().__getstate__()
        return state | {"_parameters": self._parameters | {"weight": self.weight.view(torch.uint8)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight = nn.Parameter(self.weight.view(FP8), requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to(dtype)` changes the type that the layer computes in, and leaves the codes and scales as they are."""

        def keeping_type(tensor: Tensor) -> Tensor:
            if not any(tensor is kept for kept in (self.weight, self.weight_scale, self.input_scale)):
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        self.unquantized_dtype = fn(self.weight.new_empty(0, dtype=self.unquantized_dtype)).dtype
        return super()._apply(keeping_type, recurse)


def is_quantized(model: nn.Module) -> bool:
    """Whether any of its layers is in FP8."""
    return any(isinstance(module, Fp8Linear) for module in model.modules())
