from .modeling_mistral import MistralFlashAttention2

__all__ = ["MistralFlashAttention2"]
