"""Ministral: Mistral with its window in some of the layers."""

from transformers.models.ministral import modeling_ministral as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, Window


class MinistralRMSNorm(FusedRMSNorm, stock.MinistralRMSNorm):
    """The stock norm on the package's kernels."""


class MinistralMLP(FusedMLP, stock.MinistralMLP):
    """The stock MLP, with its activation on the package's kernels."""


class MinistralFlashAttention2(FlashAttention2, stock.MinistralAttention):
    """`MinistralAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.MinistralModel,
    layer=stock.MinistralDecoderLayer,
    rotary_embedding=stock.MinistralRotaryEmbedding,
    causal_lm=stock.MinistralForCausalLM,
    sequence_classifier=stock.MinistralForSequenceClassification,
    attention=MinistralFlashAttention2,
    mlp=MinistralMLP,
    norm=MinistralRMSNorm,
    config_options=("sliding_window", "layer_types"),
    window=Window.BY_LAYER_TYPE,
)
