"""The covariance of sparse fixed effects, which is never held whole.

Variances come from the selected inverse of Henderson's equations, and whatever is off its pattern from solves.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, combinations_with_replacement
from typing import Any, Self

import numpy as np
from scipy import sparse

from hbcore._native.mme.gram import Gram
from hbcore._runtime import require_memory
from hbcore.formula.sparse import Matrix
from hbcore.mixed.form.solvers import expand_blocks
from hbcore.mixed.form.standard import StandardForm

_FEW_ROWS = 8  # for which solving costs less than a selected inverse
_FEW_ENTRIES = 12  # in a row whose pairs are looked up
_BATCH_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class SparseCovariance:
    """`variance` times inv(C). `factored` makes a new `Inverse` of C, so that no factor is kept."""

    form: StandardForm
    factored: Callable[[], Any]
    variance: float = 1.0
    _cache: dict[str, np.ndarray] = field(default_factory=dict)  # shared by multiples of one covariance

    __array_ufunc__ = None  # so that a NumPy number defers to __rmul__

    def __rmul__(self, factor: float) -> Self:
        return replace(self, variance=factor * self.variance)

    def diagonal(self) -> np.ndarray:
        if "diagonal" not in self._cache:
            self._cache["diagonal"] = self._quadratic_forms(self._over_equations(self.form.fixed.to_user))
        return self.variance * self._cache["diagonal"]

    def variances_of(self, L: Matrix) -> np.ndarray:
        return self.error_variances(self._over_equations(sparse.csr_array(L) @ self.form.fixed.to_user))

    def error_variances(self, rows: Matrix) -> np.ndarray:
        """For sparse rows over all the equations, those of the random effects included."""
        return self.variance * self._quadratic_forms(rows)

    def covariance_of(self, L: Matrix) -> np.ndarray:
        count = L.shape[0]
        require_memory(16 * count**2, f"the covariance matrix of {count:,} estimates", "use se, or contrast()")
        rows, found = self._over_equations(sparse.csr_array(L) @ self.form.fixed.to_user), np.empty((count, count))
        for part, solved in _solutions(self.factored(), rows):
            found[part] = self.variance * (rows @ solved.T).T
        return found

    def multiplier(self) -> Callable[[np.ndarray], np.ndarray]:
        """The product with a vector, as a function that keeps the factor."""
        inverse, to_user, fixed = self.factored(), self.form.fixed.to_user, self.form.fixed_equations

        def multiply(vector: np.ndarray) -> np.ndarray:
            side = np.r_[np.zeros(fixed.start), vector @ to_user]
            return self.variance * (to_user @ inverse.solve(side[None])[0, fixed])

        return multiply

    def _over_equations(self, rows: Matrix) -> Matrix:
        fixed = self.form.fixed_equations
        return sparse.csr_array((rows.data, rows.indices + fixed.start, rows.indptr), (rows.shape[0], fixed.stop))

    def _quadratic_forms(self, rows: Matrix) -> np.ndarray:
        """a' inv(C) a for each row a = [s d], where d is on the dense columns."""
        inverse, found = self.factored(), np.zeros(rows.shape[0])
        if len(found) <= _FEW_ROWS:
            for part, solved in _solutions(inverse, rows):
                found[part] = (rows[part] * solved).sum(axis=1)
            return found
        first = rows.shape[1] - self.form.fixed.dense.shape[1]
        s, d = rows[:, :first], rows[:, first:].toarray()
        with_dense = inverse.solve(np.eye(d.shape[1], rows.shape[1], k=first)).T
        found += np.einsum("ij,ij->i", 2 * (s @ with_dense[:first]) + d @ with_dense[first:], d)
        selected = inverse.selected()
        diagonal = np.concatenate([selected.part(f, f).diagonal(0, 1, 2).ravel() for f in range(selected.n_factors)])
        s.eliminate_zeros()
        own = _on_pattern(s, selected, diagonal)
        if (left := np.isnan(own) & ~np.isnan(s @ np.ones(first))).any():
            own[left] = _by_solving(s[left], self.factored(), diagonal, rows.shape[1])
        return np.maximum(found + own, 0)


