"""Write a checkpoint's folder whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path


def check_target(folder: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Raise unless `folder` may be written. Even when asked, only a checkpoint is replaced, and none that is in use."""
    if folder.exists() and not folder.is_dir():
        raise ValueError("it is a file")
    if folder.exists() and any(folder.iterdir()):
        if not overwrite:
            raise ValueError("it is not empty; pass --overwrite to replace it")
        if not (folder / "config.json").exists():
            raise ValueError("it holds no config.json, and --overwrite replaces only a checkpoint")
        for path in inputs:
            if path.exists() and path.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"replacing it would delete {path}")


@contextlib.contextmanager
def writing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a folder beside `folder`, which takes its place if the block ends well."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent) as scratch:
        draft, old = Path(scratch, "new"), Path(scratch, "old")
        draft.mkdir()
        yield draft
        check_target(folder, overwrite, ())  # it may have been filled meanwhile
        try:
            if folder.exists():
                folder.rename(old)
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
