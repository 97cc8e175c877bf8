"""Phi: the MLP beside attention, and optional head norms. Partial rotary shows in the width of `cos` alone."""

from transformers.models.phi import modeling_phi as stock

from ..attention import FlashAttention2, LayerParts
from ..fused import FusedMLP, LayerNorm


class PhiMLP(FusedMLP, stock.PhiMLP):
    """The stock MLP, with its activation on the package's kernels."""

    parts = LayerParts(None, ("fc1",), "activation_fn", "fc2", "final_layernorm")


class PhiFlashAttention2(FlashAttention2, stock.PhiAttention):
    """`PhiAttention` on flash attention, with the same parameters."""

    output_projection = "dense"
    layer_parts = PhiMLP.parts
    fused_classes = LayerNorm, PhiMLP
