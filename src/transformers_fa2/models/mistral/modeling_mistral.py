"""Mistral: Llama with a sliding window."""

from transformers import PreTrainedConfig
from transformers.models.mistral import modeling_mistral as stock

from ..attention import FlashAttention2
from ..fused import FusedMLP, FusedRMSNorm


class MistralRMSNorm(FusedRMSNorm, stock.MistralRMSNorm):
    """The stock norm on the package's kernels."""


class MistralMLP(FusedMLP, stock.MistralMLP):
    """The stock MLP, with its activation on the package's kernels."""


class MistralFlashAttention2(FlashAttention2, stock.MistralAttention):
    """`MistralAttention` on flash attention, with the same parameters."""

    fused_classes = MistralRMSNorm, MistralMLP

    @staticmethod
    def window_of(config: PreTrainedConfig) -> int | None:
        return config.sliding_window
