"""The supported releases of transformers, and one error for any that lacks what the package builds on."""

import contextlib
from collections.abc import Iterator

import transformers

SUPPORTED_TRANSFORMERS = ">=5.17,<5.28"


@contextlib.contextmanager
def naming_the_supported_range() -> Iterator[None]:
    """Around the imports from transformers, and the search for the names to wrap."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] != "transformers":
            raise
        raise ImportError(
            f"transformers_fa2 supports transformers{SUPPORTED_TRANSFORMERS}, and cannot work with the installed "
            f"{transformers.__version__}: {error}. Nothing in transformers has been changed."
        ) from error
