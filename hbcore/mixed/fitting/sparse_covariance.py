"""The covariance of sparse fixed effects, which is never held whole.

Variances come from the selected inverse of Henderson's equations, and whatever is off its pattern from solves.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, combinations_with_replacement
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.linalg.pcg import N_LANES
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.iterative import TOLERANCE, IterativeLayout
from hbcore._native.mme.solver import Solver
from hbcore._runtime import require_memory
from hbcore.formula.sparse import Matrix
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.equations.probes import converged, sample_variances, signs_of
from hbcore.mixed.form.contrasts import covariance_of, variances_of
from hbcore.mixed.form.solvers import expand_blocks
from hbcore.mixed.form.standard import StandardForm

if TYPE_CHECKING:
    from hbcore.mixed.fitting.information import Information

_FEW_ROWS = 8  # for which solving costs less than a selected inverse
_FEW_ROWS_TO_ITERATE = 64  # or than random probes
_ROUGH_BATCHES = 4
_FEW_ENTRIES = 12  # in a row whose pairs are looked up
_BATCH_VALUES = 2**21
_RIDGE = 1e-13  # added to each row's weight, which under separation may be nothing


class Reweighting(NamedTuple):
    """What an objective has changed of the form's Gram."""

    values: np.ndarray
    precisions: dict[int, Any]  # of the factors whose levels have weights, or whose Precision has parameters

    @classmethod
    def of(cls, objective: MixedObjective) -> Self:
        gram = objective.cross_products()
        own: dict[int, Any] = {f: x.copy() for f, x in enumerate(gram.relations) if isinstance(x, np.ndarray)}
        own |= {f: (x[0].copy(), x[1]) for f, x in enumerate(gram.relations) if isinstance(x, tuple) and len(x) == 2}
        return cls(gram.array.copy(), own | gram.varying_relations())


class Inverse:
    """Of the equations, by their factor or by conjugate gradients. `selected` uses up the first."""

    def __init__(self, form: StandardForm, roots: list[np.ndarray], weights: Reweighting | None) -> None:
        gram = None
        if weights is not None:
            own = {f: (*x, part) if (part := form.gram.precision(f)) else x for f, x in weights.precisions.items()}
            gram = form.gram.copy([own.get(f, each) for f, each in enumerate(form.gram.relations)])
            gram.array[:] = weights.values + _RIDGE * gram.array
        self._form, self._solver = form, Solver(form.layout, roots, gram)
        self.is_iterative = isinstance(form.layout, IterativeLayout)
        if self.is_iterative:
            self._solver.equations.use_probes(N_LANES, TOLERANCE)
        self._run(self._solver.factor)

    def _run(self, job: Callable[[], Any]) -> Any:
        return run_job(job, self._solver.cancel, self._form.layout.cost)

    def solve(self, sides: np.ndarray) -> np.ndarray:
        return self._run(lambda: self._solver.solve(sides))

    def with_dense(self) -> np.ndarray:
        """The columns of the dense fixed effects."""
        size, count = self._form.gram.size, self._form.n_dense
        return self.solve(np.eye(count, size, k=size - count)).T

    def selected(self) -> Gram:
        return self._run(self._solver.invert)

    def sampled(self, rows: Matrix, through_dense: np.ndarray, is_rough: bool) -> np.ndarray:
        """By random probes: a' inv(C) a for rows over the flat factors, of which the dense ones cause `through_dense`.

        A rough one is of the preconditioner alone. It is smooth in the variances, so that it can be differenced.
        """
        layout: Any = self._form.layout
        system, rows = self._solver.equations.system, rows[:, layout.order]
        if not is_rough:
            widths = np.ones(system.size, int) if np.diff(rows.indptr).max() == 1 else None
            return through_dense + self._run(lambda: sample_variances(system, layout.lower, rows, widths))[0]
        octets = np.random.default_rng(0).integers(256, size=(_ROUGH_BATCHES, system.size), dtype=np.uint8)
        squares = (np.square(rows @ converged(system.approximate_draws(signs_of(own)))) for own in octets)
        return through_dense + self._run(lambda: sum(each.mean(axis=1) for each in squares)) / _ROUGH_BATCHES


