"""When a kernel may be launched straight from Python, in place of torch's own operations."""

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .availability import HALF_TYPES, inference_obstacle

_KERNEL_TYPES = (*HALF_TYPES, torch.float32)


def is_watched(tensor: Tensor) -> bool:
    """Whether a compiler, a tracer, a dispatch mode or a tensor subclass needs to see each operation on it."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        return True
    return is_in_torch_dispatch_mode() or _is_transformed_eagerly()


def is_transformed() -> bool:
    """Whether the code runs under tracing, export, `torch.func` or forward-mode differentiation.

    These need torch's own operations, and would bake in or refuse any value that is read on the host.
    """
    return torch.compiler.is_exporting() if torch.compiler.is_compiling() else _is_transformed_eagerly()


def _is_transformed_eagerly() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def can_read_on_host(tensor: Tensor | None) -> bool:
    """Whether the values of such a tensor may be copied to the host now, if need be at the cost of a graph break."""
    if is_transformed():
        return False
    if torch.compiler.is_compiling():
        return not _must_be_one_graph()
    is_captured = tensor is not None and tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return tensor is None or not (is_captured or tensor.is_meta or isinstance(tensor, FakeTensor))


@torch.compiler.assume_constant_result
def _must_be_one_graph() -> bool:
    """Whether `torch.compile` was given `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def can_fuse(backend: str, x: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels around attention take `x`, and these with it. What is fp32 throughout stays on torch."""
    if (x.is_cpu and backend != "triton") or is_watched(x) or x.dtype not in _KERNEL_TYPES or not x.numel():
        return False
    if x.dtype == torch.float32 and backend != "triton" and not torch.is_autocast_enabled(x.device.type):
        return False
    if any(it is not None and (type(it) not in (Tensor, nn.Parameter) or it.device != x.device) for it in others):
        return False
    return inference_obstacle(backend, x.device, torch.float16, 0) is None  # these kernels take all three types alike


def check_first_order() -> None:
    """For a kernel's backward pass, which autograd would take for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            'The fused kernels have no second derivative. For create_graph=True, use patch(model, backend="torch").'
        )
