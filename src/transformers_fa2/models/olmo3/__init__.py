from .modeling_olmo3 import SPEC, Olmo3FlashAttention2

__all__ = ["SPEC", "Olmo3FlashAttention2"]
