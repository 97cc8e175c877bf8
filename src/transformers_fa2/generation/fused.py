"""The decoder layers on the package's kernels, without gradients. Importing this needs Triton."""

from typing import Any

import torch
from torch import Tensor

from ..cache import PAGE_SIZE
from ..kernels.append import Fp8Cache, HeadNorm, rotate_append
from ..kernels.attention.paged import Keys, decode
from ..kernels.fp8.decode import fp8_decode
from ..models import Backbone
from ..models.attention import fp8_cache_scales
from ..models.paged import PagedAttention
from ..models.settings import settings_of
from ..ops.attention import Options
from ..ops.availability import without_autocast
from .descriptor import Descriptor
from .projections import as_norm, normalize, project


class FusedLayers:
    """One step through all layers and the last norm. `paged` is needed only where the step is no decode step."""

    def __init__(
        self,
        backbone: Backbone,
        descriptor: Descriptor,
        left: int,
        splits: int,
        paged: PagedAttention | None,
        fp8_pools: bool,
    ) -> None:
        self.backbone, self.descriptor, self.left, self.splits, self.paged = backbone, descriptor, left, splits, paged
        self.fp8_pools = fp8_pools

    def __call__(self, embeds: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`(tokens, hidden_size)`, and `(tokens, rotary_dim)` twice."""
        backbone = self.backbone
        rotary = cos.contiguous(), sin.contiguous()
        hidden = embeds.clone(memory_format=torch.contiguous_format)  # the residual stream, added to in place
        parts = backbone.layers[0].self_attn.layer_parts
        # Under autocast a graph would capture casts of the weights that are freed when the autocast ends.
        with without_autocast(hidden.device):
            for layer in backbone.layers[: backbone.config.num_hidden_layers]:
                attention, mlp = layer.self_attn, layer.mlp
                if parts.mlp_norm is None:
                    inputs, input_norm, mlp_norm = normalize(layer.input_layernorm, hidden), None, None
                else:
                    inputs, input_norm, mlp_norm = hidden, layer.input_layernorm, getattr(layer, parts.mlp_norm)
                projected = project(
                    [getattr(attention, name) for name in attention.input_projections], inputs, input_norm
                )
                output = self._attend(attention, attention.split_heads(*projected), rotary)
                del projected
                project([getattr(attention, attention.output_projection)], output.flatten(1), add_to=hidden)
                mlp_inputs = [getattr(mlp, name) for name in parts.mlp_inputs]
                (output,) = project(mlp_inputs, inputs, mlp_norm, getattr(mlp, parts.activation))
                project([getattr(mlp, parts.mlp_output)], output, add_to=hidden)
                del output
            return normalize(getattr(backbone, parts.final_norm), hidden)

    def _attend(self, attention: Any, states: tuple[Tensor, ...], rotary: tuple[Tensor, Tensor]) -> Tensor:
        q, k, v = states
        if k.shape != v.shape or q.shape[1] % k.shape[1] or rotary[0].shape[1] > q.shape[2]:
            raise ValueError(
                f"Layer {attention.layer_idx} has queries, keys and values of the shapes {tuple(q.shape)}, "
                f"{tuple(k.shape)} and {tuple(v.shape)}, which do not fit each other or RoPE's {rotary[0].shape[1]}."
            )
        norms: tuple[HeadNorm, HeadNorm] = (None, None), (None, None)
        eps = 0.0
        if attention.qk_layernorm:
            q_norm, k_norm = as_norm(attention.q_layernorm, q), as_norm(attention.k_layernorm, k)
            if q_norm and k_norm and q_norm.bias is not None and k_norm.bias is not None and q_norm.eps == k_norm.eps:
                norms, eps = ((q_norm.weight, q_norm.bias), (k_norm.weight, k_norm.bias)), q_norm.eps
            else:
                q, k = (states.to(v.dtype) for states in attention.normalize_heads(q, k))
        descriptor, pools = self.descriptor, self.descriptor.pools(attention.layer_idx)
        scales, scale = fp8_cache_scales(attention), float(attention.scaling)
        fp8 = Fp8Cache(PAGE_SIZE if self.fp8_pools else 0, scales is not None, scales or (None, None))
        q, k, v = rotate_append((q, k, v), rotary, norms, eps, pools, descriptor.slots, fp8)

        if self.paged is not None and not self.paged.is_decode:
            pool = self.paged.block_manager.pool(attention.layer_idx, k.shape[1:], k.dtype, k.device)
            options = Options(scale, self.left, 0)
            return self.paged.attend_gathered(pool, q, k, v, options, settings_of(attention).backend)
        _, kv_heads, head_dim = k.shape
        rows = q.unflatten(0, (len(descriptor.lengths), -1))
        if self.fp8_pools:
            pages = pools, descriptor.table, descriptor.lengths, kv_heads, PAGE_SIZE
            return fp8_decode(rows, *pages, self.left, scale, self.splits).flatten(0, 1)
        strides = PAGE_SIZE * kv_heads * head_dim, kv_heads * head_dim, head_dim
        keys = Keys(*pools, strides, strides, kv_heads, PAGE_SIZE, descriptor.table, descriptor.lengths)
        return decode(rows, keys, (self.left, 0), scale, self.splits)[0].flatten(0, 1)
