"""The one loop over the layers besides stock's, on fused kernels and without gradients. Importing it needs Triton."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..attention.paged import attend_ragged
from ..attention.settings import settings_of
from ..cache import PAGE_SIZE, CacheStep, KernelTables
from ..layers.attention import fp8_cache_scales
from ..layers.experts import as_experts, runs_without_sync
from ..layers.spec import BlockNorms, Decoder, DecoderSpec
from ..ops import projection
from ..ops.attention import AttentionArgs, Options
from ..ops.availability import without_autocast
from ..ops.experts import MAX_STREAMED_TOKENS, add_experts, route
from ..ops.kvcache.fused import Fp8Cache, can_fuse_norms, decode_pages, rotate_append
from ..ops.norm import Norm
from ..ops.projection import Input, Linear, add_to_residual
from .fused_modules import DropoutMasks, as_norm, children, normed, project, project_and_activate, project_and_add


@dataclass(frozen=True)
class FusedDecoder:
    """Runs one step of a `FlashCache` through all layers and the last norm.

    Attributes:
        tables: The step on the device.
        splits: Into how many parts the decode kernel splits each row's keys. The step then reads nothing of the cache
            but `tables`, so a graph can hold it. A large prefill has None, and attends with the kernels for long rows.
    """

    decoder: Decoder
    spec: DecoderSpec
    step: CacheStep
    tables: KernelTables
    splits: int | None

    def __call__(self, embeds: Tensor, *rotary_tables: Tensor) -> Tensor:
        """`embeds` is `(tokens, hidden_size)`. The tables are cos and sin, for each of `rope_layer_types` in turn."""
        decoder, spec, config = self.decoder, self.spec, self.decoder.config
        tables = [table.contiguous() for table in rotary_tables]
        by_type = dict(zip(spec.rope_layer_types(config), zip(tables[::2], tables[1::2], strict=True), strict=True))
        layers = itertools.islice(decoder.layers, config.num_hidden_layers)
        layer_types = config.layer_types if spec.rope_by_layer_type else itertools.repeat(None)
        residual = embeds.clone(memory_format=torch.contiguous_format)  # the kernels add to it in place
        if spec.embedding_multiplier is not None:
            residual *= getattr(decoder, spec.embedding_multiplier)
        masks = DropoutMasks(self.tables.seed)
        # Under autocast a graph would capture casts of the weights that are freed when the autocast ends.
        with without_autocast(residual.device):
            for layer, layer_type in zip(layers, layer_types, strict=False):
                self._run_layer(layer, by_type[layer_type], residual, masks)
            return normed(decoder, spec.final_norm, residual).evaluate()

    def _run_layer(self, layer: Any, rotary: tuple[Tensor, Tensor], residual: Tensor, masks: DropoutMasks) -> None:
        spec, (attention, mlp) = self.spec, children(layer, ("self_attn", "mlp"))
        source = normed(layer, spec.attention_norms.before, residual)
        if spec.mlp_beside_attention:  # the MLP reads the same input, after attention has added to the residual
            source = Input(source.evaluate())
        states = attention.split_heads(*project(children(attention, spec.qkv_projections), source, masks))
        output = Input(self._attend(attention, states, rotary if attention.has_rope else None).flatten(1))
        del states
        self._finish_block(
            layer, attention._modules[spec.output_projection], output, spec.attention_norms, residual, masks
        )

        if not spec.mlp_beside_attention:
            source = normed(layer, spec.mlp_norms.before, residual)
        if spec.has_experts(mlp):
            self._add_experts(mlp, source.evaluate(), residual)
        else:
            inputs, activation = children(mlp, spec.mlp_inputs), mlp._modules[spec.activation]
            output = project_and_activate(inputs, source, activation, spec.joins_gate_and_up, masks)
            self._finish_block(layer, mlp._modules[spec.mlp_output], output, spec.mlp_norms, residual, masks)

    def _finish_block(
        self, layer: Any, linear: Any, source: Input, norms: BlockNorms, residual: Tensor, masks: DropoutMasks
    ) -> None:
        """Apply a block's last projection and the norm after it, and add the result to the residual."""
        name = self.spec.residual_multiplier
        multiplier = 1.0 if name is None else float(getattr(layer, name))
        if norms.after is None:
            project_and_add(linear, source, residual, multiplier, masks)
        else:
            add_to_residual(normed(layer, norms.after, project([linear], source, masks)[0]), residual, multiplier)

    def _add_experts(self, block: Any, x: Tensor, residual: Tensor) -> None:
        assert self.spec.experts is not None
        experts = as_experts(self.spec.experts, block, x)
        # A step that may be captured takes the grouped products only where they need no sync.
        streams = len(x) <= MAX_STREAMED_TOKENS or (self.splits and experts and not runs_without_sync(block))
        if experts is None or not streams:
            residual.add_(block(x[None])[0])
            return
        logits = projection.project([Linear(experts.router, None)], Input(x))[0]
        choices = route(logits, experts.top_k, experts.normalizes)
        add_experts(x, choices, experts.gate_up, experts.activation, experts.down, residual)

    def _attend(self, attention: Any, states: tuple[Tensor, ...], rotary: tuple[Tensor, Tensor] | None) -> Tensor:
        (q, k, v), tables, cache, index = states, self.tables, self.step.block_manager, attention.layer_idx
        rotary_dim = 0 if rotary is None else rotary[0].shape[1]
        if k.shape != v.shape or q.shape[1] % k.shape[1] or rotary_dim > q.shape[2]:
            raise ValueError(
                f"Layer {index} has queries, keys and values of the shapes {tuple(q.shape)}, "
                f"{tuple(k.shape)} and {tuple(v.shape)}, which do not fit each other or RoPE's {rotary_dim}."
            )
        norms = self._fused_qk_norms(attention, q, k)
        if norms is None and attention.qk_norms:
            q, k = (states.to(v.dtype) for states in attention.normalize_heads(q, k))
        group, pools, scales = cache.group_of[index], tables.pools(index), fp8_cache_scales(attention)
        fp8 = Fp8Cache(PAGE_SIZE if cache.is_fp8 else 0, scales is not None, scales or (None, None))
        q, k, v = rotate_append((q, k, v), rotary, norms, pools, tables.slot_mappings[group.index], fp8)

        options = Options(float(attention.scaling), cache.windows[index], 0, softcap=float(attention.softcap or 0))
        if self.splits is None:
            pool = cache.pool(index, k.shape[1:], k.dtype, k.device)
            args = AttentionArgs(q, k, v, None, None, options)
            return attend_ragged(self.step, group, pool, args, settings_of(attention).backend)
        rows, block_table = q.unsqueeze(1 if tables.cu_seqlens_q is None else 0), tables.block_tables[group.index]
        layout: Any = {"kv_heads": k.shape[1], "page_size": PAGE_SIZE, "is_fp8": cache.is_fp8, "splits": self.splits}
        output = decode_pages(
            rows, pools, block_table, tables.seq_lens, options, cu_seqlens_q=tables.cu_seqlens_q, **layout
        )
        return output.flatten(0, 1)

    def _fused_qk_norms(self, attention: Any, q: Tensor, k: Tensor) -> tuple[Norm, Norm] | None:
        """The norms of the queries and keys, if there are any and `rotate_append` can apply them."""
        if not (modules := attention.qk_norms):
            return None
        if self.spec.qk_norms_span_heads:
            q, k = q.flatten(1), k.flatten(1)
        q_norm, k_norm = as_norm(modules[0], q), as_norm(modules[1], k)
        return (q_norm, k_norm) if q_norm and k_norm and can_fuse_norms((q_norm, k_norm), attention.head_dim) else None
