"""The tables of a Bayesian network, from complete or incomplete data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from scipy import special

from hbcore._checks import RngLike, as_generator
from hbcore._fits import Fitted
from hbcore._labels import by_name
from hbcore._protected import protected
from hbcore._report import Report, Reportable
from hbcore.distributions import Dirichlet
from hbcore.distributions.base import non_negative
from hbcore.distributions.compound import log_multivariate_beta
from hbcore.formula.table import Table
from hbcore.graphical.cases import Cases
from hbcore.graphical.em import best_start, check_effort, run_em
from hbcore.graphical.junction import JunctionTree
from hbcore.graphical.structure import position

Network = TypeVar("Network", bound=Reportable)

_N_STARTS = 20


@protected("counts history")
@dataclass(frozen=True, eq=False, repr=False)
class NetworkFit(Fitted, Generic[Network]):
    """The `network` holds (counts + prior) / total, which for complete data is the posterior mean.

    `history` is EM's objective at each step: the log-likelihood plus the sum of prior count times log probability.
    """

    network: Network
    counts: dict[Any, np.ndarray]  # expected, if values are missing
    loglik: float
    history: np.ndarray
    converged: bool
    _prior: dict[Any, np.ndarray] = field(kw_only=True)
    _complete: bool = field(kw_only=True)

    def _require_conjugate(self) -> None:
        if not self._complete:
            raise ValueError("with missing values the posterior is not Dirichlet; use .network, or complete rows only")
        if not all(alpha.all() for alpha in self._prior.values()):
            raise ValueError("the posterior and the evidence need a positive prior_count")

    @property
    def posterior(self) -> dict[Any, Dirichlet]:
        """For each node, independent distributions of the rows of its table."""
        self._require_conjugate()
        return {node: Dirichlet(alpha + self.counts[node]) for node, alpha in self._prior.items()}

    @property
    def log_evidence(self) -> float:
        """The log-probability of the cases, in their order, with the tables integrated out."""
        pairs = zip(self.posterior.values(), self._prior.values(), strict=True)
        return float(sum(np.sum(log_multivariate_beta(after.alpha) - log_multivariate_beta(a)) for after, a in pairs))

    def _report(self) -> Report:
        steps = "" if self._complete else f" after {len(self.history) - 1:,} EM steps"
        return self.network._report().line(f"Log-likelihood {self.loglik:.4f}{steps}")


def _prior_of(node: Any, prior_count: Any, counts: np.ndarray, levels: list[Any]) -> np.ndarray:
    if not isinstance(prior_count, Mapping):
        if np.ndim(prior_count):
            raise TypeError("prior_count must be a number, or a dict with an array for each node")
        return np.full(counts.shape, non_negative("prior_count", prior_count) / counts.size)
    if node not in prior_count:
        raise ValueError(f"prior_count has no entry for {node!r}")
    what = f"prior_count[{node!r}]"
    alpha = non_negative(what, by_name(prior_count[node], what, *levels))
    try:
        return np.broadcast_to(alpha, counts.shape)
    except ValueError:
        raise ValueError(f"prior_count[{node!r}] must broadcast to its table's shape, {counts.shape}") from None


def learn(
    make_network: Callable[..., Network],
    parents: dict[Any, tuple[Any, ...]],
    data: Any,
    counts: str | None,
    states: Mapping[Any, Any],
    prior_count: Any,
    rng: RngLike,
    tolerance: float,
    max_iterations: int,
) -> NetworkFit[Network]:
    effort, generator, names = check_effort(tolerance, max_iterations), as_generator(rng), list(parents)
    index = {node: v for v, node in enumerate(names)}
    for node in states:
        position(index, node, "node")
    cases = Cases.read(Table(data), names, counts, states)
    scopes = [[index[a] for a in (*parents[node], node)] for node in names]
    whole, partial = cases[cases.complete], cases[~cases.complete & (cases.weights > 0)]
    tables = [whole.tabulate(scope) for scope in scopes]
    levels = [[cases.levels[v] for v in scope] for scope in scopes]
    prior = {node: _prior_of(node, prior_count, tables[v], levels[v]) for v, node in enumerate(names)}
    seen, alpha = np.concatenate(tables, axis=None), np.concatenate(list(prior.values()), axis=None)
    widths = np.repeat(cases.shape, [table.size // table.shape[-1] for table in tables])
    starts, ends = widths.cumsum() - widths, np.cumsum([table.size for table in tables])

    def normalised(weights: np.ndarray) -> np.ndarray:
        """A row with no weight is uniform."""
        totals = np.add.reduceat(weights, starts).repeat(widths)
        return np.divide(weights, totals, out=1 / widths.repeat(widths), where=totals > 0)

    def by_node(flat: np.ndarray) -> dict[Any, np.ndarray]:
        parts = zip(names, np.split(flat, ends[:-1]), tables, strict=True)
        return {node: part.reshape(table.shape) for node, part, table in parts}

    if complete := not len(partial.weights):
        theta, expected, converged = normalised(seen + alpha), seen, True
        history = special.xlogy(seen + alpha, theta).sum(keepdims=True)
    else:
        tree, (rows, weights) = JunctionTree(names, cases.shape, scopes), partial.distinct()

        def step(theta: np.ndarray) -> tuple[float, np.ndarray]:
            logs, imputed = tree.expected_counts(theta, rows, weights)
            return logs @ weights + special.xlogy(seen + alpha, theta).sum(), normalised(seen + imputed + alpha)

        start = normalised(seen + alpha + 1)
        if (cases.codes.max(axis=1) < 0).any():  # a hidden node gives the likelihood several maxima
            start = best_start(step, (normalised(generator.exponential(size=len(seen))) for _ in range(_N_STARTS)))
        theta, history, converged = run_em(step, start, *effort)
        expected = seen + tree.expected_counts(theta, rows, weights)[1]
    network = make_network(parents, by_node(theta), dict(zip(names, cases.levels, strict=True)))
    loglik = float(history[-1] - special.xlogy(alpha, theta).sum())
    return NetworkFit(network, by_node(expected), loglik, history, converged, _prior=prior, _complete=complete)
