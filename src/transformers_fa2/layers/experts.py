"""What the kernels for a mixture of experts need of a stock block."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.availability import is_hopper
from .mlp import ACTIVATIONS
from .spec import MixtureOfExperts
from .user_code import is_library_code

# transformers' own ways to run the experts. Any other is a kernel that the user has asked for.
_STOCK_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")


class Experts(NamedTuple):
    """The weights of a block, each contiguous, and how it chooses among them."""

    router: Tensor  # (experts, hidden_size)
    gate_up: Tensor  # (experts, 2 * intermediate_size, hidden_size), the gate's rows first
    down: Tensor  # (experts, hidden_size, intermediate_size)
    activation: str
    top_k: int
    normalizes: bool  # whether the chosen experts' weights are scaled to a sum of 1


def as_experts(classes: MixtureOfExperts, block: Any, like: Tensor) -> Experts | None:
    """None unless the kernels compute what the block does, for inputs of the type, device and width of `like`."""
    router, experts = block._modules["gate"], block._modules["experts"]
    if (type(block), type(router), type(experts)) != classes or not is_library_code(experts._apply_gate):
        return None
    if experts.config._experts_implementation not in _STOCK_IMPLEMENTATIONS:
        return None
    weights = router.weight, experts.gate_up_proj, experts.down_proj
    for weight in weights:
        if type(weight) is not nn.Parameter or (weight.dtype, weight.device) != (like.dtype, like.device):
            return None
    count, width, inner = len(weights[0]), like.shape[-1], weights[2].shape[-1]
    shapes = (count, width), (count, 2 * inner, width), (count, width, inner)
    if any(weight.shape != shape or not weight.is_contiguous() for weight, shape in zip(weights, shapes, strict=True)):
        return None
    activation = ACTIVATIONS.get(type(experts.act_fn).__name__)
    if activation is None or not 1 <= router.top_k <= count:
        return None
    return Experts(*weights, activation, int(router.top_k), bool(getattr(router, "norm_topk_prob", True)))


def runs_without_sync(block: Any) -> bool:
    """Whether the block's own forward leaves the groups' sizes on the device, as a CUDA graph needs.

    torch has such a grouped product for bf16 on Hopper. Otherwise it reads the sizes on the host, and loops.
    """
    weight = block.experts.down_proj
    is_grouped = block.experts.config._experts_implementation in ("auto", "grouped_mm")
    return is_grouped and weight.dtype == torch.bfloat16 and is_hopper(weight.device)
