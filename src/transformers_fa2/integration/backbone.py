"""The decoder's forward pass: embed, describe the batch once, gather the real tokens, run the stock layers, scatter."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..cache import FlashCache
from ..compat import CACHE, continuous_cache
from ..models import Backbone, FlashAttention2
from ..models.history import last_real_column
from ..models.plain import Obstacle, is_library_code, why_not_plain
from ..models.plan import PLAN, Plan, Sealed, empty_mask, make_plan, wants_weights
from ..models.settings import has_moving_frequencies, settings_of
from ..ops.attention.dispatch import MAX_TOKENS
from ..ops.host_copy import upload
from ..padding import Batch
from .cached import forward_over_pages
from .swapping import ensure_swapped
from .wrapping import Change, Method, wrap_flash

# Keywords from the heads.
FINISH = "fa2_finish"  # a function that edits the outputs for the head
KEEP = "fa2_keep"  # how many last columns are needed
PLANNED = "fa2_planned"  # a `Planned`
POOLING = "fa2_pooling"  # whether to fill the padding for pooling


def changes(attention: type[FlashAttention2]) -> Iterator[Change]:
    yield wrap_flash(attention.stock_name("{}Model"), "forward", functools.partial(_forward, attention))


@dataclass(frozen=True)
class Planned:
    """A plan that a head has made, with what it was made from: a hook may change that on the way to the decoder."""

    plan: Plan
    mask: Tensor | None
    positions: Tensor | None

    def fits(self, inputs: Tensor, kwargs: dict[str, Any]) -> bool:
        batch = self.plan.batch
        same = self.mask is kwargs.get("attention_mask") and self.positions is kwargs.get("position_ids")
        return same and (batch.rows, batch.columns) == inputs.shape[:2]


def model_inputs(kwargs: dict[str, Any]) -> Tensor:
    input_ids, inputs_embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("You must specify exactly one of input_ids or inputs_embeds")
    name, inputs, dimensions = ("inputs_embeds", inputs_embeds, 3) if input_ids is None else ("input_ids", input_ids, 2)
    assert inputs is not None
    if inputs.ndim != dimensions or inputs.shape[0] == 0 or inputs.shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(inputs.shape)}, but needs {dimensions} dimensions, none of them 0.")
    if inputs.shape[0] * inputs.shape[1] > MAX_TOKENS:
        raise ValueError(f"{name} has shape {tuple(inputs.shape)}, and the limit is {MAX_TOKENS:,} tokens a call.")
    return inputs


def why_rows(backbone: Backbone) -> str | Obstacle | None:
    """Why the layers of this model keep `(batch, length)`, or None if they can run on the real tokens alone."""
    keep_padding = settings_of(backbone).keep_padding
    if keep_padding is not None:
        return "keep_padding=True" if keep_padding else None
    if not is_library_code(type(backbone).forward):
        return f"{type(backbone).__name__} has a forward of its own"
    # The embedding always sees rows.
    modules = (entry for entry in backbone.named_modules() if entry[0].partition(".")[0] not in ("", "embed_tokens"))
    return why_not_plain(modules)


def _forward(attention: type[FlashAttention2], backbone: Backbone, stock: Method, kwargs: dict[str, Any]) -> Any:
    config, cache = backbone.config, kwargs.get(CACHE)
    if getattr(cache, "runner", None) is None:  # otherwise `generate` has already swapped the classes
        ensure_swapped(backbone, attention)
    pooling, planned, keep = kwargs.pop(POOLING, False), kwargs.pop(PLANNED, None), kwargs.pop(KEEP, 0)
    finish, inputs = kwargs.pop(FINISH, None), model_inputs(kwargs)
    if continuous_cache(kwargs) is not None:
        return stock(**kwargs | {"attention_mask": empty_mask(inputs)})
    return_dict = kwargs.pop("return_dict", None)

    def make() -> Plan:
        if planned is not None and planned.fits(inputs, kwargs):
            return planned.plan
        return make_plan(config, attention.window_of(config), inputs, kwargs)

    if not isinstance(cache, FlashCache):
        outputs = _run_stock(backbone, stock, kwargs, make(), pooling)
    else:
        run_stock = functools.partial(_run_stock, backbone, stock, kwargs, pooling=pooling)
        outputs = forward_over_pages(backbone, attention, inputs, kwargs, make, run_stock, None if pooling else keep)
    if finish is not None:
        finish(outputs)
    return outputs if (config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()


def _run_stock(backbone: Backbone, stock: Method, kwargs: dict[str, Any], plan: Plan, pooling: bool) -> ModelOutput:
    input_ids = kwargs.pop("input_ids", None)
    embeds = kwargs["inputs_embeds"] if input_ids is None else backbone.embed_tokens(input_ids)
    batch, need_weights = plan.batch, wants_weights(backbone.config, kwargs)
    if batch.indices is not None:
        if need_weights or _needs_rows(backbone, batch):
            embeds = batch.pad(batch.unpad(embeds))  # what a caller left at padding may not be finite
        else:
            plan = replace(plan, flat=True)
            embeds = batch.unpad(embeds)
            kwargs["position_ids"] = batch.unpad(_positions(batch, kwargs.get("position_ids"), embeds.device))
    mask = plan.layer_mask(kwargs.get("attention_mask"), embeds, need_weights)
    sealed = Sealed(plan)
    if mask is not kwargs.get("attention_mask") and not torch.compiler.is_compiling():
        setattr(mask, PLAN, sealed)

    outputs = stock(**kwargs | {"inputs_embeds": embeds, "attention_mask": mask, PLAN: sealed, "return_dict": True})
    plan.leave_history(outputs.get(CACHE) if kwargs.get(CACHE) is None else kwargs[CACHE])
    if batch.indices is not None:
        _restore_padding(outputs, plan, pooling)
    return outputs


@torch.compiler.disable
def _needs_rows(backbone: Backbone, batch: Batch) -> bool:
    config = backbone.config
    real, positions = batch.real_columns()[:, batch.past :], batch.column_positions()
    if not real.any():  # every layer must still run, or the other ranks of a sharded model would wait for ever
        return True
    if has_moving_frequencies(config):  # the highest position counts even where it is padding
        original = config.rope_parameters.get("original_max_position_embeddings", config.max_position_embeddings)
        if (
            positions.max() >= min(original, config.max_position_embeddings) - 1
            and positions.max() > positions[real].max()
        ):
            return True
    return why_rows(backbone) is not None


def _positions(batch: Batch, given: Tensor | None, device: torch.device) -> Tensor:
    if given is None:
        given = torch.arange(batch.past, batch.past + batch.columns, device=device)
    return given.expand(batch.rows, batch.columns)


def _restore_padding(outputs: ModelOutput, plan: Plan, pooling: bool) -> None:
    """Return to `(rows, columns)`, with zeros at padding."""
    batch, last = plan.batch, outputs["last_hidden_state"]

    def restore(states: Tensor) -> Tensor:
        return batch.pad(states if plan.flat else batch.unpad(states))

    restored = restore(last)
    if "hidden_states" in outputs:
        outputs["hidden_states"] = tuple(
            restored if states is last else None if states is None else restore(states)
            for states in outputs["hidden_states"]
        )
    if pooling:
        # The stock head picks its column by the config's pad id. Whichever padding it lands on holds the last token.
        real = upload(batch.real_columns()[:, batch.past :], restored.device)
        restored = restored.where(real[..., None], restored.take_along_dim(last_real_column(real)[..., None], dim=1))
    outputs["last_hidden_state"] = restored
