from .modeling_smollm3 import SPEC, SmolLM3FlashAttention2

__all__ = ["SPEC", "SmolLM3FlashAttention2"]
