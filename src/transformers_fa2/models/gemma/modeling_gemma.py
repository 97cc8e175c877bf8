"""Gemma: Llama with scaled embeddings, and norms that multiply by `1 + weight`."""

from transformers.models.gemma import modeling_gemma as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedGemmaRMSNorm
from ...layers.spec import DecoderSpec


class GemmaRMSNorm(FusedGemmaRMSNorm, stock.GemmaRMSNorm):
    """The stock norm on the package's kernels."""


class GemmaMLP(FusedMLP, stock.GemmaMLP):
    """The stock MLP, with its activation on the package's kernels."""


class GemmaFlashAttention2(FlashAttention2, stock.GemmaAttention):
    """`GemmaAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.GemmaModel,
    layer=stock.GemmaDecoderLayer,
    rotary_embedding=stock.GemmaRotaryEmbedding,
    causal_lm=stock.GemmaForCausalLM,
    sequence_classifier=stock.GemmaForSequenceClassification,
    attention=GemmaFlashAttention2,
    mlp=GemmaMLP,
    norm=GemmaRMSNorm,
    embedding=stock.GemmaTextScaledWordEmbedding,
)
