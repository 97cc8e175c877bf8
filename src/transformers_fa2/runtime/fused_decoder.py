"""The one loop over the layers besides stock's, on fused kernels and without gradients. Importing this needs Triton.

Where a module is not what a kernel computes, a LoRA layer for example, it is called.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.paged import attend_ragged
from ..attention.settings import settings_of
from ..cache import PAGE_SIZE, CacheStep, KernelTables
from ..fp8 import Fp8Linear
from ..layers.attention import fp8_cache_scales
from ..layers.lora import call_linear
from ..layers.mlp import ACTIVATIONS
from ..layers.norm import FusedNorm
from ..layers.spec import Decoder, DecoderSpec
from ..ops.attention import AttentionArgs, Options
from ..ops.availability import without_autocast
from ..ops.fp8 import has_fp8_tensor_cores
from ..ops.kvcache.fused import Fp8Cache, decode_pages, rotate_append
from ..ops.norm import Norm
from ..ops.projection import Input, Linear, project, project_and_activate, project_and_add


@dataclass(frozen=True)
class FusedDecoder:
    """Runs one step of a `FlashCache` through all layers and the last norm.

    Attributes:
        tables: The step on the device. A decode step reads nothing else of the cache, so a graph can hold it.
        splits: Into how many parts the decode kernel splits each row's keys.
    """

    decoder: Decoder
    spec: DecoderSpec
    step: CacheStep
    tables: KernelTables
    splits: int

    def __call__(self, embeds: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`embeds` is `(tokens, hidden_size)`, and the other two are `(tokens, rotary_dim)`."""
        decoder, spec, rotary = self.decoder, self.spec, (cos.contiguous(), sin.contiguous())
        residual = embeds.clone(memory_format=torch.contiguous_format)  # the kernels add to it in place
        # Under autocast a graph would capture casts of the weights that are freed when the autocast ends.
        with without_autocast(residual.device):
            for layer in itertools.islice(decoder.layers, decoder.config.num_hidden_layers):
                attention, mlp, input_norm = _children(layer, ("self_attn", "mlp", "input_layernorm"))
                normed = _normed(input_norm, residual)
                if spec.mlp_norm is None:  # the MLP reads the same input, after attention has added to the residual
                    normed = Input(normed.evaluate())
                states = attention.split_heads(*_project(_children(attention, spec.qkv_projections), normed))
                output = Input(self._attend(attention, states, rotary).flatten(1))
                del states
                _project_and_add(attention._modules[spec.output_projection], output, residual)
                if spec.mlp_norm is not None:
                    normed = _normed(layer._modules[spec.mlp_norm], residual)
                output = _project_and_activate(_children(mlp, spec.mlp_inputs), normed, mlp._modules[spec.activation])
                _project_and_add(mlp._modules[spec.mlp_output], output, residual)
                del output
            return _normed(getattr(decoder, spec.final_norm), residual).evaluate()

    def _attend(self, attention: Any, states: tuple[Tensor, ...], rotary: tuple[Tensor, Tensor]) -> Tensor:
        (q, k, v), tables, cache = states, self.tables, self.step.block_manager
        if k.shape != v.shape or q.shape[1] % k.shape[1] or rotary[0].shape[1] > q.shape[2]:
            raise ValueError(
                f"Layer {attention.layer_idx} has queries, keys and values of the shapes {tuple(q.shape)}, "
                f"{tuple(k.shape)} and {tuple(v.shape)}, which do not fit each other or RoPE's {rotary[0].shape[1]}."
            )
        head_norms: Any = (None, None), (None, None)
        eps = 0.0
        if modules := attention.qk_norms:
            q_norm, k_norm = (_as_norm(module, q) for module in modules)
            if q_norm and k_norm and q_norm.bias is not None and k_norm.bias is not None and q_norm.eps == k_norm.eps:
                head_norms, eps = ((q_norm.weight, q_norm.bias), (k_norm.weight, k_norm.bias)), q_norm.eps
            else:
                q, k = (normed.to(v.dtype) for normed in attention.normalize_heads(q, k))
        pools, scales = tables.pools(attention.layer_idx), fp8_cache_scales(attention)
        fp8 = Fp8Cache(PAGE_SIZE if cache.is_fp8 else 0, scales is not None, scales or (None, None))
        q, k, v = rotate_append((q, k, v), rotary, head_norms, eps, pools, tables.slot_mapping, fp8)

        options = Options(float(attention.scaling), cache.window_left, 0)
        if not self.step.is_decode:
            pool = cache.pool(attention.layer_idx, k.shape[1:], k.dtype, k.device)
            args = AttentionArgs(q, k, v, None, None, options)
            return attend_ragged(self.step, pool, args, settings_of(attention).backend)
        rows = q.unflatten(0, (len(tables.seq_lens), -1))
        layout: Any = {"kv_heads": k.shape[1], "page_size": PAGE_SIZE, "is_fp8": cache.is_fp8, "splits": self.splits}
        return decode_pages(rows, pools, tables.block_table, tables.seq_lens, options, **layout).flatten(0, 1)


