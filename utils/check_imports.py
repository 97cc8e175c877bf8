"""Check that imports inside the package point down its list of layers only."""

import ast
import importlib.util
import sys
from pathlib import Path

PACKAGE = "transformers_fa2"
SOURCE = Path(__file__).parents[1] / "src"
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "integration",
    "runtime",
    "fp8",
    "models",
    "layers",
    "attention",
    "cache",
    "compat",
    "releases",
    "ops",
    "kernels",
    "integers",
]
WITHOUT_TRANSFORMERS = {"ops", "kernels"}


def imported_names(path):
    """Yields the line and the full name of everything that a file imports."""
    package = ".".join(path.relative_to(SOURCE).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def faults():
    for path in sorted((SOURCE / PACKAGE).rglob("*.py")):
        layer = path.relative_to(SOURCE / PACKAGE).parts[0].removesuffix(".py")
        if layer not in LAYERS:
            yield f"{path}: {layer} is missing from LAYERS"
            continue
        for line, name in imported_names(path):
            top, target, *_ = [*name.split("."), "__init__"]
            if top == "transformers" and layer in WITHOUT_TRANSFORMERS:
                yield f"{path}:{line}: {layer} must not import transformers"
            if top == "triton" and layer not in ("kernels", "cli"):
                yield f"{path}:{line}: {layer} must work without Triton"
            if top == PACKAGE and target == "kernels" and layer not in ("ops", "kernels"):
                yield f"{path}:{line}: only ops may import kernels"
            if top == PACKAGE and LAYERS.index(target if target in LAYERS else "__init__") < LAYERS.index(layer):
                yield f"{path}:{line}: {layer} imports {name}, which is above it"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
