"""Sparse fixed effects. Each slot of X that runs over many columns becomes a flat factor of the equations.

The standard columns are [F D]. Those of F are the flat factors' own, with a weighted mean square of one. D is what is
left of the other columns after regression on F, whitened. So [F D]' W [F D] / n has two diagonal blocks: a sparse one
with a unit diagonal, and the identity.
"""

from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._native.base.codes import mark
from hbcore._native.linalg.sparse_system import SparseSystem
from hbcore._native.mme.rows import Rows
from hbcore.formula.sparse import Flat, Matrix, from_slots, to_slots
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.equations.whitening import REDUNDANT, ROUNDING, refuse_overflow, whiten

_ZERO = 1e-7  # an entry of a null vector, as a share of its largest, when the columns have a mean square of one
_PROBES = 3  # random vectors of the null space, to which an estimable contrast must be orthogonal

Vector = tuple[np.ndarray, np.ndarray]  # places, which increase, and values


class SparseFixed:
    """Offers what `Whitened` does, for a sparse X. As there, the later of two redundant columns is dropped."""

    def __init__(self, X: Matrix, weights: np.ndarray | None, has_intercept: bool, among: Any = True) -> None:
        """`among` is a mask of the columns that may be kept."""
        values, places = (np.ascontiguousarray(each.T) for each in to_slots(X))
        self._is_empty = np.ones(X.shape[1], bool)
        is_flat = places.min(axis=1) < places.max(axis=1)
        for own, present, varies in zip(places, values != 0, is_flat, strict=True):
            if varies:
                self._is_empty &= ~mark(own[present], 0, X.shape[1])
            elif present.any():
                self._is_empty[own[0]] = False
        self.kept, null_spaces = ~self._is_empty & among, [sparse.csc_array((X.shape[1], 0))]
        while True:
            basis = _Basis(values, places, is_flat, self.kept, weights, has_intercept)
            if not len(basis.redundant):
                break
            self.kept[basis.redundant] = False
            null_spaces.append(basis.null_space)
        null_space = sparse.hstack(null_spaces)
        mix = np.random.default_rng(0).normal(size=(null_space.shape[1], _PROBES))
        self._probes, self._probe_sizes = null_space @ mix, abs(null_space) @ abs(mix)
        if null_space.shape[1]:  # entries that should be zero hold rounding errors of the largest
            norms = np.sqrt(np.bincount(places.ravel(), np.square(values).ravel(), X.shape[1]))[:, None]
            self._probe_sizes += 1e-4 * (norms * self._probe_sizes).max(axis=0) / np.where(norms, norms, np.inf)
        self._basis, self.flat, self.dense = basis, basis.flat, basis.whitened.columns
        self.to_user, self.log_scale = basis.to_user()[self.kept], basis.log_scale
        self._whiten_dense = partial(whiten, basis.dense.T, weights, has_intercept)
        self.dense_places = basis.dense_places  # among X's columns
        self.lower, self.system = basis.lower, basis.system  # F'WF / n, and its factor
        self.log_determinant = basis.log_determinant  # of the same

    @cached_property
    def columns(self) -> Matrix:
        return sparse.hstack([self._basis.F, sparse.csr_array(self.dense)], format="csr")

    def unprojected(self) -> tuple[np.ndarray, np.ndarray]:
        """Whitened columns that span X's own dense ones, and the trait of each."""
        columns = self._whiten_dense().columns
        return columns, np.zeros(columns.shape[1], int)

    def predict(self, coefficients: np.ndarray) -> np.ndarray:
        own, others = np.split(coefficients, [self.lower.shape[0]])
        return self._basis.add_product(own, self.dense @ others)

    def regress(self, weighted: np.ndarray) -> np.ndarray:
        return self.solve(self.products(weighted) / len(weighted))

    def products(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([self._basis.products(values), self.dense.T @ values])

    def has_full_rank(self, rows: Matrix, has_intercept: bool) -> bool:
        """Whether the kept columns are independent in these rows of X."""
        return bool((SparseFixed(rows, None, has_intercept, self.kept).kept == self.kept).all())

    def solve(self, sides: np.ndarray) -> np.ndarray:
        m = self.lower.shape[0]
        return np.concatenate([self._basis.solve(sides[:m]), sides[m:]])

    def mean_square(self, coefficients: np.ndarray) -> float:
        own, others = np.split(coefficients, [self.lower.shape[0]])
        return float(own @ (2 * (self._basis.lower @ own) - own) + others @ others)

    def inverse_diagonal(self) -> np.ndarray:
        """Of F'WF / n."""
        system, every = self.system.copy(), np.arange(self.lower.shape[0])
        return run_job(lambda: system.invert(every, every), system.cancel, system.pattern.cost)

    def is_estimable(self, L: Matrix) -> np.ndarray:
        """For each row of L, which has a weight for every column, dropped or not."""
        sizes = abs(L)
        is_orthogonal = (np.abs(L @ self._probes) <= 1e-8 * (sizes @ self._probe_sizes)).all(axis=1)
        return is_orthogonal & (sizes @ self._is_empty.astype(float) == 0)


class StackedFixed:
    """The same for several traits or predictors. Each has a part, sparse or dense, on its own `rows`, whose columns it
    `boosts` so that X'WX is `n` times their mean products.

    The flat factors of all the traits come before the dense columns of all.
    """

    def __init__(self, parts: list[Any], rows: list[Any], n_rows: int, n: int, boosts: Any, scales: Any) -> None:
        self._parts, self._n_rows, self._n_values = list(zip(parts, rows, boosts, strict=True)), n_rows, n
        self.flat = [
            spread_over(each, n_rows, own, boost)._replace(owner=a)
            for a, (part, own, boost) in enumerate(self._parts)
            for each in part.flat
        ]
        self.dense = np.hstack([boost * self._padded(part.dense, own) for part, own, boost in self._parts])
        sizes = [part.to_user.shape[0] for part in parts]
        is_dense = [np.arange(size) >= size - part.dense.shape[1] for part, size in zip(parts, sizes, strict=True)]
        self.order = np.argsort(np.concatenate(is_dense), kind="stable")  # among the traits' own, one after another
        self.traits = np.arange(len(parts)).repeat(sizes)[self.order]
        blocks = [unit * part.to_user for part, unit in zip(parts, scales * boosts, strict=True)]
        self.to_user = sparse.block_diag(blocks, format="csr")[:, self.order]
        self.log_scale = sum(part.log_scale for part in parts) + float(np.log(scales * boosts) @ sizes)
        self.kept = np.concatenate([part.kept for part in parts])
        starts = accumulate((len(part.kept) for part in parts), initial=0)
        places = [part.dense_places if part.flat else np.flatnonzero(part.kept) for part in parts]
        self.dense_places = np.concatenate([start + own for start, own in zip(starts, places, strict=False)])

    def _padded(self, values: np.ndarray, rows: Any) -> np.ndarray:
        return _padded(values, self._n_rows, rows)

    @cached_property
    def system(self) -> SparseSystem:
        lower = sparse.block_diag([part.lower for part, *_ in self._parts if part.flat], format="coo")
        system = SparseSystem(lower.shape[0], lower.row, lower.col, lower.data)
        run_job(system.factor, system.cancel, system.pattern.cost)
        return system

    def solve(self, sides: np.ndarray) -> np.ndarray:
        found = [part.solve(sides[self.traits == a]) for a, (part, *_) in enumerate(self._parts)]
        return np.concatenate(found)[self.order]

    def unprojected(self) -> tuple[np.ndarray, np.ndarray]:
        blocks = [
            boost * self._padded(part.unprojected()[0] if part.flat else part.dense, own)
            for part, own, boost in self._parts
        ]
        return np.hstack(blocks), np.arange(len(blocks)).repeat([block.shape[1] for block in blocks])

    def predict(self, coefficients: np.ndarray) -> Any:
        """Summed over the traits."""
        return sum(
            boost * self._padded(part.predict(coefficients[self.traits == a]), own)
            for a, (part, own, boost) in enumerate(self._parts)
        )

    def regress(self, weighted: np.ndarray) -> np.ndarray:
        """For each trait, on its own rows."""
        found = [boost * len(part.dense) * part.regress(weighted[own]) for part, own, boost in self._parts]
        return np.concatenate(found)[self.order] / self._n_values

    def mean_square(self, coefficients: np.ndarray) -> float:
        return sum(part.mean_square(coefficients[self.traits == a]) for a, (part, *_) in enumerate(self._parts))


def _padded(values: np.ndarray, n_rows: int, rows: Any) -> np.ndarray:
    padded = np.zeros((n_rows, *values.shape[1:]), values.dtype)
    padded[rows] = values
    return padded


def spread_over(flat: Flat, n_rows: int, rows: Any, boost: float) -> Flat:
    """From a trait's own `rows` to all."""
    return flat._replace(codes=_padded(flat.codes, n_rows, rows), Z=boost * _padded(flat.Z, n_rows, rows))


class _Basis:
    """The standard columns for the `kept` ones of X, which serve unless some of those prove `redundant`.

    Columns are first centred, each by earlier ones, so that a covariate such as a calendar year costs no digits.
    """

    def __init__(
        self,
        values: np.ndarray,
        places: np.ndarray,
        is_flat: np.ndarray,
        kept: np.ndarray,
        weights: np.ndarray | None,
        has_intercept: bool,
    ) -> None:
        self._n, self._width, self._weights = values.shape[1], len(kept), weights
        is_dense = ~is_flat & kept[places[:, 0]]
        self.dense, self.dense_places = values[is_dense], places[is_dense, 0]
        self._shifts: list[tuple[np.ndarray, ...]] = []  # entries above the diagonal of the matrix that centres X
        self._scales = np.ones(len(kept))  # the root mean square of each centred column
        slots = [(places[s].astype(np.intp), values[s]) for s in np.flatnonzero(is_flat)]
        self._set_flat(slots if kept.all() else [(own, entries * kept[own]) for own, entries in slots])
        nulls = self._factor() + self._set_dense(has_intercept)
        vanished = kept.copy()  # by centring, as does a slope in a level with one row
        vanished[self._flat_places] = vanished[self.dense_places] = False
        nulls += [(place, np.ones(1)) for place in np.flatnonzero(vanished)[:, None]]
        self.redundant = _last_places(nulls)
        if nulls:
            own, entries = map(np.concatenate, zip(*nulls, strict=True))
            starts = np.cumsum([0, *(len(each) for each, _ in nulls)])
            self.null_space = self._uncentred(sparse.csc_array((entries, own, starts), (len(kept), len(nulls))))

    def _weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self._weights is None else (self._weights * values.T).T

    def _sums(self, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(places, values, self._width)

    def _set_flat(self, slots: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.flat: list[Flat] = []
        indicators, found, unscaled, shares = [], [np.empty(0, int)], [], [np.empty(0)]
        for places, values in slots:
            if is_indicator := ((values == 0) | (values == 1)).all():
                indicators.append((places, values))
            else:
                for other in indicators:
                    values = self._centre_within(places, values, *other)
            with np.errstate(over="ignore"):
                squares = self._sums(places, self._weighted(values if is_indicator else values * values))
            refuse_overflow(squares)
            if not len(used := np.flatnonzero(squares)):
                continue
            self._scales[used] = np.sqrt(squares[used] / self._n)
            level_of = np.zeros(self._width, np.int32)
            level_of[used] = np.arange(len(used))
            Z = self._scales.take(places)
            self.flat.append(Flat(level_of.take(places), len(used), np.divide(values, Z, Z)[:, None]))
            shares.append((squares if is_indicator else self._sums(places, self._weighted(values != 0)))[used])
            found.append(used)
            unscaled.append(values)
        self._flat_places, self._shares = np.concatenate(found), np.concatenate(shares)
        m, scales = len(self._flat_places), self._scales[self._flat_places]
        self._spans = [range(*ends) for ends in pairwise(accumulate(map(len, found[1:]), initial=0))]
        factors = [(each.codes, each.n_levels, own[:, None]) for each, own in zip(self.flat, unscaled, strict=True)]
        self._unscaled = Rows(factors, np.empty((self._n, 0)), len(factors))
        # A row has one column of each factor, so only different factors have products off the diagonal.
        # Those of unscaled indicators are exact, which keeps a zero pivot near zero.
        every = np.arange(m, dtype=np.int32)
        entries = [(np.ones(m), every, every)]
        if len(self.flat) > 1:
            gram = self._unscaled.cross_products(self._weights)
            for (f, g), (starts, met) in gram.patterns.items():
                own, counts, rows = every[self._spans[f]], np.diff(starts), met + self._spans[g].start
                sizes = self._n * scales.take(rows) * scales[own].repeat(counts)
                entries.append((gram.part(f, g).ravel() / sizes, rows, own.repeat(counts)))
        values, rows, places = map(np.concatenate, zip(*entries, strict=True))
        self.lower = sparse.coo_array((values, (rows, places)), (m, m))  # of F'WF / n
        if not values.all():
            self.lower.eliminate_zeros()

    @cached_property
    def F(self) -> Matrix:
        table, indices = (np.empty((self._n, len(self.flat)), kind) for kind in (float, np.int32))
        for f, (each, span) in enumerate(zip(self.flat, self._spans, strict=True)):
            table[:, f], indices[:, f] = each.Z[:, 0], each.codes + span.start
        return from_slots(table, indices, len(self._flat_places))

    def products(self, values: np.ndarray) -> np.ndarray:
        """F' values."""
        if values.ndim > 1:
            return self.F.T @ values
        return self._unscaled.products(values) / self._scales[self._flat_places]

    def add_product(self, coefficients: np.ndarray, total: np.ndarray) -> np.ndarray:
        """total += F coefficients."""
        if total.ndim > 1:
            total += self.F @ coefficients
        else:
            self._unscaled.add_product(coefficients / self._scales[self._flat_places], total)
        return total

    def _centre_within(
        self, places: np.ndarray, values: np.ndarray, other_places: np.ndarray, indicator: np.ndarray
    ) -> np.ndarray:
        """Take out the mean of each column that has the very rows of one of these earlier indicators."""
        present = values != 0
        partners = np.zeros(self._width, int)
        partners[places[present]] = other_places[present]
        counts, shared = self._sums(places, present), present * indicator * (other_places == partners[places])
        paired = (counts > 0) & (self._sums(places, shared) == counts)
        paired &= self._sums(other_places, indicator)[partners] == counts
        totals = self._sums(places, self._weighted(present))
        means = np.divide(self._sums(places, self._weighted(values)), totals, np.zeros(self._width), where=paired)
        self._shifts.append((partners[paired], np.flatnonzero(paired), -means[paired]))
        centred = values - present * means[places]
        varies = self._sums(places, np.abs(centred) > ROUNDING * np.abs(values)) > 0
        return centred * varies[places]

    def _factor(self) -> list[Vector]:
        """Factor F'WF / n, and return its null vectors."""
        places = self._flat_places
        entries = len(places), self.lower.row, self.lower.col, self.lower.data
        new_system = partial(SparseSystem, *entries, absorbed=max(self._spans, key=len, default=range(0)))
        # The rounding in a pivot grows with the rows that its null vector covers, over those of its own column.
        negligible = np.minimum(1e-10 + 1e-12 * self._n / self._shares, 1e-5)
        self.system = new_system()
        self.log_determinant = self._run(self.system.factor)
        if self.log_determinant is not None and (self.system.pivots() > negligible).all():
            return []
        self.system = new_system()
        found = self._run(lambda: self.system.null_space(negligible))
        return [_in_order(places[own], values) for _, own, values in found]

    def _run(self, job: Any) -> Any:
        return run_job(job, self.system.cancel, self.system.pattern.cost)

    def solve(self, sides: np.ndarray) -> np.ndarray:
        """With F'WF / n, for a vector or for each column."""
        return self.system.solve(np.atleast_2d(sides.T)).T.reshape(sides.shape)

    def _set_dense(self, has_intercept: bool) -> list[Vector]:
        """Whiten what F leaves of the dense columns, and return a null vector for each that adds nothing."""
        places, centres = self.dense_places, np.zeros(len(self.dense))
        if has_intercept:
            centres[1:] = self._weighted(self.dense[1:].T).mean(axis=0)
            self._shifts.append((0 * places[1:], places[1:], -centres[1:]))
        left = (self.dense - centres[:, None]).T
        with np.errstate(over="ignore"):
            spreads = np.sqrt(np.einsum("ij,ij->j", self._weighted(left), left) / self._n)
        self._scales[places] = np.where(spreads > ROUNDING * np.abs(centres), spreads, 1)
        self._slopes = np.zeros((len(self._flat_places), len(places)))
        for _ in range(min(len(self.flat), 2)):  # a second pass restores the digits that the normal equations lose
            for own, slopes in zip(left.T, self._slopes.T, strict=True):
                step = self.solve(self.products(self._weighted(own)) / self._n)
                slopes += step
                self.add_product(-step, own)
        negligible = np.maximum(REDUNDANT * spreads, ROUNDING * np.abs(centres))
        self.whitened = whitened = whiten(left, self._weights, False, floor=negligible)
        nulls = []
        for j in np.flatnonzero(~whitened.kept):
            own = np.eye(len(places))[j]
            if spreads[j] <= negligible[j]:  # a constant
                nulls.append((places[[j]], np.ones(1)))
                continue
            own[whitened.kept] = -whitened.to_user @ whitened.regress(self._weighted(left[:, j]))
            values = np.r_[-self._slopes @ own, own * self._scales[places]] / self._scales[places[j]]
            matters = np.abs(values) > 1e-10 * np.abs(values).max()
            nulls.append(_in_order(np.r_[self._flat_places, places][matters], values[matters]))
        return nulls

    def _uncentred(self, coefficients: Matrix) -> Matrix:
        """From coefficients of the centred and scaled columns to those of X."""
        every = np.arange(self._width)
        rows, columns, values = map(
            np.concatenate, zip((every, every, np.ones(self._width)), *self._shifts, strict=True)
        )
        return sparse.csr_array((values / self._scales[columns], (rows, columns)), (self._width,) * 2) @ coefficients

    def to_user(self) -> Matrix:
        """From the standard coefficients to those of all of X's columns."""
        m, triangle = len(self._flat_places), self.whitened.to_user
        places = np.r_[self._flat_places, self.dense_places]
        border = np.vstack([-self._slopes @ triangle, self._scales[self.dense_places, None] * triangle])
        standard = sparse.hstack([sparse.eye_array(len(places), m), sparse.csr_array(border)], format="csr")
        placed = sparse.csr_array((np.ones(len(places)), (places, np.arange(len(places)))), (self._width, len(places)))
        return self._uncentred(placed) @ standard

    @property
    def log_scale(self) -> float:
        return self.whitened.log_scale - float(np.log(self._scales[self._flat_places]).sum())


def _in_order(places: np.ndarray, values: np.ndarray) -> Vector:
    order = np.argsort(places)
    return places[order], values[order]


def _last_places(nulls: list[Vector]) -> np.ndarray:
    """The columns that earlier ones span: where the null vectors end, once elimination has made those ends distinct."""
    ending_at: dict[int, Vector] = {}
    for places, values in sorted(nulls, key=lambda vector: len(vector[0])):
        size = np.abs(values).max()
        while (matters := np.abs(values) > _ZERO * size).any():
            places, values = places[matters], values[matters]
            if (end := int(places[-1])) not in ending_at:
                ending_at[end] = places, values
                break
            other_places, others = ending_at[end]
            others = others * (-values[-1] / others[-1])
            places, where = np.unique(np.r_[places, other_places], return_inverse=True)
            values, size = np.bincount(where, np.r_[values, others]), max(size, np.abs(others).max())
    return np.fromiter(ending_at, int)
