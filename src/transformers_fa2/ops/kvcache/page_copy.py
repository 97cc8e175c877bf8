"""Copy pages inside the pools of many layers, for rows that shared a page and now write to it."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..availability import inference_obstacle
from ..host_copy import upload


def copy_pages(pools: list[Tensor], sources: np.ndarray, targets: np.ndarray, backend: str) -> None:
    """Each pool is contiguous and `(2, capacity, ...)`. No page is both a source and a target."""
    by_layout: defaultdict[tuple[torch.device, int, int], list[Tensor]] = defaultdict(list)
    for pages in pools:
        by_layout[pages.device, pages.shape[1], pages.stride(1) * pages.itemsize].append(pages)
    for (device, capacity, page_bytes), alike in by_layout.items():
        starts = [pages.data_ptr() + part * capacity * page_bytes for pages in alike for part in range(2)]
        table = upload(torch.from_numpy(np.concatenate((sources, targets, starts))), device)
        if inference_obstacle(backend, device, torch.float16, 0) is None:
            from ...kernels.page_copy import copy_pages_at

            copy_pages_at(table, len(sources), page_bytes)
        else:
            source_pages, target_pages = table[: 2 * len(sources)].chunk(2)
            for pages in alike:
                pages.index_copy_(1, target_pages, pages.index_select(1, source_pages))
