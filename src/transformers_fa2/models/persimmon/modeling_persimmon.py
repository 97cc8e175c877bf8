"""Persimmon: Phi's norms and partial RoPE, with one projection for queries, keys and values."""

from torch import Tensor
from transformers.models.persimmon import modeling_persimmon as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import LayerNorm
from ...layers.spec import DecoderSpec


class PersimmonMLP(FusedMLP, stock.PersimmonMLP):
    """The stock MLP, with its activation on the package's kernels."""


class PersimmonFlashAttention2(FlashAttention2, stock.PersimmonAttention):
    """`PersimmonAttention` on flash attention, with the same parameters."""

    def split_heads(self, *projected: Tensor) -> tuple[Tensor, ...]:
        """The query, the key and the value of each head lie side by side. The results are strided views."""
        return projected[0].unflatten(-1, (-1, 3, self.head_dim)).unbind(-2)

    @property
    def kv_heads(self) -> int:
        return super().kv_heads // 3

    @property
    def dropout_p(self) -> float:
        return self.config.attention_dropout  # `self.attention_dropout` is a module here


SPEC = DecoderSpec(
    decoder=stock.PersimmonModel,
    layer=stock.PersimmonDecoderLayer,
    rotary_embedding=stock.PersimmonRotaryEmbedding,
    causal_lm=stock.PersimmonForCausalLM,
    sequence_classifier=stock.PersimmonForSequenceClassification,
    attention=PersimmonFlashAttention2,
    mlp=PersimmonMLP,
    norm=LayerNorm,
    config_options=("layer_norm_eps", "qk_layernorm", "hidden_dropout"),
    qkv_projections=("query_key_value",),
    output_projection="dense",
    qk_norms=("q_layernorm", "k_layernorm"),
    mlp_inputs=("dense_h_to_4h",),
    activation="act",
    mlp_output="dense_4h_to_h",
    final_norm="final_layernorm",
)
