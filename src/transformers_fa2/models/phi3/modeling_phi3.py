"""Phi-3 and Phi-4: Mistral with joined projections, and a long RoPE that changes at the original length."""

from torch import Tensor
from transformers.models.phi3 import modeling_phi3 as stock

from ...layers.attention import FlashAttention2
from ...layers.mlp import FusedMLP
from ...layers.norm import FusedRMSNorm
from ...layers.spec import DecoderSpec, Window


class Phi3RMSNorm(FusedRMSNorm, stock.Phi3RMSNorm):
    """The stock norm on the package's kernels."""


class Phi3MLP(FusedMLP, stock.Phi3MLP):
    """The stock MLP, with its activation on the package's kernels."""


class Phi3FlashAttention2(FlashAttention2, stock.Phi3Attention):
    """`Phi3Attention` on flash attention, with the same parameters."""

    num_key_value_heads: int

    def split_heads(self, *projected: Tensor) -> tuple[Tensor, ...]:
        """All query heads come first, then the keys, then the values. The results are strided views."""
        heads = projected[0].unflatten(-1, (-1, self.head_dim))
        return heads.split([heads.shape[-2] - 2 * self.kv_heads, self.kv_heads, self.kv_heads], dim=-2)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads


SPEC = DecoderSpec(
    decoder=stock.Phi3Model,
    layer=stock.Phi3DecoderLayer,
    rotary_embedding=stock.Phi3RotaryEmbedding,
    causal_lm=stock.Phi3ForCausalLM,
    sequence_classifier=stock.Phi3ForSequenceClassification,
    attention=Phi3FlashAttention2,
    mlp=Phi3MLP,
    norm=Phi3RMSNorm,
    config_options=("resid_pdrop", "embd_pdrop", "original_max_position_embeddings", "sliding_window"),
    qkv_projections=("qkv_proj",),
    mlp_inputs=("gate_up_proj",),
    joins_gate_and_up=True,
    activation="activation_fn",
    window=Window.EVERY_LAYER,
    rebuilds_cache=True,
)
