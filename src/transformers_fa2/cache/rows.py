"""How many tokens each row of a cache holds, and in which columns of the padded text they stand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .block_table import Counts, Flags


def up_to_the_last(real: Flags) -> Flags:
    """True in each row up to its last real column."""
    return real[:, ::-1].cumsum(1)[:, ::-1] > 0


@dataclass(frozen=True)
class Rows:
    lengths: Counts  # real tokens
    first: Counts  # (layer groups, rows): the oldest token that is still held, since a window lets go of the others
    padded: Flags  # (rows, some columns), True at real tokens. All later columns are real, so decoding adds nothing.
    columns: int = 0

    @classmethod
    def empty(cls, count: int, groups: int) -> Self:
        return cls(
            np.zeros(count, dtype=np.int64), np.zeros((groups, count), dtype=np.int64), np.zeros((count, 0), dtype=bool)
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def real(self) -> Flags:
        """`(rows, columns)`."""
        return np.pad(self.padded, ((0, 0), (0, self.columns - self.padded.shape[1])), constant_values=True)

    def with_columns(self, real: Flags) -> Self:
        """The lengths stay as they are, and follow as the tokens are written."""
        padded = self.padded if np.count_nonzero(real) == real.size else np.concatenate((self.real(), real), axis=1)
        return type(self)(self.lengths, self.first, padded, self.columns + real.shape[1])

    def cropped(self, columns: int) -> Self:
        padded = self.padded[:, :columns]
        lengths = padded.sum(1) + columns - padded.shape[1]
        return replace(
            self, lengths=lengths, first=np.where(lengths > 0, self.first, 0), padded=padded, columns=columns
        )

    def select(self, rows: Counts) -> Self:
        return replace(self, lengths=self.lengths[rows], first=self.first[:, rows], padded=self.padded[rows])

    def holds_windows(self, windows_left: Sequence[int]) -> bool:
        """Whether each group still has the earlier tokens that a row's next one sees. -1 asks for all of them."""
        left = np.array(windows_left)[:, None]
        return not (self.first > np.where(left < 0, 0, np.maximum(self.lengths - left, 0))).any()
