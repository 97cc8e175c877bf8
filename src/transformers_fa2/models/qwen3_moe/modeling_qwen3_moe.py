"""Qwen3-MoE: Qwen3 with experts in place of some or all of its MLPs, and one window for all layers."""

from transformers.models.qwen3_moe import modeling_qwen3_moe as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, MixtureOfExperts, Window


class Qwen3MoeRMSNorm(FusedRMSNorm, stock.Qwen3MoeRMSNorm):
    """The stock norm on the package's kernels."""


class Qwen3MoeMLP(FusedMLP, stock.Qwen3MoeMLP):
    """The stock MLP, with its activation on the package's kernels."""


class Qwen3MoeFlashAttention2(FlashAttention2, stock.Qwen3MoeAttention):
    """`Qwen3MoeAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.Qwen3MoeModel,
    layer=stock.Qwen3MoeDecoderLayer,
    rotary_embedding=stock.Qwen3MoeRotaryEmbedding,
    causal_lm=stock.Qwen3MoeForCausalLM,
    sequence_classifier=stock.Qwen3MoeForSequenceClassification,
    attention=Qwen3MoeFlashAttention2,
    mlp=Qwen3MoeMLP,
    norm=Qwen3MoeRMSNorm,
    experts=MixtureOfExperts(stock.Qwen3MoeSparseMoeBlock, stock.Qwen3MoeTopKRouter, stock.Qwen3MoeExperts),
    config_options=(
        *("use_sliding_window", "sliding_window", "decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size"),
        *("num_experts", "num_experts_per_tok", "norm_topk_prob", "output_router_logits", "router_aux_loss_coef"),
    ),
    qk_norms=("q_norm", "k_norm"),
    window=Window.EVERY_LAYER,
)
