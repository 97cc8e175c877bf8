from .modeling_phi import SPEC, PhiFlashAttention2

__all__ = ["SPEC", "PhiFlashAttention2"]
