"""Every wrap of a stock class. A model that does not ask for `flash_attention_2` passes straight through them."""

from collections.abc import Iterator
from typing import Any

from .. import models
from . import (
    adapters,
    batching,
    forward,
    generate,
    hub_kernels,
    loss,
    mask_overlays,
    masks,
    multimodal,
    older_classes,
    pretrained,
    quantizer,
    register,
)
from .describe import describe
from .patch import patch, unpatch
from .wrapping import Change, change_on_import, make_changes


def install() -> None:
    """Change all of it, or if a name is missing, nothing."""
    parts = register, masks, pretrained, hub_kernels, generate, batching, quantizer
    make_changes(change for part in parts for change in part.changes())
    register.register_functions()
    change_on_import("transformers.trainer", loss.trainer_changes)
    change_on_import("peft", adapters.changes)
    for architectures, changes_for in (
        (older_classes.ARCHITECTURES, older_classes.changes),
        (mask_overlays.REFUSING, mask_overlays.lift_refusal),
        (mask_overlays.BRANCHING, mask_overlays.take_the_branch_for_sdpa),
    ):
        for name in architectures:
            change_on_import(f"transformers.models.{name}.modeling_{name}", changes_for)
    for family in models.FAMILIES:
        change_on_import(f"{models.__name__}.{family}", _family_changes)


def _family_changes(folder: Any) -> Iterator[Change]:
    for part in (forward, multimodal, loss, generate):
        yield from part.family_changes(folder.SPEC)


__all__ = ["describe", "install", "patch", "unpatch"]
