"""Phi: the MLP beside attention, and optional head norms. Its partial RoPE shows in the width of `cos` alone."""

from transformers.models.phi import modeling_phi as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import LayerNorm
from ...layers.spec import BlockNorms, DecoderSpec


class PhiMLP(FusedMLP, stock.PhiMLP):
    """The stock MLP, with its activation on the package's kernels."""


class PhiFlashAttention2(FlashAttention2, stock.PhiAttention):
    """`PhiAttention` on flash attention, with the same parameters."""


SPEC = DecoderSpec(
    decoder=stock.PhiModel,
    layer=stock.PhiDecoderLayer,
    rotary_embedding=stock.PhiRotaryEmbedding,
    causal_lm=stock.PhiForCausalLM,
    sequence_classifier=stock.PhiForSequenceClassification,
    attention=PhiFlashAttention2,
    mlp=PhiMLP,
    norm=LayerNorm,
    config_options=("resid_pdrop", "embd_pdrop", "layer_norm_eps", "qk_layernorm"),
    output_projection="dense",
    qk_norms=("q_layernorm", "k_layernorm"),
    mlp_norms=BlockNorms(),
    mlp_beside_attention=True,
    mlp_inputs=("fc1",),
    activation="activation_fn",
    mlp_output="fc2",
    final_norm="final_layernorm",
)
