"""Packages that only some of the measurements need."""

import importlib.util
from typing import Any


class Unavailable(Exception):
    """A setting cannot be measured here. The message goes into its cell."""


def require(module: str, package: str) -> Any:
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise Unavailable(f"needs {package}")
    return importlib.import_module(module)
