"""Phi: the MLP beside attention, and optional head norms. Partial rotary shows in the width of `cos` alone."""

from transformers.models.phi.modeling_phi import PhiAttention

from ..attention import FlashAttention2, LayerParts


class PhiFlashAttention2(FlashAttention2, PhiAttention):
    """`PhiAttention` on flash attention, with the same parameters."""

    output_projection = "dense"
    layer_parts = LayerParts(None, ("fc1",), "activation_fn", "fc2", "final_layernorm")