def _solutions(inverse: Any, rows: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
    step = max(_BATCH_VALUES // rows.shape[1], 1)
    for start in range(0, rows.shape[0], step):
        yield (part := slice(start, start + step)), inverse.solve(rows[part].toarray())


def _on_pattern(rows: Matrix, selected: Gram, diagonal: np.ndarray) -> np.ndarray:
    """NaN for a row that is long, or has two levels that never met in the data."""
    rows.sort_indices()
    counts, found = np.diff(rows.indptr), rows.power(2) @ diagonal
    found[counts > _FEW_ENTRIES] = np.nan
    counts[counts > _FEW_ENTRIES] = 0
    if counts.max() > 1:
        upper = _upper_blocks(selected)
        for a, b in combinations(range(counts.max()), 2):
            first = rows.indptr[:-1][counts > b]
            entries = upper[rows.indices[first + a], rows.indices[first + b]]
            found[counts > b] += 2 * rows.data[first + a] * rows.data[first + b] * np.where(entries, entries, np.nan)
    return found


def _upper_blocks(gram: Gram) -> Matrix:
    """Among the factors, random and flat. No entry on the pattern is exactly zero."""
    blocks: list[list[Any]] = [[None] * gram.n_factors for _ in range(gram.n_factors)]
    for f, g in combinations_with_replacement(range(gram.n_factors), 2):
        m = gram.shapes[g][0]
        pattern = gram.patterns[f, g] if f < g else (np.arange(m + 1), np.arange(m))
        blocks[f][g] = expand_blocks(gram.part(f, g) + 1e-300, pattern, m)
        if f == g and (f, f) in gram.patterns:
            blocks[f][g] = blocks[f][g] + expand_blocks(gram.part(f, f, True) + 1e-300, gram.patterns[f, f], m)
    upper = sparse.block_array(blocks, format="csr")
    upper.sum_duplicates()
    return upper


def _by_solving(rows: Matrix, inverse: Any, diagonal: np.ndarray, size: int) -> np.ndarray:
    """Each row is split into its rarest entry and the rest, h. Rows with the same h share one solve.

    So the means of a factor's levels, each averaged over another factor, take one solve in all.
    """
    count, starts = rows.shape[0], rows.indptr[:-1]
    ranks = np.bincount(rows.indices)[rows.indices].astype(np.int64) * rows.nnz + np.arange(rows.nnz)
    rarest = np.minimum.reduceat(ranks, starts) % rows.nnz
    columns, values = rows.indices[rarest], rows.data[rarest]
    rest = sparse.csr_array((rows.data.copy(), rows.indices, rows.indptr), (count, size))
    rest.data[rarest] = 0
    digests = rest @ np.random.default_rng(0).normal(size=(size, 2)) @ np.array([1, 1j])
    _, firsts, which = np.unique(digests, return_index=True, return_inverse=True)
    found, distinct = values**2 * diagonal[columns], rest[firsts]
    for part, solved in _solutions(inverse, distinct):
        own = np.flatnonzero((part.start <= which) & (which < part.stop))
        place = which[own] - part.start
        found[own] += 2 * values[own] * solved[place, columns[own]] + (distinct[part] * solved).sum(axis=1)[place]
    return found


class Inverse:
    """Of the equations, by their factor. `selected` uses that up."""

    def __init__(self, solver: Any, run: Callable[[Callable[[], Any]], Any]) -> None:
        self._solver, self._run = solver, run
        run(solver.factor)

    def solve(self, sides: np.ndarray) -> np.ndarray:
        return self._run(lambda: self._solver.solve(sides))

    def selected(self) -> Gram:
        return self._run(self._solver.invert)
