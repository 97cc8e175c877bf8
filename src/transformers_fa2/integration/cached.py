"""The decoder's forward pass over a `FlashCache`: by our own loop where the model is plain, else by the stock one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import ModelOutput

from ..cache import BlockManager
from ..cache.block_table import Flags
from ..compat import CACHE
from ..generation import ModelChanged, Runner
from ..models import Backbone, FlashAttention2
from ..models.paged import PagedAttention
from ..models.plan import Plan, wants_weights


@torch.compiler.disable
def forward_over_pages(
    backbone: Backbone,
    attention: type[FlashAttention2],
    inputs: Tensor,
    kwargs: dict[str, Any],
    make_plan: Callable[[], Plan],
    run_stock: Callable[[Plan], ModelOutput],
    keep: int | None,
) -> ModelOutput:
    """`keep` is how many last columns the caller needs, 0 for all. None asks for the stock forward."""
    cache, config = kwargs[CACHE], backbone.config
    block_manager, runner = cache.block_manager, cache.runner or Runner(backbone, attention, cache.block_manager)
    states = kwargs.get("output_hidden_states", config.output_hidden_states)
    wants_more = wants_weights(config, kwargs) or (states is not None and states is not False)
    needs_stock = keep is None or wants_more or torch.is_grad_enabled()
    is_decode_step = (
        not needs_stock
        and runner.trusts_steps
        and runner.has_prefilled
        and _is_one_more_column(block_manager, inputs, kwargs.get("attention_mask"))
    )
    if runner.watches_model:
        runner.watch_model(is_decode_step)
    is_fast = not (needs_stock or runner.route.why_not_chunked)

    if is_fast and is_decode_step:
        positions = kwargs.get("position_ids")
        if positions is None:
            positions = torch.full((1, 1), block_manager.rows.columns, device=inputs.device)
        try:
            with _appending(block_manager, np.ones((len(inputs), 1), dtype=bool), block_manager.window_left):
                hidden = runner.run_decode_step(inputs, positions)
        except ModelChanged:
            return forward_over_pages(backbone, attention, inputs, kwargs, make_plan, run_stock, keep)
        return BaseModelOutputWithPast(last_hidden_state=hidden, **{CACHE: cache})

    plan = make_plan()
    batch = plan.batch
    real = batch.real_columns()[:, batch.past :].numpy()
    with _appending(block_manager, real, plan.left):
        if is_fast and plan.reads_pages and plan.right == 0 and not batch.is_packed:
            hidden = runner.run_batch(batch, inputs, keep or 0)
            plan.leave_history(cache)
            return BaseModelOutputWithPast(last_hidden_state=hidden, **{CACHE: cache})
        paged = PagedAttention(
            block_manager, block_manager.advance(real.sum(1)), batch.offsets if batch.is_packed else None
        )
        return run_stock(replace(plan, paged=paged) if plan.reads_pages else plan)


def _is_one_more_column(block_manager: BlockManager, inputs: Tensor, mask: Tensor | None) -> bool:
    rows = len(block_manager.rows)
    return inputs.shape[:2] == (rows, 1) and (mask is None or mask.shape == (rows, block_manager.rows.columns + 1))


@contextlib.contextmanager
def _appending(block_manager: BlockManager, real: Flags, window_left: int) -> Iterator[None]:
    """Open a pass. If it fails, the cache is left as it was."""
    block_manager.open(real, window_left)
    try:
        yield
    except BaseException:
        block_manager.roll_back()
        raise
    if len(block_manager.unwritten) == len(
        block_manager.pools
    ):  # gradient checkpointing has kept the cache from the layers
        block_manager.roll_back()
    block_manager.unwritten.clear()
