"""Qwen2 and Qwen2.5: Llama with an optional window in the later layers."""

from transformers.models.qwen2 import modeling_qwen2 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, Window


class Qwen2RMSNorm(FusedRMSNorm, stock.Qwen2RMSNorm):
    """The stock norm on the package's kernels."""


class Qwen2MLP(FusedMLP, stock.Qwen2MLP):
    """The stock MLP, with its activation on the package's kernels."""


class Qwen2FlashAttention2(FlashAttention2, stock.Qwen2Attention):
    """`Qwen2Attention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.Qwen2Model,
    layer=stock.Qwen2DecoderLayer,
    rotary_embedding=stock.Qwen2RotaryEmbedding,
    causal_lm=stock.Qwen2ForCausalLM,
    sequence_classifier=stock.Qwen2ForSequenceClassification,
    attention=Qwen2FlashAttention2,
    mlp=Qwen2MLP,
    norm=Qwen2RMSNorm,
    config_options=("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"),
    window=Window.BY_LAYER_TYPE,
)
