"""Gaussian graphical models: normal vectors whose precision is zero off a graph."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from hbcore._checks import as_flag, as_integer, listing
from hbcore._fits import LikelihoodFit
from hbcore._native.graphical.selection import impute
from hbcore._protected import protected
from hbcore._report import Report, Reportable
from hbcore._runtime import ConvergenceWarning, require_memory, warn
from hbcore.distributions.base import finite
from hbcore.distributions.multivariate import vector
from hbcore.formula.factor import Factor
from hbcore.formula.table import Table
from hbcore.graphical.comparison import Test, bit_sets, search, stays_decomposable
from hbcore.graphical.em import check_effort, run_em
from hbcore.graphical.hyper_wishart import HyperInverseWishart, Update, aligned
from hbcore.graphical.selection import NoMaximumError, regression, select
from hbcore.graphical.structure import checked_edges, named_edges, perfect_parents, position


class NormalMoments(NamedTuple):
    mean: np.ndarray  # less the model's origin
    cov: np.ndarray
    precision: np.ndarray
    exact: bool = True  # the likelihood equations hold


def _read_graph(graph: Any) -> tuple[list[Any] | None, list[tuple[Any, Any]] | None]:
    """The nodes, if the graph lists them, and the edges."""
    if hasattr(graph, "is_directed"):
        if graph.is_directed():
            raise ValueError("graph must be undirected; see moral_graph()")
        graph = graph.adj
    if isinstance(graph, Mapping):
        edges = checked_edges([(node, other) for node, others in graph.items() for other in others])
        return list(dict.fromkeys([*graph, *(other for _, other in edges)])), edges
    return None, None if graph is None else checked_edges(graph)


def _numbers(table: Table, name: Hashable) -> np.ndarray:
    values, missing = table[str(name)]
    if isinstance(values, Factor) or values.ndim != 1 or values.dtype.kind not in "biuf":
        raise TypeError(f"column {name!r} does not hold numbers; convert it, or leave it out with variables=")
    x = np.where(False if missing is None else missing, np.nan, values.astype(float))
    if np.isinf(x).any():
        raise ValueError(f"column {name!r} is infinite in row {np.isinf(x).argmax()}")
    if not np.fmin.reduce(x, initial=np.inf) < np.fmax.reduce(x, initial=-np.inf):
        raise ValueError(f"column {name!r} is constant or empty; leave it out with variables=")
    return x


class GaussianGraph(Reportable):
    """`graph` is a networkx graph, a dict of neighbours or a list of edges; None joins every pair.

    `data` is a table or a matrix, and may have missing values. `variables` chooses a table's columns, by default the
    graph's nodes if it lists them and otherwise all; it names a matrix's columns, by default 0, 1, ...
    """

    def __init__(self, data: Any, graph: Any = None, *, variables: Sequence[Hashable] | None = None) -> None:
        nodes, edges = _read_graph(graph)
        if isinstance(data, np.ndarray) and not data.dtype.names:
            if data.ndim != 2 or (variables is not None and len(variables) != data.shape[1]):
                raise ValueError(f"data must be a matrix with a column for each variable; its shape is {data.shape}")
            variables = range(data.shape[1]) if variables is None else variables
            data = dict(zip(variables, data.T, strict=True))
        table = Table(data)
        if variables is None:
            order = {key: k for k, key in enumerate(table.keys)}
            variables = table.all_keys if nodes is None else sorted(nodes, key=lambda name: order.get(str(name), -1))
        self._join(variables, edges)
        x = np.column_stack([_numbers(table, name) for name in self.names])
        self._origin = np.nanmean(x, axis=0)
        x -= self._origin
        gaps = np.isnan(x).sum(axis=1)
        whole, self._partial = x[gaps == 0], x[(gaps > 0) & (gaps < x.shape[1])]
        self.n_obs = len(whole) + len(self._partial)
        self._sums, self._products = whole.sum(axis=0), whole.T @ whole

    @classmethod
    def from_covariance(cls, cov: Any, n: int, graph: Any = None, *, mean: Any = 0.0) -> Self:
        """From the sample covariance (divisor n - 1) of n rows. A DataFrame's labels name the variables."""
        self = cls.__new__(cls)
        self._join(
            cov.columns if isinstance(cov, pd.DataFrame) else range(len(np.atleast_2d(cov))), _read_graph(graph)[1]
        )
        matrix, p = np.asarray(finite("cov", aligned(cov, self.names, "cov"))), len(self.names)
        if matrix.shape != (p, p) or not (matrix.diagonal() > 0).all():
            raise ValueError("cov must be a square matrix with a positive diagonal")
        scaled = _unit_diagonal(matrix)
        if np.abs(scaled - scaled.T).max() > 1e-8 or np.linalg.eigvalsh(scaled)[0] < -1e-8:
            raise ValueError("cov must be symmetric and positive semi-definite")
        self.n_obs, self._origin = (
            as_integer("n", n, minimum=2),
            vector("mean", aligned(mean, self.names, "mean"), matrix),
        )
        self._sums, self._products, self._partial = np.zeros(p), (matrix + matrix.T) * ((n - 1) / 2), np.empty((0, p))
        return self

    def _join(self, variables: Any, edges: list[tuple[Any, Any]] | None) -> None:
        self.names, p = tuple(variables), len(variables)
        index = {name: v for v, name in enumerate(self.names)}
        if not 0 < len(index) == p:
            raise ValueError("the variables must be distinct, and at least one")
        require_memory(80.0 * p * p, f"the covariance of {p:,} variables", "use fewer variables")
        self._adjacency = ~np.eye(p, dtype=bool) if edges is None else np.zeros((p, p), bool)
        for edge in edges or ():
            a, b = (position(index, name) for name in edge)
            self._adjacency[a, b] = self._adjacency[b, a] = True

    @property
    def edges(self) -> list[tuple[Any, Any]]:
        """The joined pairs, by name."""
        return named_edges(self._adjacency, self.names)

    def _seen_together(self) -> np.ndarray:
        """Whether some row has both variables of a pair."""
        seen = np.isfinite(self._partial).astype(float)
        return (seen.T @ seen > 0) | (self.n_obs > len(seen))

    def _moments(self, sums: np.ndarray, products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = sums / self.n_obs
        return mean, products / self.n_obs - np.outer(mean, mean)

    def _expect(self, normal: NormalMoments) -> tuple[float, np.ndarray, np.ndarray]:
        """The log-likelihood, and the expected mean and covariance of the completed sample."""
        rows = self._partial - normal.mean
        spread, gain = impute(rows, normal.precision)
        rows += normal.mean
        mean, sample = self._moments(self._sums + rows.sum(axis=0), self._products + rows.T @ rows)
        squares = np.vdot(normal.precision, sample + np.outer(mean - normal.mean, mean - normal.mean))
        loglik = gain - self.n_obs / 2 * (squares + np.linalg.slogdet(2 * np.pi * normal.cov)[1])
        return float(loglik), mean, sample + spread / self.n_obs

    def _maximise(self, adjacency: np.ndarray, effort: tuple[float, int]) -> tuple[NormalMoments, np.ndarray, bool]:
        if len(self._partial):

            def step(normal: NormalMoments) -> tuple[float, NormalMoments]:
                loglik, mean, sample = self._expect(normal)
                return loglik, NormalMoments(mean, *select(sample, adjacency))

            variances = (self._products.diagonal() + np.nansum(self._partial**2, axis=0)) / self.n_obs
            start = NormalMoments(np.zeros(len(variances)), np.diag(variances), np.diag(1 / variances))
            normal, history, converged = run_em(step, start, *effort)
        else:
            mean, sample = self._moments(self._sums, self._products)
            normal, converged = NormalMoments(mean, *select(sample, adjacency)), True
            history = np.array([self._expect(normal)[0]])
        if not normal.exact:
            warn("the likelihood equations were not met; the variables are nearly collinear", ConvergenceWarning)
        return normal, history, converged and normal.exact

    def fit(self, *, tolerance: float = 1e-9, max_iterations: int = 10_000) -> "GaussianGraphFit":
        """Maximum likelihood. The arguments govern EM: `tolerance` is the log-likelihood still to be gained."""
        effort = check_effort(tolerance, max_iterations)
        return GaussianGraphFit(self, effort, *self._maximise(self._adjacency, effort))

    def _update(self, prior: dict[str, Any]) -> Update:
        if len(self._partial):
            raise ValueError(f"the conjugate posterior needs complete rows, but {len(self._partial):,} lack values")
        mean, sample = self._moments(self._sums, self._products)
        return Update(self.names, self.n_obs, self._origin + mean, sample, **prior)

    def posterior(self, **prior: Any) -> HyperInverseWishart:
        """For a decomposable graph. The prior's `df=3`, `scale`, `mean` and `count=1` may be given."""
        if (parents := perfect_parents(self._adjacency)) is None:
            raise ValueError("the conjugate posterior needs a decomposable graph; add a chord to each long cycle")
        return HyperInverseWishart(self._update(prior), parents)

    @classmethod
    def search(
        cls, data: Any, *, variables: Sequence[Hashable] | None = None, max_graphs: int = 1000, **prior: Any
    ) -> pd.DataFrame:
        """The best decomposable graphs, ranked by their evidence under the prior of `posterior`."""
        model = cls(data, variables=variables)
        return search(model.names, model._update(prior).log_evidence, max_graphs)

    def _report(self) -> Report:
        size = f"{len(self.names):,} variables, {self._adjacency.sum() // 2:,} edges, {self.n_obs:,} rows"
        return Report().heading("Gaussian graphical model").line(size)


def _unit_diagonal(matrix: np.ndarray) -> np.ndarray:
    sd = np.sqrt(matrix.diagonal())
    return matrix / sd / sd[:, None]


@protected("history converged mean cov precision partial_correlations loglik n_obs n_parameters df deviance")
class GaussianGraphFit(LikelihoodFit):
    """`history` is the log-likelihood at each EM step. `df` is the number of pairs seen together, less the edges."""

    def __init__(
        self,
        model: GaussianGraph,
        effort: tuple[float, int],
        normal: NormalMoments,
        history: np.ndarray,
        converged: bool,
    ) -> None:
        self.model, self._effort, self._normal, self.history, self.converged = model, effort, normal, history, converged
        names = pd.Index(model.names, tupleize_cols=False)
        self.mean = pd.Series(model._origin + normal.mean, names)
        self.cov, self.precision = pd.DataFrame(normal.cov, names, names), pd.DataFrame(normal.precision, names, names)
        self.partial_correlations = pd.DataFrame(
            2 * np.eye(len(names)) - _unit_diagonal(normal.precision), names, names
        )
        together = model._seen_together()
        self.loglik = float(self.history[-1])
        self.n_obs = model.n_obs
        self.n_parameters = 2 * len(names) + int(model._adjacency.sum()) // 2  # means, variances and edges
        self.df = max(int(together.sum() - len(names) - model._adjacency.sum()) // 2, 0)
        if apart := named_edges(model._adjacency & ~together, model.names):
            pairs = listing(f"{a}:{b}" for a, b in apart)
            warn(f"no row has both ends of {pairs}, so the estimate may not be unique; remove such edges", UserWarning)

    def _loglik_of(self, adjacency: np.ndarray) -> float:
        return float(self.model._maximise(adjacency, self._effort)[1][-1])

    @cached_property
    def deviance(self) -> float:
        """Against the complete graph; infinite if that has no maximum, as with fewer rows than variables."""
        try:
            return max(2 * (self._loglik_of(~np.eye(len(self.mean), dtype=bool)) - self.loglik), 0.0)
        except NoMaximumError:
            return np.inf

    @property
    def p_value(self) -> float:
        """Of the deviance under the chi-square distribution; NaN if there is nothing to test."""
        return Test.of(self.deviance, self.df).p_value if self.deviance < np.inf else np.nan

    def compare(self, other: "GaussianGraphFit") -> Test:
        """The test of the smaller of two nested graphs."""
        if not isinstance(other, GaussianGraphFit):
            raise TypeError(f"compare() takes another Gaussian graph's fit, not {type(other).__name__}")
        small, large = sorted([self, other], key=lambda fit: fit.model._adjacency.sum())
        a, b = small.model, large.model
        data = [[model.n_obs, model._origin, model._products, np.nan_to_num(model._partial)] for model in (a, b)]
        if a.names != b.names or not all(map(np.array_equal, *data)):
            raise ValueError("the fits must be to the same data and variables")
        if (a._adjacency & ~b._adjacency).any():
            raise ValueError("the graphs are not nested: every edge of one must be in the other")
        return Test.of(2 * (large.loglik - small.loglik), small.df - large.df)

    def edge_tests(self, *, absent: bool = False) -> pd.DataFrame:
        """The likelihood-ratio test of removing each edge, or with `absent` of adding each missing one."""
        model, rows = self.model, []
        joined, absent = model._adjacency, as_flag("absent", absent)
        sample = model._moments(model._sums, model._products)[1]
        local = not len(model._partial) and perfect_parents(joined) is not None
        near, partial = bit_sets(joined), self.partial_correlations.to_numpy()
        for a, b in np.argwhere(np.triu(joined != absent, 1)).tolist():
            if local and stays_decomposable(near, a, b):
                if self.df:
                    common = np.flatnonzero(joined[a] & joined[b]).tolist()
                    left = regression(sample, a, [*common, b])[1] / regression(sample, a, common)[1]
                else:
                    left = 1 - partial[a, b] ** 2
                deviance = -model.n_obs * np.log(left) if left > 0 else np.inf
            else:
                changed = joined.copy()
                changed[a, b] = changed[b, a] = absent
                deviance = 2 * abs(self._loglik_of(changed) - self.loglik)
            rows.append((model.names[a], model.names[b], partial[a, b], deviance, Test.of(deviance, 1).p_value))
        columns = ["first", "second", "partial_correlation", "deviance", "p_value"]
        return pd.DataFrame(rows, columns=columns).set_index(columns[:2])

    def _report(self) -> Report:
        report = self.model._report().line(f"Log-likelihood {self.loglik:.4f}")
        report.line(f"Deviance {self.deviance:.4f} on {self.df:,} degrees of freedom, p = {self.p_value:.3g}")
        return report if self.converged else report.line("The fit has not converged.")
