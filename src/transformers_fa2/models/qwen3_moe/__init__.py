from .modeling_qwen3_moe import SPEC, Qwen3MoeFlashAttention2

__all__ = ["SPEC", "Qwen3MoeFlashAttention2"]
