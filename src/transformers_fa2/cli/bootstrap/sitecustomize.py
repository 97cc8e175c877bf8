"""Imports `transformers_fa2` once the program has imported transformers' modeling code, and can provide `flash_attn`.

`transformers-fa2 run` puts this folder first on `PYTHONPATH`, so every Python below it runs this file at startup. That
includes other environments and older Pythons, so the file imports almost nothing and keeps to the syntax of Python 3.7.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

TYPE_CHECKING = False  # Importing `typing` would slow down the start of every Python.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# Every model derives from a class in this module, which also checks the attention implementation.
MODELING_MODULE = "transformers.modeling_utils"
# `transformers_fa2` imports or wraps parts of these packages, so it cannot load while one of them is half imported.
WATCHED_PACKAGES = ("transformers", "peft")
# `run --provide-flash-attn` sets this environment variable to 1.
PROVIDE_VARIABLE = "TRANSFORMERS_FA2_PROVIDE_FLASH_ATTN"


class ActivatingFinder:
    """An import hook that activates the package at the end of the outermost import from a watched package."""

    def __init__(self) -> None:
        self.is_done = False
        self.busy_threads: set[int] = set()  # These threads are inside an import from a watched package.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self.is_done or name.partition(".")[0] not in WATCHED_PACKAGES or get_ident() in self.busy_threads:
            return None
        from importlib.util import find_spec

        self.busy_threads.add(get_ident())
        try:
            spec = find_spec(name)
        finally:
            self.busy_threads.discard(get_ident())
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = ActivatingLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, module: Any) -> None:
        self.busy_threads.add(get_ident())
        try:
            module.__loader__.exec_module(module)
            if MODELING_MODULE in sys.modules and not self.is_done:
                activate()
                self.is_done = True
        finally:
            self.busy_threads.discard(get_ident())


class ActivatingLoader:
    """Stands in for a module's real loader until the module runs."""

    def __init__(self, loader: Any, finder: ActivatingFinder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.execute(module)


def activate() -> None:
    try:
        import transformers_fa2  # noqa: F401
    except Exception as error:  # A Python that lacks the package, or cannot load it, must still run its program.
        warn("is not active", error)


def provide_flash_attn() -> None:
    """Installs the package's hook for `flash_attn` from its file, since importing the package would import torch."""
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    package = find_spec("transformers_fa2")
    if package is None or package.origin is None:
        return  # This Python lacks the package, so it keeps any flash-attn of its own.
    path = os.path.join(os.path.dirname(package.origin), "integration", "flash_attn_finder.py")
    try:
        spec: Any = spec_from_file_location("flash_attn_finder", path)
        finder = module_from_spec(spec)
        spec.loader.exec_module(finder)
        finder.install()
    except Exception as error:  # The package may be an older release, or this Python may be too old for it.
        warn("cannot provide flash_attn", error)


def warn(problem: str, error: Exception) -> None:
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    print(f"Warning: transformers-fa2 {problem} in {sys.executable}: {reason}", file=sys.stderr)


def import_next_sitecustomize() -> None:
    """Runs the `sitecustomize` that this file hides, and leaves that one in `sys.modules`."""
    folder = os.path.dirname(__file__)
    positions = [index for index, entry in enumerate(sys.path) if entry == folder]
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = this_module  # The import that is running this file expects an entry.
    finally:
        # Some launchers build their workers' PYTHONPATH from `sys.path`, so the folder has to go back.
        for index in positions:
            sys.path.insert(index, folder)


# Tools that import every module of the package give this file another name, and must not get the hook.
if __name__ == "sitecustomize":
    sys.meta_path.insert(0, ActivatingFinder())
    if os.environ.get(PROVIDE_VARIABLE) == "1":
        provide_flash_attn()
    import_next_sitecustomize()
