"""Gemma 3's decoder: Gemma 2 with norms on the heads, and another RoPE in the sliding layers."""

from transformers.models.gemma3 import modeling_gemma3 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedGemmaRMSNorm
from ...layers.spec import BlockNorms, DecoderSpec, Multimodal, Window


class Gemma3RMSNorm(FusedGemmaRMSNorm, stock.Gemma3RMSNorm):
    """The stock norm on the package's kernels."""


class Gemma3MLP(FusedMLP, stock.Gemma3MLP):
    """The stock MLP, with its activation on the package's kernels."""


class Gemma3FlashAttention2(FlashAttention2, stock.Gemma3Attention):
    """`Gemma3Attention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.Gemma3TextModel,
    layer=stock.Gemma3DecoderLayer,
    rotary_embedding=stock.Gemma3RotaryEmbedding,
    causal_lm=stock.Gemma3ForCausalLM,
    sequence_classifier=stock.Gemma3TextForSequenceClassification,
    attention=Gemma3FlashAttention2,
    mlp=Gemma3MLP,
    norm=Gemma3RMSNorm,
    embedding=stock.Gemma3TextScaledWordEmbedding,
    multimodal=Multimodal(
        stock.Gemma3Model, stock.Gemma3ForConditionalGeneration, stock.Gemma3ForSequenceClassification
    ),
    config_options=(
        *("hidden_activation", "query_pre_attn_scalar", "sliding_window", "layer_types"),
        *("final_logit_softcapping", "attn_logit_softcapping"),  # stock never applies the second
    ),
    qk_norms=("q_norm", "k_norm"),
    attention_norms=BlockNorms(before="input_layernorm", after="post_attention_layernorm"),
    mlp_norms=BlockNorms(before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
    logit_softcap="final_logit_softcapping",
    window=Window.BY_LAYER_TYPE,
    rope_by_layer_type=True,
)
