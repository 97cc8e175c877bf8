"""How the decoder of a family is put together."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

# A stock decoder, such as a `LlamaModel`. The families share no base class that has `layers`.
Decoder = Any


@dataclass(frozen=True)
class DecoderSpec:
    """The classes of a family, and the attributes that hold the parts of a layer. The defaults are Llama's.

    The fused decoder, the fused training modules and FP8 all read it.

    Attributes:
        decoder, layer, rotary_embedding, causal_lm, sequence_classifier: The stock classes.
        attention, norm, mlp: Our classes, which replace the stock ones that they derive from.
        qk_norms: The norms of each query head and each key head, where the attention module has them.
        mlp_norm: None if the MLP runs beside attention, on the same input.
        mlp_inputs: The activation takes the output of the first, and that of a second multiplies the result.
        has_sliding_window: Whether the layers honour the config's `sliding_window`.
    """

    decoder: type[Any]
    layer: type[Any]
    rotary_embedding: type[Any]
    causal_lm: type[Any]
    sequence_classifier: type[Any]
    attention: Any
    norm: Any
    mlp: Any
    qkv_projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output_projection: str = "o_proj"
    qk_norms: tuple[str, str] | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    mlp_output: str = "down_proj"
    final_norm: str = "norm"
    has_sliding_window: bool = False

    def __post_init__(self) -> None:
        self.attention.spec = self.mlp.spec = self

    @property
    def known_classes(self) -> tuple[type, ...]:
        """The family's stock classes that treat each token by itself, or only hold other modules."""
        return self.decoder, self.layer, self.rotary_embedding, self.norm.stock_class, self.mlp.stock_class

    def sliding_window(self, config: PreTrainedConfig) -> int | None:
        """How many tokens a query sees, itself included."""
        return config.sliding_window if self.has_sliding_window else None
