from .modeling_granite import SPEC, GraniteFlashAttention2

__all__ = ["SPEC", "GraniteFlashAttention2"]
