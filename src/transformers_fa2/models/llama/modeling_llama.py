"""Llama, which the shared base describes as it is."""

from transformers.models.llama import modeling_llama as stock

from ..attention import FlashAttention2
from ..fused import FusedMLP, FusedRMSNorm


class LlamaRMSNorm(FusedRMSNorm, stock.LlamaRMSNorm):
    """The stock norm on the package's kernels."""


class LlamaMLP(FusedMLP, stock.LlamaMLP):
    """The stock MLP, with its activation on the package's kernels."""


class LlamaFlashAttention2(FlashAttention2, stock.LlamaAttention):
    """`LlamaAttention` on flash attention, with the same parameters."""

    fused_classes = LlamaRMSNorm, LlamaMLP
