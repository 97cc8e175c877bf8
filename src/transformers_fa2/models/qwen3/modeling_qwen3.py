"""Qwen3: Qwen2 with a norm on each query head and each key head."""

from transformers.models.qwen3 import modeling_qwen3 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, Window


class Qwen3RMSNorm(FusedRMSNorm, stock.Qwen3RMSNorm):
    """The stock norm on the package's kernels."""


class Qwen3MLP(FusedMLP, stock.Qwen3MLP):
    """The stock MLP, with its activation on the package's kernels."""


class Qwen3FlashAttention2(FlashAttention2, stock.Qwen3Attention):
    """`Qwen3Attention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.Qwen3Model,
    layer=stock.Qwen3DecoderLayer,
    rotary_embedding=stock.Qwen3RotaryEmbedding,
    causal_lm=stock.Qwen3ForCausalLM,
    sequence_classifier=stock.Qwen3ForSequenceClassification,
    attention=Qwen3FlashAttention2,
    mlp=Qwen3MLP,
    norm=Qwen3RMSNorm,
    config_options=("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"),
    qk_norms=("q_norm", "k_norm"),
    window=Window.BY_LAYER_TYPE,
)
