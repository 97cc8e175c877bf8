"""Mistral: Llama with a sliding window."""

from transformers import PreTrainedConfig
from transformers.models.mistral.modeling_mistral import MistralAttention

from ..attention import FlashAttention2


class MistralFlashAttention2(FlashAttention2, MistralAttention):
    """`MistralAttention` on flash attention, with the same parameters."""

    @staticmethod
    def window_of(config: PreTrainedConfig) -> int | None:
        return config.sliding_window