def _children(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """A short prefill waits for the host, so this file avoids the slow attribute lookup of `nn.Module`."""
    return [module._modules[name] for name in names]


def _fitting_parameters(module: Any, x: Tensor) -> Linear | None:
    """The kernels check no shape, so a module that does not fit its input is called, and torch raises."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if type(weight) is not nn.Parameter or weight.dtype != x.dtype or weight.device != x.device:
        return None
    shapes_fit = weight.shape[-1] == x.shape[-1] and (bias is None or bias.shape == weight.shape[:1])
    return Linear(weight, bias) if shapes_fit and weight.is_contiguous() else None


def _as_norm(module: Any, x: Tensor) -> Norm | None:
    return module.as_norm() if isinstance(module, FusedNorm) and _fitting_parameters(module, x) else None


def _normed(module: Any, x: Tensor) -> Input:
    norm = _as_norm(module, x)
    return Input(module(x).to(x.dtype)) if norm is None else Input(x, norm)


def _as_linears(modules: list[Any], x: Tensor) -> list[Linear]:
    """The tensors of the modules if the kernels can stand in for all of them, and else nothing."""
    linears = []
    for module in modules:
        if type(module) is not type(modules[0]):
            return []
        if type(module) is Fp8Linear and (has_fp8_tensor_cores(x.device) or x.is_cpu):
            weight, bias, scales = module._parameters["weight"], module._parameters["bias"], module._buffers
            linears.append(Linear(weight, bias, scales["weight_scale"], scales["input_scale"]))  # type: ignore[arg-type]
        elif type(module) is nn.Linear and (linear := _fitting_parameters(module, x)):
            linears.append(linear)
        else:
            return []
    return linears


def _project(modules: list[Any], source: Input) -> Sequence[Tensor]:
    if linears := _as_linears(modules, source.x):
        return project(linears, source)
    x = source.evaluate()
    return [call_linear(module, x, "triton").to(x.dtype) for module in modules]


def _project_and_activate(modules: list[Any], source: Input, activation: nn.Module) -> Input:
    name, linears = ACTIVATIONS.get(type(activation).__name__), _as_linears(modules, source.x)
    if name is not None and len({linear.weight.shape[0] for linear in linears}) == 1:
        return project_and_activate(linears, source, name)
    gate, *up = _project(modules, source)
    if name is not None and all(it.shape == gate.shape for it in up):
        return Input(gate, None, name, *up)
    return Input(activation(gate) * up[0] if up else activation(gate))


def _project_and_add(module: Any, source: Input, residual: Tensor) -> None:
    linears = _as_linears([module], source.x)
    if linears and linears[0].weight.shape[0] == residual.shape[1]:
        project_and_add(linears[0], source, residual)
    else:
        residual.add_(_project([module], source)[0])
