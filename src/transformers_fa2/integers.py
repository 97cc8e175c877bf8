"""Integer arithmetic for sizes and grids. Triton's own helpers are not used, since it may not be installed."""

from typing import TypeVar

import numpy as np

Integers = TypeVar("Integers", int, np.ndarray)


def cdiv(dividend: Integers, divisor: int) -> Integers:
    """Divide, and round up."""
    return -(-dividend // divisor)


def next_power_of_two(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()
