"""How far quantization moves a language model's predictions."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import spec_of

# Logits are made for this many tokens at a time.
CHUNK_TOKENS = 256


@torch.no_grad()
def last_states(model: Any, batches: Iterable[Tensor]) -> list[Tensor]:
    """What the head reads at each token that has a next one. The head stays unquantized, so these stand for logits."""
    states = (model.base_model(input_ids=batch.to(model.device), use_cache=False)[0] for batch in batches)
    return [batch[:, :-1].flatten(0, 1).cpu() for batch in states]


@torch.no_grad()
def compare(model: Any, batches: list[Tensor], before: list[Tensor], after: list[Tensor]) -> list[dict[str, Any]]:
    """Each model's perplexity, and its mean KL divergence from the unquantized one, in nats."""
    targets, head = torch.cat([batch[:, 1:].flatten() for batch in batches]), model.get_output_embeddings()
    spec = spec_of(model)
    assert spec is not None
    sums = torch.zeros(2, 2, dtype=torch.float64)
    for tokens, *states in zip(
        *(it.split(CHUNK_TOKENS) for it in (targets, *map(torch.cat, (before, after)))), strict=True
    ):
        logits = (spec.finish_logits(model.config, head(part.to(model.device))) for part in states)
        predictions = [part.float().log_softmax(-1) for part in logits]
        for row, predicted in zip(sums, predictions, strict=True):
            row[0] += F.nll_loss(predicted, tokens.to(model.device), reduction="sum").item()
            row[1] += F.kl_div(predicted, predictions[0], reduction="sum", log_target=True).item()
    losses, divergences = (sums / len(targets)).unbind(1)
    return [
        {
            "model": name,
            "tokens": len(targets),
            "perplexity": loss.exp().item(),
            "change, %": 100 * (loss - losses[0]).expm1().item(),
            "KL divergence": divergence.item(),
        }
        for name, loss, divergence in zip(("before", "after"), losses, divergences, strict=True)
    ]
