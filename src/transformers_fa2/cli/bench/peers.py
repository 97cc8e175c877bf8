"""The other attention kernels that install without a build."""

import importlib.util
import statistics
from collections.abc import Sequence
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...ops.availability import is_hopper
from ..report import Row


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    with sdpa_kernel(backend):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def find_fa3(device: torch.device) -> ModuleType | None:
    """FlashAttention-3's forward pass, from the fa3-fwd wheel."""
    is_usable = is_hopper(device) and importlib.util.find_spec("fa3_fwd_interface")
    return importlib.import_module("fa3_fwd_interface") if is_usable else None


def with_ratios(rows: Sequence[Row]) -> list[Row]:
    """Add our rate over FA2's and over the best peer's, and a row of their geometric means."""
    for row in rows:
        best = max(row[peer] for peer in ("FA2", "cuDNN", "FA3") if peer in row)
        row |= {"ours / FA2": row["ours"] / row["FA2"], "ours / best": row["ours"] / best}
    means = {ratio: statistics.geometric_mean(row[ratio] for row in rows) for ratio in ("ours / FA2", "ours / best")}
    return [*rows, {"shape": "geometric mean", **means}]
