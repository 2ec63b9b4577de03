"""Observations that a GLMM's likelihood cannot tell apart, as in a survey with a few categorical predictors.

One row with the sum of their weights stands for them all, so that a pass over the rows is as short as it can be.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from hbcore._native.base.codes import number_rows
from hbcore._native.mme.rows import Rows

_MOST_DISTINCT = 0.75  # of the observations; with more, merging would hardly repay its cost
_RESOLUTION = 2.0**-40  # of whitened columns, whose equal rows may differ by rounding
_WIDTH = 8  # columns that are compared at a time


@dataclass(frozen=True, eq=False)
class Replicates:
    codes: np.ndarray  # of each observation's set, which are numbered as they appear
    first: np.ndarray  # each set's first observation

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes, values)

    def pick(self, values: np.ndarray) -> np.ndarray:
        """Those of each set's first observation, in every layer of the values."""
        return values.reshape(-1, len(self.codes))[:, self.first].ravel()

    def rows_of(self, rows: Rows) -> Rows:
        return rows.take(self.pick(np.arange(rows.n, dtype=np.intc)))

    def split_by(self, columns: Iterable[np.ndarray]) -> "Replicates | None":
        """The smaller sets that are equal in these too. None if they are too many."""
        codes, first = self.codes, self.first
        for values in columns:
            codes, first = number_rows(np.column_stack([codes, values]).astype(float, "C", copy=False).view(np.uint8))
            if len(first) > _MOST_DISTINCT * len(codes):
                return None
        return Replicates(codes, first)


def alike_in_design(rows: Rows, n: int) -> Replicates | None:
    """The sets of observations with the same row of [Z X] in each layer, unless most are alone."""
    if type(rows) is Rows and any(len(pairs) > _MOST_DISTINCT * n for _, pairs in rows.patterns.values()):
        return None
    return Replicates(np.zeros(n, np.intc), np.zeros(1, np.intc)).split_by(_columns(rows, n))


def _columns(rows: Rows, n: int) -> Iterator[np.ndarray]:
    """X comes first, where a continuous covariate ends the search at once."""
    for codes, columns in reversed(rows.by_factor()):
        for layer in columns.reshape(rows.n // n, n, columns.shape[1]):
            for start in range(0, layer.shape[1], _WIDTH):
                yield np.rint(layer[:, start : start + _WIDTH] / _RESOLUTION) + 0.0  # the sum turns -0 into 0
        yield codes[:n]
