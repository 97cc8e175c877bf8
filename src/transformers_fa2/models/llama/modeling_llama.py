"""Llama, which the shared base describes as it is."""

from transformers.models.llama.modeling_llama import LlamaAttention

from ..attention import FlashAttention2


class LlamaFlashAttention2(FlashAttention2, LlamaAttention):
    """`LlamaAttention` on flash attention, with the same parameters."""
