"""`generate_batch`: keep it from asking for flash-attn, capturing what cannot be captured, or racing its buffers."""

import copy
import functools
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, PreTrainedModel
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

from ..compat import as_keywords, positional_names
from ..models import FlashAttention2, is_ours
from ..models.settings import settings_of
from ..ops.backends import gpu_obstacle
from .wrapping import Method, wrap, wrap_flash


def install(attention: type[FlashAttention2]) -> None:
    wrap_flash(attention.stock_name("{}ForCausalLM"), "init_continuous_batching", _choose_graphs)


def install_shared() -> None:
    stock = continuous_api.resolve_continuous_batching_config
    names = positional_names(stock)

    @functools.wraps(stock)
    def resolve(*args: Any, **kwargs: Any) -> ContinuousBatchingConfig:
        kwargs = as_keywords(names, args, kwargs)
        if is_ours(kwargs["config"].get_text_config()):
            kwargs["cb_config"] = copy.copy(kwargs["cb_config"])
            kwargs["cb_config"].max_blocks_per_request = 0  # its block tables call the flash-attn package
        return stock(**kwargs)

    continuous_api.resolve_continuous_batching_config = resolve
    for name in ("_reset_static_tensors", "prepare_batch_tensors"):
        wrap(ContinuousBatchingIOs, name, _finish_writing)


def _finish_writing(buffers: ContinuousBatchingIOs, stock: Method, *args: Any, **kwargs: Any) -> None:
    """Stock writes these buffers on the current stream, then uses them on others that do not wait for it.

    On a busy GPU a late reset would overwrite a batch's slots, and its keys would never reach the cache.
    """
    stock(*args, **kwargs)
    if buffers.device.type == "cuda" and is_ours(buffers.config.get_text_config()):
        torch.cuda.current_stream(buffers.device).synchronize()


def _choose_graphs(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    """Only the fused GPU kernels leave the offsets on the device, as a CUDA graph needs."""
    head_dim = model.base_model.layers[0].self_attn.head_dim
    if gpu_obstacle(model.device, model.dtype, head_dim) or settings_of(model.base_model).backend == "flash_attn":
        config = copy.copy(kwargs.get("continuous_batching_config") or ContinuousBatchingConfig())
        config.use_cuda_graph = False
        kwargs["continuous_batching_config"] = config
    return stock(**kwargs)
