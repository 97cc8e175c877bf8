"""The base of the families' attention classes."""

import functools
import sys
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..attention.from_hf_cache import describe_forward
from ..attention.function import AttentionOutput, cast_states, layer_mask
from ..attention.metadata import LayerMask, is_explicit, window_sides
from ..attention.settings import settings_of
from ..cache import StaticScales
from ..compat import CACHE, as_keywords, is_continuous_batching, positional_names, update_cache
from ..ops.fp8 import rounded
from ..ops.rotary import apply_rotary
from .lora import call_linear
from .spec import DecoderSpec
from .stand_in import StandIn
from .user_code import is_library_code

# True on an attention module whose keys and values are rounded to FP8.
FP8_CACHE_ATTRIBUTE = "_fa2_fp8_cache"


def fp8_cache_scales(attention: nn.Module) -> StaticScales | None:
    """None unless the module was quantized with its cache."""
    if not attention.__dict__.get(FP8_CACHE_ATTRIBUTE):
        return None
    return attention._buffers.get("k_scale"), attention._buffers.get("v_scale")


@torch.compiler.assume_constant_result
def has_stock_rope(stock_class: type) -> bool:
    """Whether the RoPE functions in the class's modeling file are still that file's own."""
    names = vars(sys.modules[stock_class.__module__])
    return _are_from(stock_class.__module__, names["apply_rotary_pos_emb"], names["rotate_half"])


@functools.lru_cache(maxsize=32)
def _are_from(file_name: str, *functions: Any) -> bool:
    return all(
        getattr(function, "__module__", None) == file_name and is_library_code(function) for function in functions
    )


class FlashAttention2(StandIn):
    """The projections, a fused RoPE, and then whichever function is registered as `flash_attention_2`."""

    spec: ClassVar[DecoderSpec]
    _parameter_names: ClassVar[tuple[str, ...]]

    config: PreTrainedConfig
    layer_idx: int
    head_dim: int
    scaling: float

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._parameter_names = positional_names(cls.stock_class.forward)

    @property
    def dropout_p(self) -> float:
        return self.attention_dropout  # type: ignore[return-value]

    @property
    def softcap(self) -> float | None:
        """The soft cap on the scores."""
        return None

    @property
    def has_rope(self) -> bool:
        return True

    @property
    def kv_heads(self) -> int:
        """Taken from the weight, since pruning may give each layer its own number and not update `out_features`."""
        linear = getattr(self, self.spec.qkv_projections[-1])
        return (len(linear.weight) if type(linear.weight) is nn.Parameter else linear.out_features) // self.head_dim

    @property
    def qk_norms(self) -> list[Any]:
        """The norms of the queries and of the keys, or none."""
        return [self._modules[name] for name in self.spec.qk_norms or () if name in self._modules]

    def split_heads(self, *projected: Tensor) -> tuple[Tensor, ...]:
        """The outputs of the input projections as queries, keys and values, each `(..., heads, head_dim)`."""
        return tuple(states.view(*states.shape[:-1], -1, self.head_dim) for states in projected)

    def normalize_heads(self, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        """A norm may be kept in fp32, and on CUDA `nn.LayerNorm` refuses an input of another type."""
        if not (norms := self.qk_norms):
            return query, key
        pairs = zip(norms, (query, key), strict=True)
        if self.spec.qk_norms_span_heads:
            return tuple(norm(x.flatten(-2)).view(x.shape) for norm, x in pairs)
        return tuple(norm(x.to(norm.weight.dtype) if isinstance(norm, nn.LayerNorm) else x) for norm, x in pairs)

    def fast_forward(self, *args: Any, **kwargs: Any) -> AttentionOutput | None:
        if not (self.may_stand_in() and has_stock_rope(self.stock_class)):
            return None
        kwargs = as_keywords(self._parameter_names, args, kwargs)
        hidden_states, rotary = kwargs.pop("hidden_states"), kwargs.pop("position_embeddings", None)
        backend = settings_of(self).backend
        projected = (call_linear(getattr(self, name), hidden_states, backend) for name in self.spec.qkv_projections)
        query, key, value = self.split_heads(*projected)
        query, key = self.normalize_heads(query, key)
        if self.has_rope:
            query, key = apply_rotary((query, key), rotary[0], rotary[1], backend)
        if not query.dtype == key.dtype == value.dtype:  # before a cache stores them
            query, key, value = cast_states(self, query, key, value)
        if scales := fp8_cache_scales(self):  # with any cache or none, so that no result depends on the chunks
            key, value = rounded(key, scales[0]), rounded(value, scales[1])
        kwargs["is_causal"] = kwargs.get("is_causal") is not False  # the stock decoder has looked at the config
        if kwargs.get(CACHE) is not None:
            key, value = self._update_cache(key, value, kwargs)

        attention_function = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation_internal]
        states, mask = (tensor.transpose(1, 2) for tensor in (query, key, value)), kwargs.pop("attention_mask", None)
        kwargs |= {"scaling": self.scaling, "dropout": self.dropout_p if self.training else 0.0}
        if self.softcap is not None:
            kwargs["softcap"] = self.softcap
        output, weights = attention_function(self, *states, mask, sliding_window=self._window(mask), **kwargs)
        if output.dtype != hidden_states.dtype and not torch.is_autocast_enabled(output.device.type):
            output = output.to(hidden_states.dtype)
        return call_linear(getattr(self, self.spec.output_projection), output.flatten(-2), backend), weights

    def _window(self, mask: Tensor | None) -> int | None:
        """As in eager attention the mask decides, where there is one."""
        if isinstance(mask, LayerMask):
            return mask.sliding_window
        return self.spec.sliding_window(self.config, self.layer_idx)

    def _update_cache(self, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        """Take the cache out of `kwargs`, and return the keys and values to attend to."""
        mask = kwargs.get("attention_mask")
        if not (isinstance(mask, LayerMask) or is_explicit(mask) or is_continuous_batching(kwargs)):
            # The layer has been called by itself, and attention would not know how much of the cache is written.
            window, is_causal = self._window(mask), kwargs["is_causal"]
            described = describe_forward(key, kwargs, window_sides(window, is_causal)[0], self.layer_idx)
            mask = kwargs["attention_mask"] = layer_mask(described, window, is_causal, key.device)
        cache, metadata = kwargs.pop(CACHE), mask.metadata if isinstance(mask, LayerMask) else None
        if metadata is not None and metadata.cache_step is not None:
            return key, value  # attention appends to the pages itself
        if metadata is not None and metadata.is_flat:
            key, value = metadata.pad(key), metadata.pad(value)
        cached = update_cache(cache, key.transpose(1, 2), value.transpose(1, 2), self.layer_idx, kwargs)
        if metadata is not None and metadata.is_flat:  # then nothing was cached before
            return tuple(metadata.unpad(states.transpose(1, 2)[:, : metadata.query_length]) for states in cached)
        return tuple(states.transpose(1, 2) for states in cached)
