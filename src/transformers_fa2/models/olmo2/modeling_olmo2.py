"""OLMo 2: norms after the blocks and not before them, and on the whole query and key projections."""

from transformers.models.olmo2 import modeling_olmo2 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedOlmoRMSNorm
from ...layers.spec import BlockNorms, DecoderSpec


class Olmo2RMSNorm(FusedOlmoRMSNorm, stock.Olmo2RMSNorm):
    """The stock norm on the package's kernels."""


class Olmo2MLP(FusedMLP, stock.Olmo2MLP):
    """The stock MLP, with its activation on the package's kernels."""


class Olmo2FlashAttention2(FlashAttention2, stock.Olmo2Attention):
    """`Olmo2Attention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.Olmo2Model,
    layer=stock.Olmo2DecoderLayer,
    rotary_embedding=stock.Olmo2RotaryEmbedding,
    causal_lm=stock.Olmo2ForCausalLM,
    sequence_classifier=stock.Olmo2ForSequenceClassification,
    attention=Olmo2FlashAttention2,
    mlp=Olmo2MLP,
    norm=Olmo2RMSNorm,
    qk_norms=("q_norm", "k_norm"),
    qk_norms_span_heads=True,
    attention_norms=BlockNorms(after="post_attention_layernorm"),
    mlp_norms=BlockNorms(after="post_feedforward_layernorm"),
)
