"""Mistral: Llama with a sliding window."""

from transformers.models.mistral import modeling_mistral as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, Window


class MistralRMSNorm(FusedRMSNorm, stock.MistralRMSNorm):
    """The stock norm on the package's kernels."""


class MistralMLP(FusedMLP, stock.MistralMLP):
    """The stock MLP, with its activation on the package's kernels."""


class MistralFlashAttention2(FlashAttention2, stock.MistralAttention):
    """`MistralAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.MistralModel,
    layer=stock.MistralDecoderLayer,
    rotary_embedding=stock.MistralRotaryEmbedding,
    causal_lm=stock.MistralForCausalLM,
    sequence_classifier=stock.MistralForSequenceClassification,
    attention=MistralFlashAttention2,
    mlp=MistralMLP,
    norm=MistralRMSNorm,
    config_options=("sliding_window",),
    window=Window.EVERY_LAYER,
)
