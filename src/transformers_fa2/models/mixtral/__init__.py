from .modeling_mixtral import SPEC, MixtralFlashAttention2

__all__ = ["SPEC", "MixtralFlashAttention2"]
