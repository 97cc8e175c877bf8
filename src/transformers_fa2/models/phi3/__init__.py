from .modeling_phi3 import SPEC, Phi3FlashAttention2

__all__ = ["SPEC", "Phi3FlashAttention2"]
