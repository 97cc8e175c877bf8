"""Gemma 2: four norms a layer, a window in every other layer, and soft caps on the scores and the logits."""

from transformers.models.gemma2 import modeling_gemma2 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedGemmaRMSNorm
from ...layers.spec import BlockNorms, DecoderSpec, Window


class Gemma2RMSNorm(FusedGemmaRMSNorm, stock.Gemma2RMSNorm):
    """The stock norm on the package's kernels."""


class Gemma2MLP(FusedMLP, stock.Gemma2MLP):
    """The stock MLP, with its activation on the package's kernels."""


class Gemma2FlashAttention2(FlashAttention2, stock.Gemma2Attention):
    """`Gemma2Attention` on flash attention, with the same parameters."""

    attn_logit_softcapping: float | None

    @property
    def softcap(self) -> float | None:
        return self.attn_logit_softcapping


SPEC = DecoderSpec(
    decoder=stock.Gemma2Model,
    layer=stock.Gemma2DecoderLayer,
    rotary_embedding=stock.Gemma2RotaryEmbedding,
    causal_lm=stock.Gemma2ForCausalLM,
    sequence_classifier=stock.Gemma2ForSequenceClassification,
    attention=Gemma2FlashAttention2,
    mlp=Gemma2MLP,
    norm=Gemma2RMSNorm,
    embedding=stock.Gemma2TextScaledWordEmbedding,
    config_options=(
        *("hidden_activation", "query_pre_attn_scalar", "sliding_window", "layer_types"),
        *("final_logit_softcapping", "attn_logit_softcapping"),
    ),
    attention_norms=BlockNorms(before="input_layernorm", after="post_attention_layernorm"),
    mlp_norms=BlockNorms(before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
    logit_softcap="final_logit_softcapping",
    window=Window.BY_LAYER_TYPE,
)
