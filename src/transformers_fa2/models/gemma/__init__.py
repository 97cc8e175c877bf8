from .modeling_gemma import SPEC, GemmaFlashAttention2

__all__ = ["SPEC", "GemmaFlashAttention2"]
