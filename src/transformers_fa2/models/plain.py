"""The one test of whether modules are plain: known code that treats each token by itself, watched by no user."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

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
_PLAIN_CLASS_NAMES = frozenset({("peft.tuners.lora.layer", "Linear"), _COMPILED})
_LIBRARIES = frozenset({"bitsandbytes", "kernels", "peft", "torch", "transformers", "transformers_fa2"})
# Hooks from these record tensors, and do nothing unless a call asks for that.
_RECORDING_HOMES = ("transformers.utils.output_capturing",)
# Hooks from these place or shard tensors, whatever their shape.
_LIBRARY_HOOK_HOMES = ("accelerate.", "torch.distributed.", "transformers.distributed.", *_RECORDING_HOMES)
_VERDICT_ATTRIBUTE = "_fa2_verdict"


def why_not_plain(modules: Iterable[tuple[str, nn.Module]], called: bool = True) -> str | None:
    """The first thing among these named modules that may depend on the shape of the batch, or None.

    Unless each module is still `called` once a pass, offloading and sharding stand in the way too.
    """
    homes = _LIBRARY_HOOK_HOMES if called else _RECORDING_HOMES
    global_hooks = (
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_backward_pre_hooks.values(),
        *torch_module._global_backward_hooks.values(),
    )
    if not all(_is_from(hook, homes) for hook in global_hooks):
        return "a global module hook is registered"
    classes: set[type] = set()
    for name, module in modules:
        cls = type(module)
        if cls not in classes:
            classes.add(cls)
            if not _is_plain_class(cls):
                return f"{name} is of the unknown class {cls.__name__}"
            if not has_library_forward(cls):
                return f"the forward of {cls.__name__} has been replaced"
        is_compiled = cls.__name__ == _COMPILED[1]  # its own forward calls the module inside, which is judged too
        is_wrapped = not is_compiled and not has_class_forward(module, homes)
        if is_wrapped and not has_class_forward(module):
            return f"{name} has a forward of its own"
        if is_wrapped or (not called and cls.__module__.startswith("torch.distributed.")):
            return f"{name} is offloaded or sharded"
        if has_hooks(module, homes):
            return f"{name} has a hook"
    return None


def why_not_replaceable(module: nn.Module, name: str) -> str | None:
    """Why the package's code cannot run in place of a call to this module, or None.

    Gradient checkpointing repeats the call in the backward pass, and needs the same answer even if a hook has gone.
    """
    if torch.compiler.is_compiling():
        return why_not_plain(module.named_modules(prefix=name), called=False)
    if torch._C._current_graph_task_id() == -1 or _VERDICT_ATTRIBUTE not in module.__dict__:
        # In a tuple, which a captured graph's fingerprint passes over.
        module.__dict__[_VERDICT_ATTRIBUTE] = (why_not_plain(module.named_modules(prefix=name), called=False),)
    return module.__dict__[_VERDICT_ATTRIBUTE][0]


def has_hooks(module: nn.Module, allowed_homes: tuple[str, ...] = _LIBRARY_HOOK_HOMES) -> bool:
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(kinds) and not all(_is_from(hook, allowed_homes) for hooks in kinds for hook in hooks.values())


def is_library_code(function: Any) -> bool:
    """Whether it and all that it wraps come from known packages. `functools.wraps` copies the name, but not this."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home.partition(".")[0] not in _LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def has_library_forward(cls: type) -> bool:
    """Of the class and of its bases, since the package's classes stand in for a stock `forward`."""
    return all(is_library_code(vars(base).get("forward")) for base in cls.__mro__)


def _is_plain_class(cls: type) -> bool:
    from . import ATTENTION_CLASSES  # those classes import this file

    if cls.__bases__[0].__name__ == "FSDPModule":  # `fully_shard` derives a class from each one that it wraps
        cls = cls.__bases__[1]
    home = cls.__module__
    return (
        cls in _PLAIN_CLASSES
        or home.startswith("transformers_fa2.")
        or home in _PLAIN_CLASS_HOMES
        or any(home == attention.stock_class.__module__ for attention in ATTENTION_CLASSES.values())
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
