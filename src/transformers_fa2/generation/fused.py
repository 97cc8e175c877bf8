"""The decoder layers on the package's kernels, without gradients. Importing this needs Triton.

Each helper takes modules, and keeps the type of its input, which is the cache's.
Where one is not what its kernel computes, a LoRA layer for example, it calls the module.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import PAGE_SIZE
from ..kernels import pointwise
from ..kernels.decode import Keys, decode
from ..kernels.linear import streamed_linear
from ..kernels.rotary import HeadNorm, rotate_append
from ..kernels.tiles import streams_weights
from ..models import Backbone
from ..models.paged import PagedAttention
from ..models.settings import settings_of
from ..ops.attention import Options
from ..ops.backends import without_autocast
from .descriptor import Descriptor

# By the class of the stock module.
ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


def _has_plain_weight(module: Any, like: Tensor) -> bool:
    weight = module._parameters.get("weight")
    return (
        type(weight) is nn.Parameter
        and weight.dtype == like.dtype
        and weight.device == like.device
        and weight.is_contiguous()
    )


def _is_rms_norm(module: Any, like: Tensor) -> bool:
    return hasattr(module, "variance_epsilon") and _has_plain_weight(module, like)


def _is_layer_norm(module: Any, like: Tensor) -> bool:
    return type(module) is nn.LayerNorm and _has_plain_weight(module, like)


def normalize(module: Any, x: Tensor) -> Tensor:
    if _is_rms_norm(module, x):
        return pointwise.norm(x, module.weight, None, module.variance_epsilon, centered=False)
    if _is_layer_norm(module, x):
        return pointwise.norm(x, module.weight, module.bias, module.eps, centered=True)
    return module(x).to(x.dtype)


def project(
    linears: Sequence[Any], x: Tensor, norm: Any = None, activation: Any = None, add_to: Tensor | None = None
) -> Sequence[Tensor]:
    """Each linear's output for `norm(x)`.

    With `activation` there is one output, which the second linear, if any, multiplies. `add_to` takes it in place.
    """
    name = ACTIVATIONS.get(type(activation).__name__)
    is_plain = all(type(linear) is nn.Linear and _has_plain_weight(linear, x) for linear in linears)
    is_streamed = (
        is_plain
        and len({linear.bias is None for linear in linears}) == 1
        and (activation is None or name is not None)
        and streams_weights(x.device, len(x), [linear.out_features for linear in linears])
    )
    rms_norm = None
    if norm is not None and is_streamed and len(x) == 1 and _is_rms_norm(norm, x):
        rms_norm = norm.weight, norm.variance_epsilon
    elif norm is not None:
        x = normalize(norm, x)

    if is_streamed:
        weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
        out = streamed_linear(x, weights, biases, activation=name, add_to=add_to, rms_norm=rms_norm)
        return [out] if activation is not None else out.split([len(weight) for weight in weights], dim=1)
    if add_to is not None and is_plain and linears[0].bias is None:
        return [add_to.addmm_(x, linears[0].weight.T)]
    outputs = [linear(x).to(x.dtype) for linear in linears]
    if name is not None:
        return [pointwise.activation(name, *outputs)]
    if activation is not None:
        return [activation(outputs[0]) * outputs[1] if len(outputs) == 2 else activation(outputs[0])]
    return outputs if add_to is None else [add_to.add_(outputs[0])]


class FusedLayers:
    """One step through all layers and the last norm. `paged` is needed only where the step is no decode step."""

    def __init__(
        self, backbone: Backbone, descriptor: Descriptor, left: int, splits: int, paged: PagedAttention | None
    ) -> None:
        self.backbone, self.descriptor, self.left, self.splits, self.paged = backbone, descriptor, left, splits, paged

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
        norms: tuple[HeadNorm, HeadNorm] = (None, None), (None, None)
        eps = 0.0
        if attention.qk_layernorm:
            q_norm, k_norm = attention.q_layernorm, attention.k_layernorm
            if all(
                _is_layer_norm(norm, q) and norm.bias is not None and norm.eps == q_norm.eps
                for norm in (q_norm, k_norm)
            ):
                norms, eps = ((q_norm.weight, q_norm.bias), (k_norm.weight, k_norm.bias)), q_norm.eps
            else:
                q, k = (states.to(v.dtype) for states in attention.normalize_heads(q, k))
        descriptor, pools = self.descriptor, self.descriptor.pools(attention.layer_idx)
        q, k = rotate_append((q, k, v), rotary, norms, eps, pools, descriptor.slots)

        if self.paged is not None and not self.paged.is_decode:
            pool = self.paged.store.pool(attention.layer_idx, k.shape[1:], k.dtype, k.device)
            options = Options(attention.scaling, self.left, 0)
            return self.paged.attend_gathered(pool, q, k, v, options, settings_of(attention).backend)
        _, kv_heads, head_dim = k.shape
        strides = PAGE_SIZE * kv_heads * head_dim, kv_heads * head_dim, head_dim
        keys = Keys(*pools, strides, strides, kv_heads, PAGE_SIZE, descriptor.table, descriptor.lengths)
        rows = q.unflatten(0, (len(descriptor.lengths), -1))
        return decode(rows, keys, (self.left, 0), attention.scaling, self.splits)[0].flatten(0, 1)
