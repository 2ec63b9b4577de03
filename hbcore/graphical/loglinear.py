"""Hierarchical log-linear models of contingency tables."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from hbcore._checks import as_real, listing
from hbcore._fits import LikelihoodFit
from hbcore._labels import by_name
from hbcore._native.graphical.projection import Margins
from hbcore._protected import protected
from hbcore._report import Report, Reportable
from hbcore._runtime import ConvergenceWarning, run_interruptibly, warn
from hbcore.formula.table import Table
from hbcore.graphical import independence, support
from hbcore.graphical.cases import Cases, as_levels, checked_counts, state_of
from hbcore.graphical.comparison import Test, search
from hbcore.graphical.em import check_effort, run_em
from hbcore.graphical.hyper_dirichlet import HyperDirichlet
from hbcore.graphical.structure import adjacency_of, maximal, named_edges, position

_PATIENT_SWEEPS = 30  # slower convergence suggests that some cells are heading for zero


def _is_array(data: Any) -> bool:
    return isinstance(data, list | tuple) or (isinstance(data, np.ndarray) and not data.dtype.names)


def _read_array(data: Any, variables: Sequence[Hashable] | None) -> tuple[np.ndarray, list[pd.Index]]:
    if np.ma.is_masked(data):
        raise ValueError("the table has masked cells; fill them with 0 and pass the mask as structural_zeros=")
    counts = checked_counts(data, "the table")
    names = range(counts.ndim) if variables is None else variables
    if not counts.ndim or len(set(names)) != counts.ndim or len(names) != counts.ndim:
        raise ValueError(f"variables must give a distinct name to each of the table's {counts.ndim} axes")
    return counts, list(map(as_levels, names, counts.shape))


def _read_margins(margins: Any, known: Iterable[Hashable]) -> list[list[Hashable]]:
    if hasattr(margins, "is_directed"):
        if margins.is_directed():
            raise ValueError("margins must be an undirected graph; see moral_graph()")
        margins = independence.cliques(margins)
    if isinstance(margins, str | Mapping) or not isinstance(margins, Iterable):
        raise TypeError("margins must be a list such as [['a', 'b'], ['c']] or ['a:b', 'c'], or a networkx graph")
    known, result = set(known), []
    for margin in margins:
        if isinstance(margin, str):
            margin = [margin] if margin in known else [name.strip() for name in margin.split(":")]
        result.append(list(margin) if isinstance(margin, Iterable) else [margin])
    return result or [[]]


class LogLinear(Reportable):
    """The model whose fitted table reproduces the given margins.

    `data` is an array of counts, whose axes `variables` may name, or a long table with a column of `counts` (None for
    one row a case). A long table is classified by `variables`, by default those in the margins; its rows may lack some.
    `structural_zeros` marks impossible cells: a boolean array, or a list of dicts from variables to levels.
    """

    def __init__(
        self,
        data: Any,
        margins: Any,
        counts: str | None = "Freq",
        *,
        variables: Sequence[Hashable] | None = None,
        structural_zeros: Any = None,
    ) -> None:
        self._rows: Cases | None = None
        self._partial: dict[tuple[int, ...], np.ndarray] = {}  # the counts of rows that have only these axes
        if _is_array(data):
            self.table, self._levels = _read_array(data, variables)
            named = _read_margins(margins, self.names)
        else:
            table = Table(data)
            named = _read_margins(margins, table.keys)
            if variables is None:
                order = {key: k for k, key in enumerate(table.keys)}
                variables = sorted(set().union(*named), key=lambda name: order.get(str(name), -1))
            self._tabulate(Cases.read(table, list(variables), counts, {}), table.index)
        self._restrict(named, structural_zeros)

    @classmethod
    def _of_cases(cls, rows: Cases, index: Any, margins: Sequence[Sequence[Hashable]], structural_zeros: Any) -> Self:
        model = cls.__new__(cls)
        model._tabulate(rows, index)
        model._restrict(margins, structural_zeros)
        return model

    def _restrict(self, margins: Sequence[Sequence[Hashable]], structural_zeros: Any) -> None:
        self._index = {name: axis for axis, name in enumerate(self.names)}
        self._margins = maximal([position(self._index, name) for name in margin] for margin in margins)
        self._possible = self._read_zeros(structural_zeros)
        self.table.flags.writeable = False

    def _tabulate(self, rows: Cases, index: Any) -> None:
        self._rows, self._row_index, self._partial = rows, index, {}
        self._levels, complete = rows.levels, rows.complete
        self.table = (rows if complete.all() else rows[complete]).tabulate(range(len(rows.levels)))
        partial = rows[~complete & (rows.weights > 0)]
        for seen in np.unique(partial.codes >= 0, axis=1).T:
            if axes := tuple(np.flatnonzero(seen).tolist()):
                self._partial[axes] = partial[(seen == (partial.codes >= 0).T).all(axis=1)].tabulate(axes)
        if not self._partial and not self.table.any():
            raise ValueError("the data has no observations")

    def _read_zeros(self, zeros: Any) -> np.ndarray:
        possible = np.ones(self.table.shape, bool)
        if zeros is None:
            return possible
        if isinstance(zeros, list | tuple) and all(isinstance(cell, Mapping) for cell in zeros):
            for cell in zeros:
                place: list[Any] = [slice(None)] * possible.ndim
                for name, label in cell.items():
                    axis = position(self._index, name)
                    place[axis] = state_of(self._levels[axis], label)
                possible[tuple(place)] = False
        elif (
            mask := np.asarray(by_name(zeros, "structural_zeros", *self._levels))
        ).dtype == bool and mask.shape == possible.shape:
            possible = ~np.ascontiguousarray(mask)
        else:
            raise ValueError(f"structural_zeros must be a list of dicts, or booleans of shape {possible.shape}")
        for axes, counts in {**self._partial, tuple(range(possible.ndim)): self.table}.items():
            reachable = possible.any(axis=tuple(set(range(possible.ndim)) - set(axes)))
            for codes in np.argwhere((counts > 0) & ~reachable)[:1]:
                cell = listing(f"{self.names[a]}={self._levels[a][k]}" for a, k in zip(axes, codes, strict=True))
                raise ValueError(f"the cell {cell} is a structural zero, but its count is {counts[tuple(codes)]:g}")
        return possible

    @property
    def names(self) -> tuple[Any, ...]:
        """The variables, in the order of the table's axes."""
        return tuple(levels.name for levels in self._levels)

    @property
    def levels(self) -> dict[Any, list[Any]]:
        """Each variable's levels, in the order of its axis."""
        return {levels.name: levels.tolist() for levels in self._levels}

    @property
    def margins(self) -> list[tuple[Any, ...]]:
        """The fitted margins, less those that lie within another."""
        return [tuple(self.names[axis] for axis in margin) for margin in self._margins]

    @property
    def edges(self) -> list[tuple[Any, Any]]:
        """The pairs of variables that share a margin."""
        return named_edges(adjacency_of(self.table.ndim, self._margins), self.names)

    def fit(self, *, tolerance: float = 1e-10, max_iterations: int = 10_000) -> "LogLinearFit":
        """Maximum likelihood. `tolerance` bounds the margins' relative errors, and under EM the gain still to come."""
        effort = check_effort(tolerance, max_iterations)
        if self._partial:
            fitted, history, converged = self._fit_by_em(self._margins, *effort)
            saturated = self._fit_by_em([tuple(range(self.table.ndim))], *effort)
            deviance = 2 * (saturated[1][-1] - history[-1])
            return LogLinearFit(self, fitted, deviance, history, converged and saturated[2])
        fitted, converged = self._fit_proportions(*effort)
        seen = self.table > 0
        counts, expected = self.table[seen], fitted[seen]
        # The last sum is zero but for rounding, which it cancels from the first.
        deviance = 2 * (counts @ np.log(counts / expected) + np.sum(fitted - self.table))
        history = np.array([counts @ np.log(expected / counts.sum())])
        return LogLinearFit(self, fitted, deviance, history, converged)

    def _fit_proportions(self, tolerance: float, max_sweeps: int) -> tuple[np.ndarray, bool]:
        sums, fitted = Margins(self.table.shape, self._margins), self._possible.astype(float)
        targets = sums.of(self.table)
        sweeps, converged = sums.fit(fitted.ravel(), targets, min(max_sweeps, _PATIENT_SWEEPS), tolerance)
        if not converged and sweeps < max_sweeps:
            fitted[run_interruptibly(lambda: support.vanishing(self.table > 0, fitted > 0, self._margins))] = 0
            converged = sums.fit(fitted.ravel(), targets, max_sweeps - sweeps, tolerance)[1]
        if not converged:
            warn(
                f"the margins were not matched in {max_sweeps:,} sweeps, and if some cells are tending to zero then df "
                "is too high; raise max_iterations or merge sparse levels",
                ConvergenceWarning,
            )
        return fitted, converged

    def _fit_by_em(self, margins: support.Sets, *effort: Any) -> tuple[np.ndarray, np.ndarray, bool]:
        """Share each partly classified count among its cells, then make one sweep. Each raises the likelihood."""
        shape = self.table.shape
        sums, seen = Margins(shape, margins), Margins(shape, [range(len(shape)), *self._partial])
        counts = np.concatenate([self.table, *self._partial.values()], axis=None)
        total = counts.sum()

        def step(fitted: np.ndarray) -> tuple[float, np.ndarray]:
            expected = seen.of(fitted)
            completed = fitted * seen.spread(np.divide(counts, expected, out=np.zeros(len(counts)), where=counts > 0))
            following = fitted.copy()
            sums.fit(following, sums.of(completed), 1, 0.0)
            return special.xlogy(counts, expected / total).sum(), following

        fitted, history, converged = run_em(step, self._possible.ravel() * (total / self._possible.sum()), *effort)
        return fitted.reshape(shape), history, converged

    def posterior(self, prior_count: float = 1.0) -> HyperDirichlet:
        """For a decomposable model: the hyper-Dirichlet, from `prior_count` cases spread evenly over the cells."""
        parents = support.decomposition(self.table.ndim, self._margins)
        if parents is None or len(parents) < self.table.ndim:
            raise ValueError(
                "the conjugate posterior needs a decomposable model: every variable in a margin, and the margins the "
                "cliques of a graph with no chordless cycle"
            )
        if self._partial or not self._possible.all():
            raise ValueError("the conjugate posterior needs fully classified rows and no structural zeros")
        cases = Cases.of_array(self.table, self._levels)
        return HyperDirichlet(cases, self._margins, parents, as_real("prior_count", prior_count, above=0))

    @staticmethod
    def search(
        data: Any,
        counts: str | None = "Freq",
        *,
        variables: Sequence[Hashable] | None = None,
        prior_count: float = 1.0,
        max_graphs: int = 1000,
    ) -> pd.DataFrame:
        """The best decomposable graphs on `variables`, by default all, ranked by evidence."""
        prior_count = as_real("prior_count", prior_count, above=0)
        if _is_array(data):
            cases = Cases.of_array(*_read_array(data, variables))
        else:
            table = Table(data)
            names = [key for key in table.all_keys if key != counts] if variables is None else list(variables)
            cases = Cases.read(table, names, counts, {})
            if not cases.complete.all():
                raise ValueError(f"the evidence needs complete rows, but row {cases.complete.argmin()} lacks a value")
            rows, weights = cases.distinct()
            cases = Cases(cases.levels, np.ascontiguousarray(rows.T), weights)
        names = [levels.name for levels in cases.levels]
        return search(names, lambda axes: cases.log_evidence(axes, prior_count), max_graphs)

    def _report(self) -> Report:
        terms = listing((":".join(map(str, margin)) or "the total" for margin in self.margins), 30)
        return Report().heading(f"Log-linear model of a {' x '.join(map(str, self.table.shape))} table").line(terms)


