"""FlashAttention-2 for Llama, Mistral, Phi and Persimmon in transformers, with nothing to build.

Importing this package lets those models load with `attn_implementation="flash_attention_2"`.
"""

from .releases import naming_the_supported_range

with naming_the_supported_range():
    from . import fp8
    from .cache import FlashCache
    from .integration import describe, install, patch, unpatch
    from .models import LlamaFlashAttention2, MistralFlashAttention2, PersimmonFlashAttention2, PhiFlashAttention2
    from .ops.attention import flash_attn_func, flash_attn_varlen_func
    from .ops.availability import BackendUnavailableError
    from .ops.kvcache import flash_attn_with_kvcache
    from .padding import pad_input, unpad_input

    install()
    del install

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError",
    "FlashCache",
    "LlamaFlashAttention2",
    "MistralFlashAttention2",
    "PersimmonFlashAttention2",
    "PhiFlashAttention2",
    "describe",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fp8",
    "pad_input",
    "patch",
    "unpad_input",
    "unpatch",
]
