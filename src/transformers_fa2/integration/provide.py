"""`provide_flash_attn`, for code that imports flash-attn itself."""

import sys
import warnings

from ..compat import forget_flash_attn_checks
from . import flash_attn_finder
from .flash_attn_finder import MARKER, PACKAGE


def provide_flash_attn() -> None:
    """Make `import flash_attn` give this package's functions, for the rest of this process.

    Call it before the code that imports `flash_attn`, or that asks transformers whether it is available. A second call
    changes nothing. A flash-attn that is installed is hidden. One that is already imported stays, with a warning, since
    other modules hold its functions.
    """
    imported = sys.modules.get(PACKAGE)
    if hasattr(imported, MARKER):
        return
    if imported is not None:
        warnings.warn(
            f"provide_flash_attn() has no effect, because {imported!r} is already imported. To replace it, make the "
            "call earlier, or start the program with `transformers-fa2 run --provide-flash-attn`.",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    # An import of the real package that failed halfway leaves submodules behind, which would be found before ours.
    for name in list(sys.modules):
        if name.partition(".")[0] == PACKAGE:
            del sys.modules[name]
    flash_attn_finder.install()
    forget_flash_attn_checks()
