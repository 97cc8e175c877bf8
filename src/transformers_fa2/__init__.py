"""FlashAttention-2 for transformers, with nothing to build.

Importing this package lets any architecture that supports it load with `attn_implementation="flash_attention_2"`.
"""

from typing import TYPE_CHECKING, Any

from .releases import naming_the_supported_range

with naming_the_supported_range():
    from . import fp8, models
    from .cache import FlashCache
    from .integration import describe, install, patch, unpatch
    from .integration.provide import provide_flash_attn
    from .ops.attention import flash_attn_func, flash_attn_varlen_func
    from .ops.attention.packed import (
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
    )
    from .ops.availability import BackendUnavailableError
    from .ops.kvcache import flash_attn_with_kvcache
    from .ops.padding import (
        index_first_axis,
        index_first_axis_residual,
        index_put_first_axis,
        pad_input,
        unpad_input,
        unpad_input_for_concatenated_sequences,
    )
    from .ops.rotary import apply_rotary_emb

    install()
    del install

if TYPE_CHECKING:
    from .models.gemma import GemmaFlashAttention2
    from .models.gemma2 import Gemma2FlashAttention2
    from .models.gemma3_text import Gemma3FlashAttention2
    from .models.granite import GraniteFlashAttention2
    from .models.llama import LlamaFlashAttention2
    from .models.ministral import MinistralFlashAttention2
    from .models.mistral import MistralFlashAttention2
    from .models.mixtral import MixtralFlashAttention2
    from .models.olmo2 import Olmo2FlashAttention2
    from .models.olmo3 import Olmo3FlashAttention2
    from .models.persimmon import PersimmonFlashAttention2
    from .models.phi import PhiFlashAttention2
    from .models.phi3 import Phi3FlashAttention2
    from .models.qwen2 import Qwen2FlashAttention2
    from .models.qwen3 import Qwen3FlashAttention2
    from .models.qwen3_moe import Qwen3MoeFlashAttention2
    from .models.smollm3 import SmolLM3FlashAttention2

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError",
    "FlashCache",
    "Gemma2FlashAttention2",
    "Gemma3FlashAttention2",
    "GemmaFlashAttention2",
    "GraniteFlashAttention2",
    "LlamaFlashAttention2",
    "MinistralFlashAttention2",
    "MistralFlashAttention2",
    "MixtralFlashAttention2",
    "Olmo2FlashAttention2",
    "Olmo3FlashAttention2",
    "PersimmonFlashAttention2",
    "Phi3FlashAttention2",
    "PhiFlashAttention2",
    "Qwen2FlashAttention2",
    "Qwen3FlashAttention2",
    "Qwen3MoeFlashAttention2",
    "SmolLM3FlashAttention2",
    "apply_rotary_emb",
    "describe",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fp8",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "patch",
    "provide_flash_attn",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
    "unpatch",
]


def __getattr__(name: str) -> Any:
    """A family's attention class is imported when it is first asked for."""
    for family, class_name in models.FAMILIES.items():
        if name == class_name:
            return models.load_spec(family).attention
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
