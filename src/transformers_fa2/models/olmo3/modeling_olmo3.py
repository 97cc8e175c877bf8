"""OLMo 3: OLMo 2 with a window in most layers, which have a RoPE of their own."""

from transformers.models.olmo3 import modeling_olmo3 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedOlmoRMSNorm
from ...layers.spec import BlockNorms, DecoderSpec, Window


class Olmo3RMSNorm(FusedOlmoRMSNorm, stock.Olmo3RMSNorm):
    """The stock norm on the package's kernels."""


class Olmo3MLP(FusedMLP, stock.Olmo3MLP):
    """The stock MLP, with its activation on the package's kernels."""


class Olmo3FlashAttention2(FlashAttention2, stock.Olmo3Attention):
    """`Olmo3Attention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.Olmo3Model,
    layer=stock.Olmo3DecoderLayer,
    rotary_embedding=stock.Olmo3RotaryEmbedding,
    causal_lm=stock.Olmo3ForCausalLM,
    sequence_classifier=stock.Olmo3ForSequenceClassification,
    attention=Olmo3FlashAttention2,
    mlp=Olmo3MLP,
    norm=Olmo3RMSNorm,
    config_options=("sliding_window", "layer_types"),
    qk_norms=("q_norm", "k_norm"),
    qk_norms_span_heads=True,
    attention_norms=BlockNorms(after="post_attention_layernorm"),
    mlp_norms=BlockNorms(after="post_feedforward_layernorm"),
    window=Window.BY_LAYER_TYPE,
    rope_by_layer_type=True,
)
