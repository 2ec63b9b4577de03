"""The search for the highest of a likelihood's maxima.

A balanced design has one maximum. There can be several when a factor has few levels, when the estimate is on the
boundary, when independent terms have nearly collinear columns, as in (year || g), when the levels with little data
disagree with the rest, or when a slope within the levels differs from that between them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np

from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore.mixed.form.standard import StandardForm

End = tuple[np.ndarray, float, float]  # a point, its value, and the gain that is still on offer

_FEW_LEVELS = 10
_COLLINEAR = 10  # variance inflation
_MOST_RESTARTS = 16
_STALLED, _CREEPING = 20, 200  # evaluations in a climb that gave up, and in one that seemed to arrive
_GAIN_IN_ROOTS = 5e-7  # where they are needed, rounding makes a smaller one meaningless
_SMALL_GAIN = 1e-3
_MOST_EVALUATIONS = 1000  # after which a GLMM's climbs are creeping towards infinite variances
_MANY = 100  # affordable restarts
_MISFIT = 0.25  # see `MixedObjective.misfits`
_BALANCED = 1e-8
_LARGE = 60  # times a term's present variance plus the sampling variance of a level
_HUGE = 1000  # times that
_ROUGH_GAIN = 0.005  # for each level: a variance within about 15% of its maximum
_BUDGET = 3e6  # restarts times the nanoseconds of one factorisation


def maximise(form: StandardForm, objective: MixedObjective, tolerance: float, cost: float) -> End:
    """As `objective.maximise`, which is left at the point returned. `cost` is that of one evaluation."""
    widths = form.widths
    best = latest = climb(form, objective, tolerance, None)
    size, ranks, misfits = sum(k * (k + 1) // 2 for k in widths), objective.ranks(), objective.misfits()
    affordable = int(_BUDGET / (cost + 30 * size**3 + 1))
    has_sigma = not isinstance(objective, Laplace)
    most_evaluations = math.inf if has_sigma else _MOST_EVALUATIONS
    collinear = max(form.inflations, default=0) > _COLLINEAR
    if collinear or ranks != widths or any(g.factor.n_levels < _FEW_LEVELS for g in form.groups):
        count = min(_MOST_RESTARTS, 3 * size - 1, affordable)
        for start in islice(_starts(widths, form.inflations), max(count, 2 * collinear)):
            if objective.n_evaluations > most_evaluations:
                break
            latest = climb(form, objective, tolerance, np.concatenate([start, best[0][size:]]))
            if latest[1] > best[1] + 1e-6:
                best = latest
    for term, misfit in zip(_terms(form, objective.sampling_variances()), misfits, strict=True):
        is_doubtful = misfit > (_MISFIT / 4 if affordable > _MANY else _MISFIT)
        is_doubtful |= affordable > 0 and (math.isnan(misfit) or term.n_levels < _FEW_LEVELS)
        if not is_doubtful and (misfit < _BALANCED or not term.has_slopes):
            continue
        for covariance in term.departures(best[0], is_doubtful, is_doubtful and affordable > 0, has_sigma):
            if objective.n_evaluations > most_evaluations:
                break
            start = best[0].copy()
            start[term.entries] = covariance
            latest = objective.maximise(_ROUGH_GAIN * term.n_levels, start)
            if latest[1] > best[1] or not term.is_alike(latest[0], best[0]):
                latest = climb(form, objective, tolerance, latest[0])
                if latest[1] > best[1] + 1e-6:
                    best = latest
    if latest is not best:
        objective.maximise(np.inf, best[0])
    return best


def climb(form: StandardForm, objective: MixedObjective, tolerance: float, start: np.ndarray | None) -> End:
    """To the nearest maximum."""
    widths = form.widths
    n_free = form.p if isinstance(objective, Laplace) else 0  # its points end with beta
    before = objective.n_evaluations
    end = objective.maximise(tolerance, start)
    slow = objective.n_evaluations - before > (_STALLED if end[2] > tolerance else _CREEPING)
    if not (slow and widths and np.isfinite(end[1])):
        return end
    start, (point, value, gain) = end[0], _in_roots(objective, widths, end[0], n_free)
    end = objective.maximise(max(tolerance, _GAIN_IN_ROOTS), point)
    if not np.isfinite(end[1]):  # the variances are running away, beyond where the likelihood can be computed
        return objective.maximise(np.inf, start)
    # The roots cannot see a gain from a higher rank. Newton's steps can, but here they promise more than there is.
    return (*end[:2], min(end[2], gain + max(end[1] - value, 0))) if end[2] < _SMALL_GAIN else end


def _in_roots(objective: MixedObjective, widths: list[int], point: np.ndarray, n_free: int) -> End:
    """BFGS in the matrices' roots, for when Newton's steps creep.

    Where a matrix has lost rank and its levels are measured almost exactly, the average information overstates by far
    the cost of turning it. In the roots such a turn is smooth, and BFGS learns its curvature.
    """
    from scipy.optimize import minimize

    masks = list(map(_lower, widths))
    cuts, root_cuts = np.cumsum([mask.sum() for mask in masks]), np.cumsum([k * k for k in widths])
    held = point[cuts[-1] : len(point) - n_free]

    def unpacked(packed: np.ndarray) -> Iterator[np.ndarray]:
        for mask, part in zip(masks, np.split(packed, cuts), strict=False):
            lower = np.zeros(mask.shape)
            lower[mask] = part
            yield lower

    def placed(x: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        *flat, free = np.split(x, root_cuts)
        roots = [part.reshape(k, k) for part, k in zip(flat, widths, strict=True)]
        return roots, np.concatenate([*((r @ r.T)[mask] for r, mask in zip(roots, masks, strict=True)), held, free])

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        roots, trial = placed(x)
        value, gradient = objective.evaluate(trial)
        if not np.isfinite(value + gradient.sum()):
            return np.inf, 0 * x
        slopes = [((half + half.T) @ root).ravel() for half, root in zip(unpacked(gradient), roots, strict=True)]
        return -value, -np.concatenate([*slopes, gradient[len(point) - n_free :]])

    roots = [(axes * np.sqrt(np.maximum(values, 0))).ravel() for values, axes in map(np.linalg.eigh, unpacked(point))]
    with np.errstate(all="ignore"):
        best = minimize(
            loss, np.concatenate([*roots, point[len(point) - n_free :]]), jac=True, options={"maxiter": 500}
        )
    return placed(best.x)[1], -best.fun, abs(best.jac @ best.hess_inv @ best.jac) / 2


@cache
def _lower(k: int) -> np.ndarray:
    return np.tri(k, dtype=bool)


@dataclass(frozen=True)
class _Term:
    entries: slice  # of a point
    diagonal: np.ndarray  # the places of its variances among them
    to_user: np.ndarray
    has_slopes: bool
    n_levels: int
    sampling_variance: float

    def departures(
        self, point: np.ndarray, is_doubtful: bool, column_by_column: bool, has_sigma: bool
    ) -> Iterator[np.ndarray]:
        """Covariances to start from: large in every direction, large in one of the formula's columns, and zero.

        A large variance lets a term stand in for a fixed effect that the formula lacks, or absorb outlying levels.
        """
        own, k = point[self.entries], len(self.diagonal)
        large = _LARGE * (own[self.diagonal].max() + self.sampling_variance)
        raised = own.copy()
        raised[self.diagonal] += large
        yield raised
        if column_by_column:
            if has_sigma:  # which may be tiny beside the effects
                raised[self.diagonal] += _HUGE * large
                yield raised
            axes = [*np.linalg.inv(self.to_user).T, *(np.eye(k) if self.n_levels < _FEW_LEVELS else [])]
            for direction in axes if k > 1 else []:
                along = np.outer(direction, direction) / (direction @ direction)
                yield (0.01 * np.eye(k) + max(3 * large, 1000) * along)[_lower(k)]
        if is_doubtful and own.any():
            yield 0 * own

    def is_alike(self, point: np.ndarray, other: np.ndarray) -> bool:
        """Whether the variances are so near that the points lie on one hill."""
        a, b = point[self.entries][self.diagonal], other[self.entries][self.diagonal]
        return bool((abs(a - b) < np.minimum(a, b) + self.sampling_variance / math.sqrt(self.n_levels)).all())


def _terms(form: StandardForm, sampling_variances: list[float]) -> Iterator[_Term]:
    first = 0
    terms = ((group, columns) for group in form.by_size for columns in group.terms)
    for (group, columns), sampling_variance in zip(terms, sampling_variances, strict=True):
        names = group.factor.columns[columns]
        diagonal, has_slopes = _diagonal(len(names)), not all("Intercept" in name for name in names)
        entries = slice(first, first := first + int(diagonal[-1]) + 1)
        to_user = group.to_user[columns, columns]
        yield _Term(entries, diagonal, to_user, has_slopes, group.factor.n_levels, sampling_variance)


@cache
def _diagonal(k: int) -> np.ndarray:
    return np.cumsum(np.arange(1, k + 1)) - 1


def _starts(widths: list[int], inflations: list[float]) -> Iterator[np.ndarray]:
    """All variances large, then all small, then a fixed scatter of sizes and directions."""
    unit = [v * (a == b) for k, v in zip(widths, inflations, strict=True) for a in range(k) for b in range(a + 1)]
    for size in (10, 0.02):
        yield size * np.array(unit)
    generator = np.random.default_rng(0)
    while True:
        roots = [generator.normal(size=(k, k + 1)) * np.exp(generator.normal(-1, 2, k + 1)) for k in widths]
        yield np.concatenate([(root @ root.T)[_lower(len(root))] for root in roots])
