"""Llama, which the defaults of the spec describe."""

from transformers.models.llama import modeling_llama as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec


class LlamaRMSNorm(FusedRMSNorm, stock.LlamaRMSNorm):
    """The stock norm on the package's kernels."""


class LlamaMLP(FusedMLP, stock.LlamaMLP):
    """The stock MLP, with its activation on the package's kernels."""


class LlamaFlashAttention2(FlashAttention2, stock.LlamaAttention):
    """`LlamaAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.LlamaModel,
    layer=stock.LlamaDecoderLayer,
    rotary_embedding=stock.LlamaRotaryEmbedding,
    causal_lm=stock.LlamaForCausalLM,
    sequence_classifier=stock.LlamaForSequenceClassification,
    attention=LlamaFlashAttention2,
    mlp=LlamaMLP,
    norm=LlamaRMSNorm,
)
