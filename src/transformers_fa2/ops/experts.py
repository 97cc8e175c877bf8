"""A mixture of experts for few tokens, without gradients. Importing this needs Triton, and callers check the shapes."""

from torch import Tensor

from ..kernels.experts import expert_linear, mix, route

__all__ = ["MAX_STREAMED_TOKENS", "add_experts", "route"]

# Each expert multiplies a whole tile of tokens, whichever chose it. Beyond this many, grouping the tokens is faster.
MAX_STREAMED_TOKENS = 128


def add_experts(
    x: Tensor, choices: tuple[Tensor, Tensor], gate_up: Tensor, activation: str, down: Tensor, residual: Tensor
) -> None:
    """Add the mixture's output for `(tokens, hidden_size)` to `residual` in place. `choices` come from `route`."""
    chosen, shares = choices
    activated = expert_linear(x.contiguous(), gate_up, chosen, activation)
    mix(expert_linear(activated, down, chosen), shares, residual)
