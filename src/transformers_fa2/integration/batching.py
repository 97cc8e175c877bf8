"""`generate_batch`: keep it from asking for flash-attn, capturing what cannot be captured, or racing its buffers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, PreTrainedModel
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.model_runner import ModelRunner as StockRunner

from ..attention.settings import is_flash, settings_of
from ..ops.attention import CallKind, can_be_captured
from ..ops.graph_capture import without_garbage_collection
from .wrapping import Change, Method, wrap, wrap_flash, wrap_function


def changes() -> Iterator[Change]:
    yield wrap_flash(continuous_api.ContinuousMixin, "init_continuous_batching", _choose_graphs)
    yield wrap_function(continuous_api, "resolve_continuous_batching_config", _resolve_config, ("config", "cb_config"))
    for name in ("_reset_static_tensors", "prepare_batch_tensors"):
        yield wrap(ContinuousBatchingIOs, name, _finish_writing)
    yield wrap(StockRunner, "_capture_graph", _capture_undisturbed)


def _resolve_config(stock: Method, kwargs: dict[str, Any]) -> ContinuousBatchingConfig:
    if is_flash(kwargs["config"].get_text_config()):
        config = kwargs["cb_config"] = copy.copy(kwargs["cb_config"])
        config.max_blocks_per_request = 0  # this turns the block tables off, which our function does not read
    return stock(**kwargs)


def _finish_writing(buffers: ContinuousBatchingIOs, stock: Method, *args: Any, **kwargs: Any) -> None:
    """Stock writes these buffers on the current stream, then uses them on others that do not wait for it.

    On a busy GPU a late reset would overwrite a batch's slots, and its keys would never reach the cache.
    """
    stock(*args, **kwargs)
    if buffers.device.type == "cuda" and is_flash(buffers.config.get_text_config()):
        torch.cuda.current_stream(buffers.device).synchronize()


def _capture_undisturbed(_: StockRunner, stock: Method, forward: Method, stream: Any, model: Any, *inputs: Any) -> None:
    """An earlier call's graphs may be garbage by now, and collecting them would break this capture."""
    with without_garbage_collection() if is_flash(model.config.get_text_config()) else contextlib.nullcontext():
        stock(forward, stream, model, *inputs)


def _choose_graphs(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    """Only the fused GPU kernels leave the offsets on the device, as a CUDA graph needs."""
    head_dim = max(getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", 0) for module in model.modules())
    has_softcap = bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))
    kind = CallKind(model.device, model.dtype, head_dim or 64, softcap=has_softcap)
    if not can_be_captured(settings_of(model.base_model).backend, kind):
        config = copy.copy(kwargs.get("continuous_batching_config") or ContinuousBatchingConfig())
        config.use_cuda_graph = False
        kwargs["continuous_batching_config"] = config
    return stock(**kwargs)
