"""The memory of a long prompt's cache, in a model whose layers differ in their windows."""

import torch

from ...compat import CACHE
from ..report import Row
from .geometries import build_model
from .timed_generation import cache_bytes

PROMPT_TOKENS, NEW_TOKENS = 32_000, 64


def cache_size(name: str, device: torch.device, dtype: torch.dtype) -> list[Row]:
    """The cache that `generate` returns, beside the keys and values that its layers still attend to."""
    model = build_model(name, device, dtype)
    input_ids = torch.randint(model.config.get_text_config().vocab_size, (1, PROMPT_TOKENS), device=device)
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        return_dict_in_generate=True,
    )
    held, needed = output[CACHE].nbytes, cache_bytes(model, output[CACHE].lengths)
    sizes = {"cache, GB": held / 1e9, "needed, GB": needed / 1e9, "cache / needed": held / needed}
    return [{"model": name, "in / out": f"{PROMPT_TOKENS} / {NEW_TOKENS}", **sizes}]
