from .modeling_persimmon import PersimmonFlashAttention2

__all__ = ["PersimmonFlashAttention2"]
