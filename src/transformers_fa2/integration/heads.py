"""The task heads that must know where padding and documents are."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..compat import kept_columns
from ..models import FlashAttention2
from ..models.plan import make_plan
from ..ops.transfer import upload
from .backbone import KEEP, PLANNED, POOLING, Planned, model_inputs
from .wrapping import Method, wrap_flash


def install(attention: type[FlashAttention2]) -> None:
    wrap_flash(attention.stock_name("{}ForCausalLM"), "forward", functools.partial(_language_model, attention))
    wrap_flash(attention.stock_name("{}ForSequenceClassification"), "forward", _sequence_classifier)


def _sequence_classifier(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    return stock(**kwargs, **{POOLING: True})


def _language_model(
    attention: type[FlashAttention2], model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]
) -> Any:
    if kwargs.get("labels") is not None:
        plan = make_plan(model.config, attention.window_of(model.config), model_inputs(kwargs), kwargs)
        kwargs[PLANNED] = Planned(plan, kwargs.get("attention_mask"), kwargs.get("position_ids"))
        if plan.batch.documents is not None:
            _drop_loss_terms(plan.batch.documents, kwargs)
    elif isinstance(keep := kwargs.get("logits_to_keep"), int) and keep > 0:
        kwargs[KEEP] = keep
    return stock(**kwargs)


def dropped_terms(documents: Tensor) -> Tensor:
    """`(rows, columns)`: the predictions made at padding, and those whose target is a token of another document."""
    following = F.pad(documents[:, 1:], (0, 1), value=-1)
    return (documents < 0) | ((following >= 0) & (following != documents))


def _drop_loss_terms(documents: Tensor, kwargs: dict[str, Any]) -> None:
    """Edit copies of the labels, so that the rule holds under any `loss_function`."""
    ignored = kwargs.get("ignore_index", -100)
    labels, targets = kwargs["labels"], kwargs.get("shift_labels")
    dropped = upload(dropped_terms(documents), (labels if targets is None else targets).device)
    if targets is not None:
        dropped = kept_columns(dropped[..., None], kwargs.get("logits_to_keep", 0))
        _check_labels("shift_labels", targets, dropped.shape[:-1], targets.numel() == dropped.numel())
        targets = kwargs["shift_labels"] = targets.masked_fill(dropped.reshape(targets.shape), ignored)
    else:
        _check_labels("labels", labels, dropped.shape, labels.shape == dropped.shape)
        kwargs["labels"] = labels.masked_fill(F.pad(dropped[:, :-1], (1, 0)), ignored)
        targets = kwargs["labels"][:, 1:]
    if kwargs.get("num_items_in_batch") is None:
        # The same mean as stock's, but 0 and not NaN where no term is left.
        kwargs["num_items_in_batch"] = (targets != ignored).sum().clamp(min=1)


def _check_labels(name: str, labels: Tensor, shape: torch.Size, fits: bool) -> None:
    if not fits:
        raise ValueError(f"{name} has shape {tuple(labels.shape)}, but the predictions have shape {tuple(shape)}.")
