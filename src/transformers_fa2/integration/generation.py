"""`generate` on the stock caches."""

from typing import Any

from transformers import PreTrainedModel
from transformers.masking_utils import create_masks_for_generate

from ..models import FlashAttention2
from ..models.settings import is_flash
from .wrapping import Method, wrap_flash


def install(attention: type[FlashAttention2]) -> None:
    language_model = attention.stock_name("{}ForCausalLM")
    wrap_flash(language_model, "_prepare_cache_for_generation", _refuse_right_padding)
    wrap_flash(language_model, "_valid_auto_compile_criteria", _never_compile)
    language_model.create_masks_for_generate = staticmethod(_create_masks_for_generate)


def _refuse_right_padding(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    """By this step stock has resolved the mask, also one that it infers from the pad id."""
    mask = kwargs["model_kwargs"].get("attention_mask")
    if mask is not None and mask.ndim == 2 and ((mask[:, -1] == 0) & mask.any(1)).any():
        raise ValueError("generate would continue a padded position: pad the prompts on the left, not on the right.")
    return stock(**kwargs)


def _never_compile(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> bool:
    """Stock compiles the step for a static cache's fixed shapes. Ours reads only the real keys, whose count changes."""
    return False


def _create_masks_for_generate(**kwargs: Any) -> Any:
    """For a static cache stock cuts the mask to the cache's window, but the plan needs all of it."""
    return kwargs["attention_mask"] if is_flash(kwargs["config"]) else create_masks_for_generate(**kwargs)
