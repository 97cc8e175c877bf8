"""Mixtral: Mistral with experts in place of every MLP."""

from transformers.models.mixtral import modeling_mixtral as stock

from ...layers.attention import FlashAttention2
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, MixtureOfExperts, Window


class MixtralRMSNorm(FusedRMSNorm, stock.MixtralRMSNorm):
    """The stock norm on the package's kernels."""


class MixtralFlashAttention2(FlashAttention2, stock.MixtralAttention):
    """`MixtralAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.MixtralModel,
    layer=stock.MixtralDecoderLayer,
    rotary_embedding=stock.MixtralRotaryEmbedding,
    causal_lm=stock.MixtralForCausalLM,
    sequence_classifier=stock.MixtralForSequenceClassification,
    attention=MixtralFlashAttention2,
    mlp=None,
    norm=MixtralRMSNorm,
    experts=MixtureOfExperts(stock.MixtralSparseMoeBlock, stock.MixtralTopKRouter, stock.MixtralExperts),
    config_options=(
        *("sliding_window", "num_local_experts", "num_experts_per_tok"),
        *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    ),
    window=Window.EVERY_LAYER,
)