@protected("table history converged deviance loglik df fitted")
class LogLinearFit(LikelihoodFit):
    """`table` holds the expected counts. `loglik` is that of the cases in their order; `history` has it by EM step."""

    def __init__(
        self, model: LogLinear, table: np.ndarray, deviance: float, history: np.ndarray, converged: bool
    ) -> None:
        self.model, self.table, self.history, self.converged = model, table, history, converged
        self.deviance, self.loglik = max(float(deviance), 0.0), float(history[-1])
        table.flags.writeable = False

    @cached_property
    def df(self) -> int:
        """The cells with a positive fit, less the parameters that they identify."""
        return int(np.count_nonzero(self.table)) - support.rank(self.table > 0, self.model._margins)

    @property
    def n_obs(self) -> float:
        """The total count, partly classified rows included."""
        return float(sum(counts.sum() for counts in (self.model.table, *self.model._partial.values())))

    @property
    def n_parameters(self) -> int:
        """Those that the cells with a positive fit identify. The total is taken as fixed, so it is not one."""
        return int(np.count_nonzero(self.table)) - self.df - 1

    @property
    def p_value(self) -> float:
        """Of the deviance under the chi-square distribution; NaN if there is nothing to test."""
        return Test.of(self.deviance, self.df).p_value

    @property
    def pearson(self) -> float:
        """Pearson's chi-square."""
        if self.model._partial:
            raise ValueError("Pearson's statistic needs fully classified rows; use the deviance")
        cells = self.table > 0
        return float(np.sum((self.model.table[cells] - self.table[cells]) ** 2 / self.table[cells]))

    @cached_property
    def fitted(self) -> np.ndarray | pd.Series:
        """In the form of the data: an array, or the expected count in each row's cell (NaN if it lacks a level)."""
        if (rows := self.model._rows) is None:
            return self.table
        values = np.where(rows.complete, self.table[tuple(rows.codes)], np.nan)
        return pd.Series(values, self.model._row_index, name="fitted")

    def to_frame(self) -> pd.DataFrame:
        """A row for every cell, with its fully classified count and its fit."""
        columns = {"observed": self.model.table.ravel(), "fitted": self.table.ravel()}
        return pd.DataFrame(columns, pd.MultiIndex.from_product(self.model._levels))

    def compare(self, other: "LogLinearFit") -> Test:
        """The test of the smaller of two nested models. Both are counted on the cells that the smaller can fill."""
        if not isinstance(other, LogLinearFit):
            raise TypeError(f"compare() takes another log-linear fit, not {type(other).__name__}")
        a, b = self.model, other.model
        tables = [[model.table, model._possible, *model._partial.values()] for model in (a, b)]
        if a.names != b.names or list(a._partial) != list(b._partial) or not all(map(np.array_equal, *tables)):
            raise ValueError("the fits must be to one table; give both models the same data, variables= and zeros")
        for small, large in ((self, other), (other, self)):
            if set(maximal(small.model._margins + large.model._margins)) == set(large.model._margins):
                cells = small.table > 0
                df = small.df - (int(cells.sum()) - support.rank(cells, large.model._margins))
                return Test.of(small.deviance - large.deviance, df)
        raise ValueError("the models are not nested: each margin of one must lie within a margin of the other")

    def _report(self) -> Report:
        report = self.model._report()
        report.line(f"Deviance {self.deviance:.4f} on {self.df:,} degrees of freedom, p = {self.p_value:.3g}")
        return report if self.converged else report.line("The fit has not converged.")
