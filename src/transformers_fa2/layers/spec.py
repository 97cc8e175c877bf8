"""How the decoder of a family is put together."""

import dataclasses
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig

# A stock decoder, such as a `LlamaModel`. The families share no base class that has `layers`.
Decoder = Any
Value = TypeVar("Value")
FULL, SLIDING = "full_attention", "sliding_attention"


class Window(enum.Enum):
    """Which layers honour the config's `sliding_window`."""

    NO_LAYER = enum.auto()
    EVERY_LAYER = enum.auto()
    # Those that the config's `layer_types` call sliding. The stock decoder then takes a mask for each type.
    BY_LAYER_TYPE = enum.auto()


class BlockNorms(NamedTuple):
    """The attributes of a layer that normalise a block's input, and its output before that joins the residual."""

    before: str | None = None
    after: str | None = None


_BEFORE_ATTENTION, _BEFORE_THE_MLP = BlockNorms("input_layernorm"), BlockNorms("post_attention_layernorm")


class MixtureOfExperts(NamedTuple):
    """The stock classes of an MLP of Mixtral's form. The block has the router as `gate`, and the rest as `experts`."""

    block: type[Any]
    router: type[Any]
    experts: type[Any]


class Multimodal(NamedTuple):
    """The stock classes around a decoder that is the `language_model` of a model with a vision tower."""

    model: type[Any]
    causal_lm: type[Any]
    sequence_classifier: type[Any]


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """The classes of a family, and the attributes that hold the parts of a layer. The defaults are Llama's.

    The fused decoder, the fused training modules, the loss and FP8 all read it.

    Attributes:
        decoder, layer, embedding, rotary_embedding, causal_lm, sequence_classifier: The stock classes.
        attention, norm, mlp: Our classes, which replace the stock ones that they derive from. `mlp` is None if every
            layer has experts.
        config_options: The fields that the family's config has beyond Llama's, and that this spec accounts for. A model
            that sets any other one runs on stock's code, with our attention function alone.
        qk_norms: The norms of the queries and of the keys, where the attention module has them.
        qk_norms_span_heads: Each normalises a whole projection, and not each head by itself.
        mlp_beside_attention: The MLP reads the same normalised input as attention.
        mlp_inputs: The activation takes the output of the first, and that of a second multiplies the result.
        joins_gate_and_up: One projection gives both of those, as the halves of its output.
        embedding_multiplier: The attribute of the decoder that multiplies the embeddings.
        residual_multiplier: The attribute of a layer that multiplies each block's output.
        logit_divisor, logit_softcap: The fields of the head's config that divide its logits, and that cap them.
        rope_by_layer_type: The rotary embedding has other frequencies for each of the config's `layer_types`.
        rebuilds_cache: Stock's `generate` drops the cache where RoPE changes its frequencies.
    """

    decoder: type[Any]
    layer: type[Any]
    embedding: type[Any] = nn.Embedding
    rotary_embedding: type[Any]
    causal_lm: type[Any]
    sequence_classifier: type[Any] | None
    experts: MixtureOfExperts | None = None
    multimodal: Multimodal | None = None
    attention: Any
    norm: Any
    mlp: Any
    config_options: tuple[str, ...] = ()
    qkv_projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output_projection: str = "o_proj"
    qk_norms: tuple[str, str] | None = None
    qk_norms_span_heads: bool = False
    attention_norms: BlockNorms = _BEFORE_ATTENTION
    mlp_norms: BlockNorms = _BEFORE_THE_MLP
    mlp_beside_attention: bool = False
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    joins_gate_and_up: bool = False
    activation: str = "act_fn"
    mlp_output: str = "down_proj"
    final_norm: str = "norm"
    embedding_multiplier: str | None = None
    residual_multiplier: str | None = None
    logit_divisor: str | None = None
    logit_softcap: str | None = None
    window: Window = Window.NO_LAYER
    rope_by_layer_type: bool = False
    rebuilds_cache: bool = False
    # The config's fields that are neither Llama's nor in `config_options`, with their defaults.
    _other_options: dict[str, Any] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if self.experts is not None and (self.mlp_norms.after or self.residual_multiplier):
            raise ValueError("The fused decoder adds the experts' output to the residual as it is.")
        for cls in filter(None, (self.attention, self.mlp)):
            cls.spec = self
        known = {option.name for option in dataclasses.fields(LlamaConfig)}.union(self.config_options)
        others = {it.name: it.default for it in dataclasses.fields(self.decoder.config_class) if it.name not in known}
        object.__setattr__(self, "_other_options", others)

    @property
    def stand_ins(self) -> tuple[Any, ...]:
        """Our classes."""
        return (self.attention, self.norm) if self.mlp is None else (self.attention, self.norm, self.mlp)

    @property
    def known_classes(self) -> tuple[type, ...]:
        """The family's stock classes that treat each token by itself, or only hold other modules."""
        replaced = (cls.stock_class for cls in self.stand_ins if cls is not self.attention)
        return self.decoder, self.layer, self.embedding, self.rotary_embedding, *replaced, *(self.experts or ())

    @property
    def causal_lms(self) -> tuple[type[Any], ...]:
        return (self.causal_lm,) if self.multimodal is None else (self.causal_lm, self.multimodal.causal_lm)

    @property
    def layer_parts(self) -> frozenset[str | None]:
        """The names of the modules that the fused decoder runs in a layer, in its attention and in its MLP."""
        in_attention = *self.qkv_projections, self.output_projection, *(self.qk_norms or ())
        in_mlp = *self.mlp_inputs, self.activation, self.mlp_output, *(("gate", "experts") if self.experts else ())
        return frozenset({"self_attn", "mlp", *self.attention_norms, *self.mlp_norms, *in_attention, *in_mlp})

    def has_experts(self, mlp: nn.Module | None) -> bool:
        """Whether this `mlp` of a layer is a mixture of experts. A model may have layers of both kinds."""
        return self.experts is not None and isinstance(mlp, self.experts.block)

    def uncovered_option(self, config: PreTrainedConfig) -> str | None:
        """The name of a setting in the config that this spec does not account for, or None."""
        if "_heterogeneity_spec" in vars(config):
            return "per_layer_config"
        for name, default in self._other_options.items():
            if (getattr(config, name) or None) != (default or None):  # None and False both leave an option off
                return name
        if self.window is Window.BY_LAYER_TYPE and not set(config.layer_types) <= {FULL, SLIDING}:
            return "layer_types"
        return None

    def sliding_window(self, config: PreTrainedConfig, layer: int) -> int | None:
        """How many tokens a query of this layer sees, itself included."""
        if self.window is Window.BY_LAYER_TYPE:
            return config.sliding_window if config.layer_types[layer] == SLIDING else None
        return config.sliding_window if self.window is Window.EVERY_LAYER else None

    def rope_layer_types(self, config: PreTrainedConfig) -> list[str | None]:
        """The types of layer that have rotary tables of their own, or just None if all layers share one."""
        return list(dict.fromkeys(config.layer_types)) if self.rope_by_layer_type else [None]

    def by_layer_type(self, config: PreTrainedConfig, value_for: Callable[[int], Value]) -> Value | dict[str, Value]:
        """`value_for(layer)` as the stock decoder takes its mask: one for all layers, or one for each type of layer."""
        if self.window is not Window.BY_LAYER_TYPE:
            return value_for(0)
        layer_types = config.layer_types
        return {name: value_for(layer_types.index(name)) for name in dict.fromkeys(layer_types)}

    def logit_settings(self, config: PreTrainedConfig) -> list[Any]:
        """The divisor of the logits and their cap, or None for each. A multimodal head's config has neither field."""
        return [getattr(config, name, None) if name else None for name in (self.logit_divisor, self.logit_softcap)]

    def finish_logits(self, config: PreTrainedConfig, logits: Tensor) -> Tensor:
        """What the stock head does to the output of `lm_head`."""
        divisor, cap = self.logit_settings(config)
        if divisor is not None:
            logits = logits / divisor
        return logits if cap is None else torch.tanh(logits / cap) * cap
