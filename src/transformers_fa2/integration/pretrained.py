"""Tell the wraps that run inside `from_pretrained` what its caller asked for, which stock does not pass on to them."""

import contextvars
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import cached_file

from .wrapping import Change


@dataclass(frozen=True)
class Loading:
    """One call of `from_pretrained`."""

    source: Any  # a name on the Hub or a folder; None if the caller brings the weights
    keywords: dict[str, Any]

    @property
    def asks_for_kernels(self) -> bool:
        return any(self.keywords.get(name) is not None for name in ("use_kernels", "kernel_config", "kernels_mode"))

    def read_json(self, name: str) -> Any:
        """A file beside the checkpoint's config, or None if there is none."""
        if self.source is None or Path(self.source).is_file():
            return None
        path = cached_file(
            self.source,
            name,
            **self.keywords,  # it takes the download options, such as `revision`, and ignores the rest
            _raise_exceptions_for_gated_repo=False,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return None if path is None else json.loads(Path(path).read_bytes())


LOADING: contextvars.ContextVar[Loading | None] = contextvars.ContextVar("loading", default=None)


def changes() -> Iterator[Change]:
    stock = PreTrainedModel.from_pretrained.__func__

    @functools.wraps(stock)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        token = LOADING.set(Loading(pretrained_model_name_or_path, kwargs))
        try:
            return stock(cls, pretrained_model_name_or_path, *args, **kwargs)
        finally:
            LOADING.reset(token)

    yield Change(PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
