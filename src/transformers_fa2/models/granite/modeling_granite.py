"""Granite: Llama with multipliers on the embeddings, the scores, each block's output and the logits."""

from transformers.models.granite import modeling_granite as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec


class GraniteRMSNorm(FusedRMSNorm, stock.GraniteRMSNorm):
    """The stock norm on the package's kernels."""


class GraniteMLP(FusedMLP, stock.GraniteMLP):
    """The stock MLP, with its activation on the package's kernels."""


class GraniteFlashAttention2(FlashAttention2, stock.GraniteAttention):
    """`GraniteAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.GraniteModel,
    layer=stock.GraniteDecoderLayer,
    rotary_embedding=stock.GraniteRotaryEmbedding,
    causal_lm=stock.GraniteForCausalLM,
    sequence_classifier=None,
    attention=GraniteFlashAttention2,
    mlp=GraniteMLP,
    norm=GraniteRMSNorm,
    config_options=("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    embedding_multiplier="embedding_multiplier",
    residual_multiplier="residual_multiplier",
    logit_divisor="logits_scaling",
)
