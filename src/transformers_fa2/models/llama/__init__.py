from .modeling_llama import SPEC, LlamaFlashAttention2

__all__ = ["SPEC", "LlamaFlashAttention2"]
