"""The import hook that makes up a `flash_attn` package, and its distribution, from this package's functions.

`transformers-fa2 run --provide-flash-attn` runs this file on its own at the start of every Python. So it has no
relative imports, and it leaves every slow import, torch above all, until a program asks for a function.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

TYPE_CHECKING = False  # Importing `typing` would slow down the start of every Python.
if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder
    from typing import Any

PACKAGE = "flash_attn"
# This is the release whose interface the functions have. It has no suffix, since programs parse it with `int`.
VERSION = "2.8.3"
# The hook and the modules that it makes have an attribute of this name, which tells them from the real flash-attn.
MARKER = "__transformers_fa2__"


def _functions_of(module: str, *names: str) -> dict[str, tuple[str, str]]:
    return {name: (f"transformers_fa2.ops.{module}", name) for name in names}


_ATTENTION = {
    **_functions_of("attention", "flash_attn_func", "flash_attn_varlen_func"),
    **_functions_of("attention.packed", "flash_attn_qkvpacked_func", "flash_attn_varlen_qkvpacked_func"),
    **_functions_of("attention.packed", "flash_attn_kvpacked_func", "flash_attn_varlen_kvpacked_func"),
    **_functions_of("kvcache", "flash_attn_with_kvcache"),
}
_ROTARY = "transformers_fa2.ops.rotary", "apply_rotary_emb"
# For each module that is provided, this maps its names to the module and the name of our function.
MODULES: dict[str, dict[str, tuple[str, str]]] = {
    "flash_attn": _ATTENTION,
    "flash_attn.flash_attn_interface": _ATTENTION,
    "flash_attn.bert_padding": {
        **_functions_of("padding", "index_first_axis", "index_first_axis_residual", "index_put_first_axis"),
        **_functions_of("padding", "pad_input", "unpad_input", "unpad_input_for_concatenated_sequences"),
    },
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": {"apply_rotary_emb": _ROTARY, "apply_rotary_emb_func": _ROTARY},
}


def install() -> None:
    """Put the hook before Python's own finders, so that it also hides a flash-attn that is installed."""
    # Under `run` this file is loaded twice, so an earlier hook need not be an instance of this file's class.
    if not any(hasattr(finder, MARKER) for finder in sys.meta_path):
        sys.meta_path.insert(0, StandInFinder())


class StandInFinder:
    """An entry of `sys.meta_path`. It finds and loads `MODULES`, and answers `importlib.metadata` for flash-attn."""

    __transformers_fa2__ = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in MODULES:
            is_package = any(other.startswith(f"{name}.") for other in MODULES)
            return ModuleSpec(name, self, origin=__file__, is_package=is_package)  # type: ignore[arg-type]
        # An import gets an error that gives the reason. `importlib.util.find_spec` only asks, and must get None.
        if name.startswith(f"{PACKAGE}.") and _is_importing(sys._getframe(1)):
            raise ModuleNotFoundError(f"No module named {name!r}. {_explanation('the modules', MODULES)}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandInModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__file__=__file__, __all__=list(MODULES[module.__name__]))
        if module.__name__ == PACKAGE:
            vars(module).update(__version__=VERSION)

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> list[Distribution]:
        name, path = getattr(context, "name", None), getattr(context, "path", sys.path)
        # A search of particular folders, such as pip makes, is about the files on disk.
        if path != sys.path or (name is not None and name.lower().replace("-", "_") != PACKAGE):
            return []
        return [_make_distribution()]


class StandInModule(ModuleType):
    """One of `MODULES`. It imports each function at its first use, so a bare `import flash_attn` costs nothing."""

    __transformers_fa2__ = True

    def __getattr__(self, name: str) -> Any:
        functions = MODULES[self.__name__]
        if name in functions:
            module, function = functions[name]
            setattr(self, name, getattr(importlib.import_module(module), function))
            return vars(self)[name]
        if (submodule := f"{self.__name__}.{name}") in MODULES:
            return importlib.import_module(submodule)
        reason = _explanation("these names here:", functions) if functions else _explanation("the modules", MODULES)
        # `from ... import` would drop the text of an AttributeError, while `hasattr` can take no other exception.
        if _is_importing_a_name(sys._getframe(1)):
            raise ImportError(f"cannot import name {name!r} from {self.__name__!r}. {reason}", name=self.__name__)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}. {reason}")

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *MODULES[self.__name__]})


def _explanation(kind: str, provided: dict[str, Any]) -> str:
    return (
        f"This flash_attn is the stand-in of transformers-fa2, which has only {kind} {', '.join(provided)}. "
        "Anything else needs the real flash-attn, without provide_flash_attn() or --provide-flash-attn."
    )


def _is_importing(caller: FrameType) -> bool:
    """Whether the import system consults the finders in order to load a module, and not just to look for it."""
    return caller.f_back is not None and caller.f_back.f_code.co_name == "_find_and_load_unlocked"


def _is_importing_a_name(caller: FrameType) -> bool:
    """Whether `caller` is in the middle of a `from ... import ...` statement."""
    from opcode import opname

    return opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"


def _make_distribution() -> Distribution:
    """transformers wants both a version, and a distribution called flash-attn that lists the package as its own."""
    from importlib.metadata import Distribution
    from pathlib import Path

    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {VERSION}\nSummary: A stand-in\n",
        "top_level.txt": f"{PACKAGE}\n",
    }

    class StandInDistribution(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return StandInDistribution()
