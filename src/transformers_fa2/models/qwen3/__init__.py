from .modeling_qwen3 import SPEC, Qwen3FlashAttention2

__all__ = ["SPEC", "Qwen3FlashAttention2"]
