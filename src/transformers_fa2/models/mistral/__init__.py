from .modeling_mistral import SPEC, MistralFlashAttention2

__all__ = ["SPEC", "MistralFlashAttention2"]
