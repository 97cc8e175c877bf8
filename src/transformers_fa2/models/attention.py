"""The base of the four attention classes. Its defaults are Llama's."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..cache import FlashCache, StaticScales
from ..compat import CACHE, as_keywords, continuous_cache, positional_names, update_cache, update_continuous_cache
from ..ops.attention import AttentionArgs, Options, attend
from ..ops.availability import HALF_TYPES
from ..ops.fp8 import rounded
from ..ops.rotary import apply_rotary
from .lora import call_linear
from .masked import masked_attention
from .plan import PLAN, Plan, is_explicit, make_plan, reach_of, wants_weights
from .settings import is_flash, settings_of

AttentionOutput = tuple[Tensor, Tensor | None]
# True on an attention module whose keys and values are rounded to FP8.
FP8_CACHE_ATTRIBUTE = "_fa2_fp8_cache"


def fp8_cache_scales(attention: nn.Module) -> StaticScales | None:
    """None unless the module was quantized with its cache."""
    if not attention.__dict__.get(FP8_CACHE_ATTRIBUTE):
        return None
    return attention._buffers.get("k_scale"), attention._buffers.get("v_scale")


def output_size(linear: Any) -> int:
    """A plain weight's own, since whoever replaces one may leave `out_features` as it was."""
    weight = linear.weight
    return len(weight) if type(weight) is nn.Parameter else linear.out_features


class LayerParts(NamedTuple):
    """What the stock model calls the modules around attention, for the fused layers."""

    mlp_norm: str | None = "post_attention_layernorm"  # None if the MLP runs beside attention, on the same input
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # the activation takes the first, and a second multiplies it
    activation: str = "act_fn"
    mlp_output: str = "down_proj"
    final_norm: str = "norm"


