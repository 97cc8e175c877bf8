"""Copy pages inside the pools of many layers, for rows that shared a page and now write to it."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..availability import inference_obstacle
from ..host_copy import upload


def addresses_of(pages: Tensor) -> tuple[int, int]:
    """Where a pool's keys start, and where its values do."""
    start = pages.data_ptr()
    return start, start + pages.nbytes // 2


def copy_pages(pools: list[Tensor], sources: np.ndarray, targets: np.ndarray, backend: str) -> None:
    """Each pool is contiguous and `(2, capacity, ...)`. No page is both a source and a target."""
    by_layout: defaultdict[tuple[torch.device, int], list[Tensor]] = defaultdict(list)
    for pages in pools:
        by_layout[pages.device, pages.stride(1) * pages.itemsize].append(pages)
    for (device, page_bytes), alike in by_layout.items():
        starts = [start for pages in alike for start in addresses_of(pages)]
        table = upload(torch.from_numpy(np.concatenate((sources, targets, starts))), device)
        if inference_obstacle(backend, device, torch.float16, 0) is None:
            from ...kernels.page_copy import copy_pages_at

            copy_pages_at(table, len(sources), page_bytes)
        else:
            source_pages, target_pages = table[: 2 * len(sources)].chunk(2)
            for pages in alike:
                pages.index_copy_(1, target_pages, pages.index_select(1, source_pages))