@dataclass(frozen=True, eq=False)
class SparseCovariance:
    """`variance` times inv(C). It keeps no factor, but what is needed to make one."""

    form: StandardForm
    roots: list[np.ndarray]
    weights: Reweighting | None
    variance: float = 1.0
    is_aside: bool = False  # whether it is a step away from the estimate, for a derivative
    own_inverse: Callable[[], Any] | None = None  # if the estimate has another way to one
    _cache: dict[str, Any] = field(default_factory=dict)  # shared by multiples of one covariance

    __array_ufunc__ = None  # so that a NumPy number defers to __rmul__

    def __rmul__(self, factor: float) -> Self:
        return replace(self, variance=factor * self.variance)

    def inverse(self) -> Inverse:
        return self.own_inverse() if self.own_inverse else Inverse(self.form, self.roots, self.weights)

    def diagonal(self) -> np.ndarray:
        if "diagonal" not in self._cache:
            self._cache["diagonal"] = self._quadratic_forms(self._over_equations(self.form.fixed.to_user))
        return self.variance * self._cache["diagonal"]

    def variances_of(self, L: Matrix) -> np.ndarray:
        """Those of the latest L are kept, as a table asks for them several times."""
        rows, found = self._cache.get("latest", (None, None))
        if rows is not L:
            found = self._quadratic_forms(self._over_equations(sparse.csr_array(L) @ self.form.fixed.to_user))
            self._cache["latest"] = L, found
        return self.variance * found

    def error_variances(self, rows: Matrix) -> np.ndarray:
        """For sparse rows over all the equations, those of the random effects included."""
        return self.variance * self._quadratic_forms(rows)

    def covariance_of(self, L: Matrix) -> np.ndarray:
        count = L.shape[0]
        require_memory(16 * count**2, f"the covariance matrix of {count:,} estimates", "use se, or contrast()")
        rows, found = self._over_equations(sparse.csr_array(L) @ self.form.fixed.to_user), np.empty((count, count))
        for part, solved in _solutions(self.inverse(), rows):
            found[part] = self.variance * (rows @ solved.T).T
        return found

    def multiplier(self) -> Callable[[np.ndarray], np.ndarray]:
        """The product with a vector, as a function that keeps the factor."""
        inverse, to_user, fixed = self.inverse(), self.form.fixed.to_user, self.form.fixed_equations

        def multiply(vector: np.ndarray) -> np.ndarray:
            side = np.r_[np.zeros(fixed.start), vector @ to_user]
            return self.variance * (to_user @ inverse.solve(side[None])[0, fixed])

        return multiply

    def _over_equations(self, rows: Matrix) -> Matrix:
        fixed = self.form.fixed_equations
        return sparse.csr_array((rows.data, rows.indices + fixed.start, rows.indptr), (rows.shape[0], fixed.stop))

    def _quadratic_forms(self, rows: Matrix) -> np.ndarray:
        """a' inv(C) a for each row a = [s d], where d is on the dense columns."""
        first = rows.shape[1] - self.form.n_dense
        s, d = rows[:, :first], rows[:, first:].toarray()
        s.eliminate_zeros()
        if self.form.is_absorbed and self.weights is None and len(d) > _FEW_ROWS and np.diff(s.indptr).max() <= 1:
            return (s.power(2) @ self.form.fixed.inverse_diagonal() + np.vecdot(d, d)) / self.form.n
        inverse, found = self.inverse(), np.zeros(rows.shape[0])
        if len(found) <= (_FEW_ROWS_TO_ITERATE if inverse.is_iterative else _FEW_ROWS):
            for part, solved in _solutions(inverse, rows):
                found[part] = (rows[part] * solved).sum(axis=1)
            return found
        with_dense = inverse.with_dense()
        found += np.einsum("ij,ij->i", 2 * (s @ with_dense[:first]) + d @ with_dense[first:], d)
        if inverse.is_iterative:
            across = s @ with_dense[:first]
            through_dense = np.einsum("ij,ji->i", across, np.linalg.solve(with_dense[first:], across.T))
            return found + inverse.sampled(s, through_dense, self.is_aside)
        selected = inverse.selected()
        diagonal = np.concatenate([selected.part(f, f).diagonal(0, 1, 2).ravel() for f in range(selected.n_factors)])
        own = _on_pattern(s, selected, diagonal)
        if (left := np.isnan(own) & ~np.isnan(s @ np.ones(first))).any():
            own[left] = _by_solving(s[left], self.inverse(), diagonal, rows.shape[1])
        return np.maximum(found + own, 0)


