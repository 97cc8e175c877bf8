"""`generate_batch`: keep its set-up from asking for flash-attn, and from capturing what cannot be captured."""

import copy
import functools
from typing import Any

from transformers import ContinuousBatchingConfig, PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching import continuous_api

from ..compat import as_keywords, positional_names
from ..models import ATTENTION_CLASSES, FlashAttention2
from ..models.settings import is_flash, settings_of
from ..ops.backends import gpu_obstacle
from .wrapping import Method, wrap_flash


def install(attention: type[FlashAttention2]) -> None:
    wrap_flash(attention.stock_name("{}ForCausalLM"), "init_continuous_batching", _choose_graphs)


def install_shared() -> None:
    stock = continuous_api.resolve_continuous_batching_config
    names = positional_names(stock)

    @functools.wraps(stock)
    def resolve(*args: Any, **kwargs: Any) -> ContinuousBatchingConfig:
        kwargs = as_keywords(names, args, kwargs)
        config: PreTrainedConfig = kwargs["config"].get_text_config()
        if config.model_type in ATTENTION_CLASSES and is_flash(config):
            kwargs["cb_config"] = copy.copy(kwargs["cb_config"])
            kwargs["cb_config"].max_blocks_per_request = 0  # its block tables call the flash-attn package
        return stock(**kwargs)

    continuous_api.resolve_continuous_batching_config = resolve


def _choose_graphs(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    """Only the fused GPU kernels leave the offsets on the device, as a CUDA graph needs."""
    head_dim = model.base_model.layers[0].self_attn.head_dim
    if gpu_obstacle(model.device, model.dtype, head_dim) or settings_of(model.base_model).backend == "flash_attn":
        config = copy.copy(kwargs.get("continuous_batching_config") or ContinuousBatchingConfig())
        config.use_cuda_graph = False
        kwargs["continuous_batching_config"] = config
    return stock(**kwargs)
