"""Constant matrices. Indexing, broadcasting, sums and design matrices are all products with one, so they compose."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hbcore._native.hierarchy.vector_math import LINE, Code

_INTERLEAVED = 32  # rows of a sparse matrix
_SHORTEST_RUN = 16
_FEW_ENTRIES = 48  # which are not worth arranging
_MANY_ENTRIES = 512


class Native(NamedTuple):
    """A matrix as a machine takes it. A dense one has only `values`, with its longer axis contiguous and padded.

    In a run of entries the row, the column or both rise by one. `runs` holds each one's first row and column, its
    length and those two steps. Their values follow those of the single entries.
    """

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    values: np.ndarray | None = None
    runs: np.ndarray | None = None


def _aligned(values: np.ndarray) -> np.ndarray:
    """On a cache line, if it is long enough for that to matter."""
    if len(values) < _MANY_ENTRIES:
        return values
    room = np.empty(len(values) + LINE)
    aligned = room[-room.ctypes.data // 8 % LINE :][: len(values)]
    aligned[:] = values
    return aligned


def _runs(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The long runs, and which entries are in them."""
    down, across = rows[1:] - rows[:-1], columns[1:] - columns[:-1]
    kinds = np.where((down | across) == 1, 2 * down + across, 0)
    edges = np.concatenate([[0], np.flatnonzero(kinds[1:] != kinds[:-1]) + 1, [len(kinds)]])
    long = np.flatnonzero((edges[1:] - edges[:-1] >= _SHORTEST_RUN - 1) & (kinds[edges[:-1]] > 0))
    firsts, ends = edges[long], edges[long + 1] + 1
    firsts[1:] = np.maximum(firsts[1:], ends[:-1])  # a corner belongs to the earlier run
    marks = np.zeros(len(rows) + 1, np.intp)
    marks[firsts] += 1
    marks[ends] -= 1
    runs = np.array([rows[firsts], columns[firsts], ends - firsts, down[firsts], across[firsts]], np.intc)
    return runs.T.copy(), marks.cumsum()[:-1] > 0


def join(left: np.ndarray, right: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of places (i, j) with left[i] == right[j]."""
    counts = np.bincount(right, minlength=n_keys)
    matches = counts[left]
    i = np.repeat(np.arange(len(left)), matches)
    shift = np.cumsum(counts)[left] - np.cumsum(matches)
    return i, np.argsort(right, kind="stable")[np.arange(len(i)) + shift[i]]


class Matrix:
    """In coordinates, whose repeats add up. No `rows` means one entry in each row, and no `values` means ones."""

    def __init__(
        self, shape: tuple[int, int], rows: np.ndarray | None, columns: np.ndarray, values: np.ndarray | None = None
    ) -> None:
        n, m = self.shape = shape
        if rows is not None and n * m < len(columns):
            sums = np.bincount(rows * m + columns, values, n * m)
            (rows, columns), values = np.divmod(np.arange(n * m), m), sums.astype(float)
        if rows is not None and values is not None and not values.all():
            kept = np.flatnonzero(values)
            rows, columns, values = rows[kept], columns[kept], values[kept]
        self.is_gather = rows is None and values is None
        self.rows = np.arange(n) if rows is None else rows
        self.columns, self._values = columns, values
        self._dense: list[np.ndarray] = []  # once made; the transpose has the same, which spares the cache

    @property
    def values(self) -> np.ndarray:
        return np.ones(len(self.columns)) if self._values is None else self._values

    @cached_property
    def row_sums(self) -> np.ndarray:
        return np.bincount(self.rows, self._values, self.shape[0]).astype(float)

    @cached_property
    def transposed(self) -> "Matrix":
        turned = Matrix((self.shape[1], self.shape[0]), self.columns, self.rows, self._values)
        turned._dense = self._dense if self.shape[0] != self.shape[1] else []
        return turned

    def apply(self, x: np.ndarray) -> np.ndarray:
        picked = x[self.columns]
        if self.is_gather:
            return picked
        return np.bincount(self.rows, picked if self._values is None else picked * self._values, self.shape[0])

    def scaled(self, by_column: np.ndarray) -> "Matrix":
        return Matrix(self.shape, self.rows, self.columns, self.values * by_column[self.columns])

    def after(self, inner: "Matrix") -> "Matrix | None":
        """The product, if it takes no more work than its two factors."""
        shape = self.shape[0], inner.shape[1]
        if inner.is_gather:
            return Matrix(shape, None if self.is_gather else self.rows, inner.columns[self.columns], self._values)
        if shape[0] > 1:
            return None
        weights = inner.transposed.apply(np.bincount(self.columns, self._values, self.shape[1]))
        return Matrix(shape, np.zeros(shape[1], np.intp), np.arange(shape[1]), weights.astype(float))

    def repeated(self, count: int) -> "Matrix":
        """The block-diagonal matrix with so many copies."""
        (n, m), copy = self.shape, np.arange(count)[:, None]
        rows = None if self.is_gather else (self.rows + n * copy).ravel()
        values = None if self._values is None else np.tile(self._values, count)
        return Matrix((count * n, count * m), rows, (self.columns + m * copy).ravel(), values)

    @property
    def is_dense(self) -> bool:
        n, m = self.shape
        return not self.is_gather and n * m <= (16 if n == 1 else 5) * len(self.columns)

    @cached_property
    def native(self) -> tuple[Code, Native]:
        """The operation that multiplies by this matrix, and the matrix as it needs it."""
        (n, m), rows, columns = self.shape, self.rows, self.columns
        if self.is_dense:
            if not self._dense:
                width = -(-max(n, m) // LINE) * LINE
                places = rows * width + columns if n <= m else columns * width + rows
                self._dense.append(_aligned(np.bincount(places, self.values, min(n, m) * width)))
            return Code.DENSE, Native(values=self._dense[0])
        if len(columns) <= _FEW_ENTRIES:
            if self.is_gather:
                return Code.GATHER, Native(columns=columns.astype(np.intc))
            return Code.SPARSE, Native(rows.astype(np.intc), columns.astype(np.intc), self.values)
        runs, in_run = _runs(rows, columns)
        rows, columns = rows[~in_run], columns[~in_run]
        if self.is_gather:
            if 2 * len(rows) > n:
                return Code.GATHER, Native(columns=self.columns.astype(np.intc))
            return Code.GATHER, Native(rows.astype(np.intc), columns.astype(np.intc), runs=runs)
        places, index = np.unique(rows * m + columns, return_inverse=True)
        (rows, columns), values = np.divmod(places, m), np.bincount(index, self.values[~in_run])
        turns = np.arange(len(rows)) - np.searchsorted(rows, rows)  # a few rows at a time take turns
        order = np.argsort(rows // _INTERLEAVED * len(rows) + turns, kind="stable")
        values = np.concatenate([values[order], self.values[in_run]])
        return Code.SPARSE, Native(rows[order].astype(np.intc), columns[order].astype(np.intc), values, runs)
