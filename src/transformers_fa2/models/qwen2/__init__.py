from .modeling_qwen2 import SPEC, Qwen2FlashAttention2

__all__ = ["SPEC", "Qwen2FlashAttention2"]
