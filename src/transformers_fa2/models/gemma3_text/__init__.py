from .modeling_gemma3_text import SPEC, Gemma3FlashAttention2

__all__ = ["SPEC", "Gemma3FlashAttention2"]
