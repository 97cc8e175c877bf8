from .modeling_gemma2 import SPEC, Gemma2FlashAttention2

__all__ = ["SPEC", "Gemma2FlashAttention2"]
