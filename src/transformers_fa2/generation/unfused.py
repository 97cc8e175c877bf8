"""The decoder layers on their own modules, where the fused kernels cannot run, as on a CPU."""

from torch import Tensor

from ..models import Backbone
from ..models.plan import PLAN, Plan, Sealed


def run_unfused(backbone: Backbone, hidden: Tensor, rotary: tuple[Tensor, Tensor], plan: Plan) -> Tensor:
    """Through all layers and the last norm. The route has found no hooks, and a small model's step is bound by Python,
    so this goes straight to each `forward`.
    """
    parts, keywords = backbone.layers[0].self_attn.layer_parts, {PLAN: Sealed(plan)}
    for layer in list(backbone.layers)[: backbone.config.num_hidden_layers]:
        inputs = layer.input_layernorm.forward(hidden)
        hidden = hidden + layer.self_attn.flash_forward(inputs, rotary, **keywords)[0]
        if parts.mlp_norm is not None:
            inputs = getattr(layer, parts.mlp_norm).forward(hidden)
        hidden = hidden + layer.mlp.forward(inputs)
    return getattr(backbone, parts.final_norm).forward(hidden)
