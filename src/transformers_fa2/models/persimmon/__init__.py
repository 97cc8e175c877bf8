from .modeling_persimmon import SPEC, PersimmonFlashAttention2

__all__ = ["SPEC", "PersimmonFlashAttention2"]
