from .modeling_olmo2 import SPEC, Olmo2FlashAttention2

__all__ = ["SPEC", "Olmo2FlashAttention2"]
