"""Covariance selection (Dempster, 1972): the normal distribution on a graph that is nearest to a covariance."""

from functools import partial

import numpy as np
from scipy import linalg

from hbcore._native.graphical.selection import raise_determinant
from hbcore._optimise import Step, newton
from hbcore._runtime import run_interruptibly
from hbcore.graphical.structure import perfect_parents

_SINGULAR = 1e-12  # an eigenvalue of a correlation matrix that rounding could have made
_BATCH = 5  # sweeps between looks at the progress
_MOST_BATCHES = 4000
_BATCHES_BEFORE_NEWTON = 60
_LARGEST_NEWTON = 4000  # variables and edges


class NoMaximumError(ValueError):
    """The likelihood is unbounded."""


def inverse(matrix: np.ndarray) -> np.ndarray:
    result = linalg.cho_solve(linalg.cho_factor(matrix, check_finite=False), np.eye(len(matrix)), check_finite=False)
    return (result + result.T) / 2


def regression(cov: np.ndarray, node: int, others: list[int]) -> tuple[np.ndarray, float]:
    """The slopes and the residual variance."""
    slopes = np.linalg.solve(cov[np.ix_(others, others)], cov[others, node])
    return slopes, cov[node, node] - slopes @ cov[others, node]


def _feasible(correlation: np.ndarray, adjacency: np.ndarray) -> np.ndarray:
    """A positive definite matrix that agrees on the graph, though the given one may be singular.

    A ridge is added, and taken off again as fast as raising the determinant makes room.
    """
    if linalg.eigvalsh(correlation, subset_by_index=(0, 0))[0] > 1e-6:
        return correlation.copy()
    ridge, completed = 1.0, correlation + np.eye(len(correlation))
    for _ in range(_MOST_BATCHES // 10):
        raise_determinant(completed, adjacency, _BATCH)
        if (room := linalg.eigvalsh(completed, subset_by_index=(0, 0))[0]) < _SINGULAR:
            break
        ridge = max(ridge - 0.7 * room, 0)
        np.fill_diagonal(completed, 1 + ridge)
        if not ridge:
            return completed
    raise np.linalg.LinAlgError


def _precision(correlation: np.ndarray, adjacency: np.ndarray) -> np.ndarray:
    if adjacency.sum() == adjacency.size - len(adjacency):
        if (precision := inverse(correlation)).max() > 1 / _SINGULAR:
            raise np.linalg.LinAlgError
        return precision
    if (parents := perfect_parents(adjacency)) is not None:
        precision = np.zeros_like(correlation)
        for node, earlier in parents.items():
            slopes, variance = regression(correlation, node, earlier)
            if not variance > _SINGULAR:
                raise np.linalg.LinAlgError
            family, weights = [*earlier, node], np.append(-slopes, 1)
            precision[np.ix_(family, family)] += np.outer(weights, weights) / variance
        return precision
    free = adjacency | np.eye(len(adjacency), dtype=bool)
    n_free = np.triu(free).sum()
    completed, previous = _feasible(correlation, adjacency), np.inf
    for _ in range(_BATCHES_BEFORE_NEWTON if n_free <= _LARGEST_NEWTON else _MOST_BATCHES):
        change = raise_determinant(completed, adjacency, _BATCH)
        if change < 1e-15 or previous <= change < 1e-11:  # at the level of rounding
            break
        previous = change
    precision = inverse(completed) * free
    if _cost(precision, correlation) > len(free) + 1e-6:  # worse than independence, or not even positive definite
        precision = np.eye(len(free))
    return _newton(precision, correlation, free) if n_free <= _LARGEST_NEWTON else precision


def _cost(precision: np.ndarray, sample: np.ndarray) -> float:
    lower, failed = linalg.lapack.dpotrf(precision)
    return np.inf if failed else np.vdot(precision, sample) - 2 * np.log(lower.diagonal()).sum()


def _newton(precision: np.ndarray, sample: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Newton's method on the free entries, for strong correlations, among which coordinate ascent crawls."""
    a, b = np.nonzero(np.triu(free))

    def propose(precision: np.ndarray, _: tuple[float]) -> Step:
        cov, move = inverse(precision), np.zeros_like(precision)
        gap = (cov - sample)[a, b]
        if np.abs(gap).max() < 1e-12 + 1e-16 * precision.max():
            return Step(move, 0.0)
        curvature = cov[np.ix_(a, a)] * cov[np.ix_(b, b)] + cov[np.ix_(a, b)] * cov[np.ix_(b, a)]
        move[a, b], failed = run_interruptibly(partial(linalg.lapack.dposv, curvature, gap))[1:]
        decrement = 0.0 if failed else max(2 * gap @ move[a, b], 0.0)
        # The cost is self-concordant, so a step of 1 / (1 + sqrt(decrement)) is safe, and near the end a full one.
        return Step(move + move.T, decrement, 1 / (1 + np.sqrt(decrement)) if decrement > 0.1 else 1.0)

    return newton(lambda x: (-_cost(x, sample),), propose, precision, tolerance=0.0, last_below=1e-16)[0]


def select(sample: np.ndarray, adjacency: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The covariance, the precision, and whether they satisfy the likelihood equations."""
    sd = np.sqrt(sample.diagonal())
    units = np.outer(sd, sd)
    try:
        precision = _precision(sample / units, adjacency)
        cov = inverse(precision)
    except np.linalg.LinAlgError:
        raise NoMaximumError(
            "the likelihood has no maximum: some joined variables are collinear, or the rows are too few for this "
            "graph; remove edges or variables"
        ) from None
    gap = np.abs(cov - sample / units)[adjacency | np.eye(len(sd), dtype=bool)].max()
    return cov * units, precision / units, bool(gap < 1e-8 + 1e-14 * precision.max())
