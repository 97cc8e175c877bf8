"""SmolLM3: Llama with no RoPE in every fourth layer, and an optional window in those."""

from transformers.models.smollm3 import modeling_smollm3 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, Window


class SmolLM3RMSNorm(FusedRMSNorm, stock.SmolLM3RMSNorm):
    """The stock norm on the package's kernels."""


class SmolLM3MLP(FusedMLP, stock.SmolLM3MLP):
    """The stock MLP, with its activation on the package's kernels."""


class SmolLM3FlashAttention2(FlashAttention2, stock.SmolLM3Attention):
    """`SmolLM3Attention` on flash attention, with the same parameters."""

    @property
    def has_rope(self) -> bool:
        return bool(self.use_rope)


SPEC = DecoderSpec(
    decoder=stock.SmolLM3Model,
    layer=stock.SmolLM3DecoderLayer,
    rotary_embedding=stock.SmolLM3RotaryEmbedding,
    causal_lm=stock.SmolLM3ForCausalLM,
    sequence_classifier=stock.SmolLM3ForSequenceClassification,
    attention=SmolLM3FlashAttention2,
    mlp=SmolLM3MLP,
    norm=SmolLM3RMSNorm,
    config_options=("no_rope_layers", "no_rope_layer_interval", "use_sliding_window", "sliding_window", "layer_types"),
    window=Window.BY_LAYER_TYPE,
)
