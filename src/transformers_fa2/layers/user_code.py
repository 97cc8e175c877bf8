"""Find a user's code in a model: hooks, replaced functions and unknown classes.

A module without any is called plain. It treats each token by itself, so it can be given flat tokens, and our kernels
can stand in for it unnoticed.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

# Modules whose classes all work token by token, or only hold other modules.
_PLAIN_CLASS_HOMES = frozenset(
    {
        "bitsandbytes.nn.modules",
        "peft.tuners.lora.bnb",
        "peft.tuners.lora.dora",
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        "transformers.activations",
    }
)
_PLAIN_CLASSES = frozenset(
    {
        *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity),
        *(nn.ReLU, nn.GELU, nn.SiLU, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
    }
)
_COMPILED = "torch._dynamo.eval_frame", "OptimizedModule"
_PLAIN_CLASS_NAMES = frozenset(
    {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.layer", "ParamWrapper"), _COMPILED}
)
LIBRARIES = frozenset(
    {"accelerate", "bitsandbytes", "kernels", "peft", "torch", "transformers", "transformers_fa2", "trl"}
)
# Hooks from these record tensors, and do nothing unless a call asks for that.
_RECORDING_HOMES = ("transformers.utils.output_capturing",)
# Hooks from these place or shard tensors, whatever their shape.
_LIBRARY_HOOK_HOMES = ("accelerate.", "torch.distributed.", "transformers.distributed.", *_RECORDING_HOMES)
VERDICT_ATTRIBUTE = "_fa2_verdict"
_REMOVE_THE_HOOK = "Remove the hook when it is not needed."
RESTORE_THE_CODE = "Use the stock code where yours is not needed."


class Obstacle(NamedTuple):
    """Why a fast path is off. It has no remedy where the user chose that, or where nothing can be done."""

    reason: str
    remedy: str | None = None

    def __str__(self) -> str:
        return self.reason


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The hooks that torch runs for every module."""
    return (
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    )


def find_user_code(
    modules: Iterable[tuple[str, nn.Module]],
    known_classes: tuple[type, ...] = (),
    bypassed_on: torch.device | None = None,
) -> Obstacle | None:
    """The first of these named modules that is not plain, or None. `known_classes` are plain beside the common ones.

    With `bypassed_on`, the package's code is to run on that device in place of the modules' calls. Then offloading,
    sharding and moves to another device stand in the way too.
    """
    homes = _LIBRARY_HOOK_HOMES if bypassed_on is None else _RECORDING_HOMES
    if not all(_is_from(hook, homes) for hooks in global_hooks() for hook in hooks.values()):
        return Obstacle("a global module hook is registered", _REMOVE_THE_HOOK)
    classes: set[type] = set()
    for name, module in modules:
        cls = type(module)
        if cls not in classes:
            classes.add(cls)
            if not _is_plain_class(cls, known_classes):
                return Obstacle(f"{name} is of the unknown class {cls.__name__}", RESTORE_THE_CODE)
            if not has_library_forward(cls):
                return Obstacle(f"the forward of {cls.__name__} has been replaced", RESTORE_THE_CODE)
        is_compiled = cls.__name__ == _COMPILED[1]  # its own forward calls the module inside, which is judged too
        is_wrapped = not is_compiled and not has_class_forward(module, homes)
        if is_wrapped and not has_class_forward(module):
            if "_kernel_repo" in module.__dict__:
                return Obstacle(f"{name} runs a kernel from the Hub", "Load the model without use_kernels=True.")
            return Obstacle(f"{name} has a forward of its own", RESTORE_THE_CODE)
        is_sharded = bypassed_on is not None and cls.__module__.startswith("torch.distributed.")
        if is_sharded or (is_wrapped and not _stays_on(module, bypassed_on)):
            return Obstacle(f"{name} is offloaded, sharded or on another device", "Put the whole model on one GPU.")
        if has_hooks(module, homes):
            return Obstacle(f"{name} has a hook", _REMOVE_THE_HOOK)
    return None


def _stays_on(module: nn.Module, device: torch.device | None) -> bool:
    """Whether the module's only wrapper is accelerate's, and has nothing to do for inputs that are on `device`."""
    hook = module.__dict__.get("_hf_hook")
    if type(hook).__name__ != "AlignDevicesHook" or hook is None or hook.offload or device is None:
        return False
    target = device if hook.execution_device is None else torch.device(hook.execution_device)
    is_same_device = (target.type, target.index or 0) == (device.type, device.index or 0)
    return is_same_device and getattr(module._old_forward, "__func__", None) is type(module).forward


def why_not_replaceable(module: nn.Module, name: str, device: torch.device) -> Obstacle | None:
    """Why the package's code cannot run in place of a call to this module with inputs on `device`, or None.

    Gradient checkpointing repeats the call in the backward pass, and needs the same answer even if a hook has gone.
    """
    if torch.compiler.is_compiling():
        return find_user_code(module.named_modules(prefix=name), bypassed_on=device)
    if torch._C._current_graph_task_id() == -1 or VERDICT_ATTRIBUTE not in module.__dict__:
        module.__dict__[VERDICT_ATTRIBUTE] = find_user_code(module.named_modules(prefix=name), bypassed_on=device)
    return module.__dict__[VERDICT_ATTRIBUTE]


def has_hooks(module: nn.Module, allowed_homes: tuple[str, ...] = _LIBRARY_HOOK_HOMES) -> bool:
    if not (module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks):
        return False
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return not all(
        _is_from(hook, allowed_homes) or _only_sets_requires_grad(hook) for hooks in kinds for hook in hooks.values()
    )


def _only_sets_requires_grad(hook: Any) -> bool:
    """Whether it is the hook that transformers puts on the embedding for gradient checkpointing."""
    return getattr(hook, "__name__", None) == "make_inputs_require_grads" and is_library_code(hook)


def is_library_code(function: Any) -> bool:
    """Whether it and all that it wraps come from known packages. `functools.wraps` copies the name, but not this."""
    while function is not None:
        called = function.func if isinstance(function, functools.partial) else function
        home = getattr(called, "__globals__", {}).get("__name__") or type(called).__module__
        if home.partition(".")[0] not in LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def has_library_forward(cls: type) -> bool:
    """Of the class and of its bases, since the package's classes stand in for a stock `forward`."""
    return all(is_library_code(vars(base).get("forward")) for base in cls.__mro__)


def _is_plain_class(cls: type, known_classes: tuple[type, ...]) -> bool:
    if cls.__bases__[0].__name__ == "FSDPModule":  # `fully_shard` derives a class from each one that it wraps
        cls = cls.__bases__[1]
    home = cls.__module__
    return (
        cls in _PLAIN_CLASSES
        or home.startswith("transformers_fa2.")
        or home in _PLAIN_CLASS_HOMES
        or cls in known_classes
        or (home, cls.__name__) in _PLAIN_CLASS_NAMES
    )


def _is_from(hook: Any, homes: tuple[str, ...]) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").startswith(homes)


def has_class_forward(module: nn.Module, homes: tuple[str, ...] = _LIBRARY_HOOK_HOMES) -> bool:
    """Whether the instance's `forward` is the class's, at most inside accelerate's or tensor parallelism's wrapper."""
    if "forward" not in module.__dict__:
        return True
    forward: Callable[..., Any] = module.forward
    if hook := module.__dict__.get("_hf_hook"):
        if not all(_is_from(part, homes) for part in (forward, *getattr(hook, "hooks", [hook]))):
            return False
        forward = module.__dict__.get("_old_forward", forward)
    return getattr(forward, "__func__", None) is type(module).forward or _is_from(forward, homes)