def _solutions(inverse: Inverse, rows: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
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


def _by_solving(rows: Matrix, inverse: Inverse, diagonal: np.ndarray, size: int) -> np.ndarray:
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


@dataclass(frozen=True, eq=False)
class LowRank:
    """axes middle axes'."""

    axes: np.ndarray
    middle: np.ndarray

    def diagonal(self) -> np.ndarray:
        return variances_of(self.axes, self.middle)

    def variances_of(self, L: Matrix) -> np.ndarray:
        return variances_of(L @ self.axes, self.middle)

    def covariance_of(self, L: Matrix) -> np.ndarray:
        return covariance_of(L @ self.axes, self.middle)

    def multiplier(self) -> Callable[[np.ndarray], np.ndarray]:
        return lambda vector: self.axes @ (self.middle @ (vector @ self.axes))


@dataclass(frozen=True, eq=False)
class Sum:
    """Of covariances, each with a weight."""

    parts: list[tuple[float, Any]]

    def diagonal(self) -> Any:
        return sum(weight * part.diagonal() for weight, part in self.parts)

    def variances_of(self, L: Matrix) -> Any:
        return sum(weight * part.variances_of(L) for weight, part in self.parts)

    def covariance_of(self, L: Matrix) -> Any:
        return sum(weight * part.covariance_of(L) for weight, part in self.parts)

    def multiplier(self) -> Callable[[np.ndarray], Any]:
        multipliers = [(weight, part.multiplier()) for weight, part in self.parts]
        return lambda vector: sum(weight * multiply(vector) for weight, multiply in multipliers)


@dataclass(frozen=True, eq=False)
class Corrected:
    """`base`, plus `plain` times a `factor` of `change` as a share of `plain`.

    The shares are those of the contrasts in question, as no root of the whole is at hand.
    """

    base: Any
    plain: SparseCovariance
    change: Sum
    factor: Callable[[np.ndarray], np.ndarray]

    def diagonal(self) -> np.ndarray:
        plain = self.plain.diagonal()
        return self.base.diagonal() + plain * self.factor(self.change.diagonal() / plain)

    def variances_of(self, L: Matrix) -> np.ndarray:
        plain = self.plain.variances_of(L)
        return self.base.variances_of(L) + plain * self.factor(self.change.variances_of(L) / (plain + 1e-300))

    def covariance_of(self, L: Matrix) -> np.ndarray:
        root = np.linalg.cholesky(self.plain.covariance_of(L))
        shares, axes = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, self.change.covariance_of(L)).T))
        return self.base.covariance_of(L) + covariance_of(root @ axes, np.diag(self.factor(shares)))

    def multiplier(self) -> Callable[[np.ndarray], np.ndarray]:
        """With the median share of the coefficients."""
        share = np.median(self.change.diagonal() / self.plain.diagonal(), keepdims=True)
        weight = (self.factor(share) / np.maximum(share, 1e-300)).item()
        return Sum([(1, self.base), (weight, self.change)]).multiplier()


def moves_of_fixed(working: SparseCovariance, information: "Information") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How the errors of the variances move the standard fixed effects.

    Also the regression of those on the dense ones, and the dense ones' covariance at the working weights.
    """
    form = working.form
    with_dense = working.inverse().with_dense()[form.fixed_equations]
    own = with_dense[form.p - form.n_dense :]
    slopes = np.linalg.solve(own, with_dense.T).T
    through = slopes @ information.parts_of_dense()[1]
    through[: form.p - form.n_dense] += information.errors_of(lambda at: at.flat)[:-1].T
    return through, slopes, own


def with_observed_information(working: SparseCovariance, information: "Information") -> Any:
    """A GLMM's covariance, from that at the working weights.

    The dense columns take theirs from the observed information, and the levels follow them by regression. The error
    of the variances adds to both.
    """
    form, dense = working.form, information.parts_of_dense()[0]
    through, slopes, own = moves_of_fixed(working, information)
    axes, middle = np.c_[slopes, through], block_diag(dense - own, np.eye(through.shape[1]))
    if not (np.isfinite(axes).all() and np.isfinite(middle).all()):
        return working
    return Sum([(1, working), (1, LowRank(form.fixed.to_user @ axes, middle))])
