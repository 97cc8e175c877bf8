"""The rule of the language-model loss: no term from padding, and none across documents."""

import math
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..compat import kept_columns
from ..ops.host_copy import upload


def ignored_label(kwargs: Mapping[str, Any]) -> int:
    return kwargs.get("ignore_index", -100)


def _given(kwargs: dict[str, Any]) -> tuple[str, Tensor]:
    """The argument that holds the targets. As in stock, `shift_labels` comes first."""
    name = "labels" if kwargs.get("shift_labels") is None else "shift_labels"
    return name, kwargs[name]


def drop_loss_terms(documents: Tensor, kwargs: dict[str, Any]) -> None:
    """Edit copies of the labels, so that the rule holds under any `loss_function`."""
    name, _ = _given(kwargs)
    kwargs[name] = mask_labels(documents, name, kwargs)
    kwargs["num_items_in_batch"] = term_count(kwargs)


def mask_labels(documents: Tensor, name: str, kwargs: Mapping[str, Any]) -> Tensor:
    """A copy of `kwargs[name]`, which is `labels` or `shift_labels`, in which the dropped terms are ignored."""
    labels, following = kwargs[name], F.pad(documents[:, 1:], (0, 1), value=-1)
    # These are the predictions made at padding, and those whose target is a token of another document.
    dropped = upload((documents < 0) | ((following >= 0) & (following != documents)), labels.device)
    if name == "shift_labels":
        dropped = kept_columns(dropped[..., None], kwargs.get("logits_to_keep", 0))
        _check_labels(name, labels, dropped.shape[:-1], labels.numel() == dropped.numel())
        dropped = dropped.reshape(labels.shape)
    else:
        _check_labels(name, labels, dropped.shape, labels.shape == dropped.shape)
        dropped = F.pad(dropped[:, :-1], (1, 0))
    return labels.masked_fill(dropped, ignored_label(kwargs))


def term_count(kwargs: dict[str, Any]) -> Tensor | int:
    """What the sum is divided by. It gives the same mean as stock's, but 0 and not NaN where no term is left."""
    if kwargs.get("num_items_in_batch") is not None:
        return kwargs["num_items_in_batch"]
    name, labels = _given(kwargs)
    targets = labels[..., 1:] if name == "labels" else labels
    return (targets != ignored_label(kwargs)).sum().clamp(min=1)


def targets_of(kwargs: dict[str, Any], shape: tuple[int, ...]) -> Tensor:
    """The target of each prediction, where those have this shape."""
    name, targets = _given(kwargs)
    _check_labels(name, targets, shape, targets.numel() == math.prod(shape))
    if targets.is_floating_point():
        raise ValueError(f"{name} must hold token ids, but is in {targets.dtype}.")
    if name == "labels":
        targets = F.pad(targets[..., 1:], (0, 1), value=ignored_label(kwargs))
    return targets.reshape(shape).long()


def _check_labels(name: str, labels: Tensor, shape: tuple[int, ...], fits: bool) -> None:
    if not fits:
        raise ValueError(f"{name} has shape {tuple(labels.shape)}, but the predictions have shape {tuple(shape)}.")
