from .modeling_ministral import SPEC, MinistralFlashAttention2

__all__ = ["SPEC", "MinistralFlashAttention2"]
