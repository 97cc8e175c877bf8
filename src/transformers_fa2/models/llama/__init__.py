from .modeling_llama import LlamaFlashAttention2

__all__ = ["LlamaFlashAttention2"]