class FlashAttention2(nn.Module):
    """Mixed in before a stock attention class. It adds no state, so a module changes over by its `__class__` alone."""

    input_projections: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")
    output_projection: ClassVar[str] = "o_proj"
    layer_parts: ClassVar[LayerParts] = LayerParts()
    fused_classes: ClassVar[tuple[Any, ...]] = ()  # of the norms and the MLP, which are swapped along with this one
    stock_class: ClassVar[type[nn.Module]]

    config: PreTrainedConfig
    layer_idx: int
    head_dim: int
    scaling: float
    qk_layernorm: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__bases__[0] is FlashAttention2:
            cls.stock_class = cls.__bases__[1]
            cls.forward = _with_stock_signature(cls.stock_class.forward)

    @classmethod
    def stock_name(cls, name: str) -> Any:
        """A name from the stock modeling file. `{}` stands for the architecture, as in `"{}ForCausalLM"`."""
        architecture = cls.stock_class.__name__.removesuffix("Attention")
        return getattr(sys.modules[cls.stock_class.__module__], name.format(architecture))

    @staticmethod
    def window_of(config: PreTrainedConfig) -> int | None:
        """How many tokens a query sees, itself included."""
        return None

    @property
    def dropout_p(self) -> float:
        return self.attention_dropout  # type: ignore[return-value]

    def split_heads(self, *projected: Tensor) -> tuple[Tensor, ...]:
        """The outputs of the input projections as queries, keys and values, each `(..., heads, head_dim)`."""
        return tuple(states.view(*states.shape[:-1], -1, self.head_dim) for states in projected)

    @property
    def kv_heads(self) -> int:
        """Taken from the weights and not from the config, since pruning may leave each layer its own number."""
        return output_size(getattr(self, self.input_projections[-1])) // self.head_dim

    def normalize_heads(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if not self.qk_layernorm:
            return query, key
        return _normed(self.q_layernorm, query), _normed(self.k_layernorm, key)

    def flash_forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> AttentionOutput:
        backend = settings_of(self).backend
        query, key, value = self.split_heads(
            *(call_linear(getattr(self, name), hidden_states, backend) for name in self.input_projections)
        )
        query, key = apply_rotary(self.normalize_heads(query, key), *position_embeddings, backend)
        states = self._in_one_type(query, key, value)
        if scales := fp8_cache_scales(self):  # with any cache or none, so that no result depends on the chunks
            states = states[0], rounded(states[1], scales[0]), rounded(states[2], scales[1])
        if continuous_cache(kwargs) is None:
            output, weights = self._cache_and_attend(*states, attention_mask, kwargs)
        else:
            output, weights = self._attend_continuously(*states, kwargs), None
        if output.dtype != hidden_states.dtype and not torch.is_autocast_enabled(output.device.type):
            output = output.to(hidden_states.dtype)
        return call_linear(getattr(self, self.output_projection), output.flatten(-2), backend), weights

    def _cache_and_attend(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, kwargs: dict[str, Any]
    ) -> AttentionOutput:
        cache: Cache | None = kwargs.pop(CACHE, None)
        plan, attention_mask = self._plan(query, attention_mask, cache, kwargs)
        is_substituted = cache is not None and not isinstance(cache, FlashCache)
        if plan.paged is not None and not is_substituted and not is_explicit(attention_mask):
            return plan.attend_paged(self.layer_idx, query, key, value, *self._settings()), None
        if cache is not None:
            key, value = (plan.to_rows(states).transpose(1, 2) for states in (key, value))
            key, value = (states.transpose(1, 2) for states in update_cache(cache, key, value, self.layer_idx, kwargs))
        return self._attend(plan, query, key, value, attention_mask, cache is not None, kwargs)

    def _attend_continuously(self, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Continuous batching packs the tokens and brings the offsets itself."""
        key, value, queries, keys = update_continuous_cache(kwargs["cache"], key, value, self.layer_idx, kwargs)
        scale, dropout_p, backend = self._settings()
        options = Options(scale, *reach_of(self.window_of(self.config), is_causal=True), dropout_p)
        return attend(AttentionArgs(*self._in_one_type(query, key, value), queries, keys, options), backend)[0]

    def _settings(self) -> tuple[float, float, str]:
        """The softmax scale, the dropout and the back end."""
        return float(self.scaling), float(self.dropout_p) if self.training else 0.0, settings_of(self).backend

    def attention_interface(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
    ) -> AttentionOutput:
        """Serve a stock `forward` that was set on this instance. It has projected, rotated and cached for itself."""
        query, key, value = (states.transpose(1, 2) for states in (query, key, value))
        plan, attention_mask = self._plan(query, attention_mask, None, kwargs)
        output, weights = self._attend(plan, query, key, value, attention_mask, key.shape[1] != query.shape[1], kwargs)
        return output.to(value.dtype), weights

    def _plan(
        self, states: Tensor, attention_mask: Tensor | None, cache: Cache | None, kwargs: dict[str, Any]
    ) -> tuple[Plan, Tensor | None]:
        """The model's plan. It rides on the mask too, for layers that drop keywords. A direct call makes its own."""
        if (sealed := kwargs.get(PLAN) or getattr(attention_mask, PLAN, None)) is not None:
            return sealed.plan, attention_mask
        keywords = kwargs | {"attention_mask": attention_mask, CACHE: cache}
        plan = make_plan(self.config, self.window_of(self.config), states, keywords, self.layer_idx)
        attention_mask = plan.layer_mask(attention_mask, states, wants_weights(self.config, kwargs))
        plan.leave_history(cache, self.layer_idx)
        return plan, attention_mask

    def _attend(
        self,
        plan: Plan,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        from_cache: bool,
        kwargs: dict[str, Any],
    ) -> AttentionOutput:
        """All `(batch, length, heads, head_dim)`. A cache may have changed the type of the keys and values."""
        query, key, value = self._in_one_type(query, key, value)
        scale, dropout_p, backend = self._settings()
        if attention_mask is not None and is_explicit(attention_mask):
            eager = self.stock_name("eager_attention_forward") if wants_weights(self.config, kwargs) else None
            return masked_attention(self, query, key, value, attention_mask, dropout_p, eager)
        return plan.attend(query, key, value, from_cache, scale, dropout_p, backend), None

    def _in_one_type(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Undo the upcasts of fp32 norms, adapters and rotary tables."""
        agree = query.dtype == key.dtype == value.dtype
        dtype = query.dtype if agree and query.dtype in HALF_TYPES else self.attention_dtype(query.device)
        return (
            (query, key, value) if agree and dtype == query.dtype else (query.to(dtype), key.to(dtype), value.to(dtype))
        )

    def attention_dtype(self, device: torch.device) -> torch.dtype:
        """The autocast type, else the model's type before quantization, else that of the first projection."""
        if torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
        projection = getattr(self, self.input_projections[0])
        weight = getattr(projection, "weight", None)
        is_plain = isinstance(weight, Tensor) and weight.is_floating_point() and weight.dtype.itemsize > 1
        if weight is not None and is_plain and not vars(self.config).get("_is_quantized"):
            return weight.dtype
        before_fp8 = getattr(getattr(projection, "base_layer", projection), "unquantized_dtype", None)
        return before_fp8 or self.config.dtype or torch.get_default_dtype()


def _normed(norm: Any, states: Tensor) -> Tensor:
    """A norm may be kept in fp32, and on CUDA it refuses an input of another type."""
    return norm(states.to(norm.weight.dtype) if isinstance(norm, nn.LayerNorm) else states)


def _with_stock_signature(stock_forward: Callable[..., AttentionOutput]) -> Callable[..., AttentionOutput]:
    """Other libraries inspect the signature, and it differs between architectures and releases."""
    names = positional_names(stock_forward)

    @functools.wraps(stock_forward)
    def forward(self: FlashAttention2, *args: Any, **kwargs: Any) -> AttentionOutput:
        if not is_flash(self.config):  # the config is shared, and may have been switched through another model
            return stock_forward(self, *args, **kwargs)
        return self.flash_forward(**as_keywords(names, args, kwargs))

    return forward
