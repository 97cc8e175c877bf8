"""Phi: optional norms on queries and keys. Its partial rotary embedding shows in the width of `cos` alone."""

from transformers.models.phi.modeling_phi import PhiAttention

from ..attention import FlashAttention2


class PhiFlashAttention2(FlashAttention2, PhiAttention):
    """`PhiAttention` on flash attention, with the same parameters."""

    output_projection = "dense"
