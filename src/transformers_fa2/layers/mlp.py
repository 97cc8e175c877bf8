"""The MLP, with its activation on the package's kernels."""

from typing import Any, ClassVar

from torch import Tensor

from ..attention.settings import settings_of
from ..ops.activation import fused_activation
from ..ops.fusing import can_fuse
from .lora import call_linear
from .spec import DecoderSpec
from .stand_in import StandIn
from .user_code import find_user_code, why_not_replaceable

# The kernels' name for each stock class.
ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


class FusedMLP(StandIn):
    """It calls the projections, and stands in for the activation unless a user's code watches that."""

    spec: ClassVar[DecoderSpec]

    def fast_forward(self, *args: Any, **kwargs: Any) -> Tensor | None:
        spec, backend = self.spec, settings_of(self).backend
        if len(args) != 1 or kwargs or not (can_fuse(backend, *args) and self.may_stand_in()):
            return None
        x, activation = args[0], getattr(self, spec.activation)
        name = ACTIVATIONS.get(type(activation).__name__)
        if name is None or why_not_replaceable(activation, spec.activation, x.device):
            return None
        projections = [getattr(self, projection) for projection in spec.mlp_inputs]
        is_unseen = not find_user_code(entry for projection in projections for entry in projection.named_modules())
        gate, *up = (call_linear(projection, x, backend) for projection in projections)
        joined = spec.joins_gate_and_up
        fits = gate.shape[-1] % 2 == 0 if joined else all((it.shape, it.dtype) == (gate.shape, gate.dtype) for it in up)
        if fits and can_fuse(backend, gate, *up):
            consume = is_unseen and all(it is not x for it in (gate, *up))
            output = fused_activation(name, gate, *up, joined=joined, consume=consume)
        else:
            gate, *up = gate.chunk(2, dim=-1) if joined else (gate, *up)
            output = activation(gate) * up[0] if up else activation(gate)
        del gate, up
        return call_linear(getattr(self, spec.mlp_output), output, backend)
