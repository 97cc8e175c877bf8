from .modeling_phi import PhiFlashAttention2

__all__ = ["PhiFlashAttention2"]
