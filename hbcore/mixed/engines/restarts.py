"""The search for the highest of a likelihood's maxima.

With many levels to each variance there is one maximum. There can be several when a factor has few levels, when the
estimate is on the boundary, or when independent terms have nearly collinear columns, as in (year || g).
"""

from collections.abc import Iterator
from functools import cache
from itertools import chain, islice

import numpy as np

from hbcore._native.laplace import Laplace
from hbcore._native.terms import MixedObjective
from hbcore.mixed.form.standard import StandardForm

End = tuple[np.ndarray, float, float]  # a point, its value, and the gain that is still on offer

_FEW_LEVELS = 10
_COLLINEAR = 10  # variance inflation
_MOST_RESTARTS = 16
_STALLED, _CREEPING = 20, 200  # evaluations in a climb that gave up, and in one that seemed to arrive
_GAIN_IN_ROOTS = 5e-7  # where they are needed, rounding makes a smaller one meaningless
_SMALL_GAIN = 1e-3
_BUDGET = 3e6  # restarts times the nanoseconds of one factorisation


def maximise(form: StandardForm, objective: MixedObjective, tolerance: float, cost: float) -> End:
    """As `objective.maximise`, which is left at the point returned. `cost` is that of one evaluation."""
    widths = form.widths
    n_free = form.p if isinstance(objective, Laplace) else 0  # its points end with beta

    def climb(start: np.ndarray | None) -> End:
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

    best = latest = climb(None)
    collinear = max(form.inflations, default=0) > _COLLINEAR
    if collinear or objective.ranks() != widths or any(g.factor.n_levels < _FEW_LEVELS for g in form.groups):
        size = sum(k * (k + 1) // 2 for k in widths)
        affordable = int(_BUDGET / (cost + 30 * size**3))
        count = min(_MOST_RESTARTS, 3 * size - 1, affordable)
        scattered = islice(_starts(widths, form.inflations), max(count, 2 * collinear))
        for start in chain(scattered, islice(_departures(form, best[0][:size]), affordable)):
            latest = climb(np.concatenate([start, best[0][size:]]))
            if latest[1] > best[1] + 1e-6:
                best = latest
    if latest is not best:
        objective.maximise(np.inf, best[0])
    return best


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


def _departures(form: StandardForm, point: np.ndarray) -> Iterator[np.ndarray]:
    """The estimate with one term changed, of a factor with few levels: to a large variance along each column alone.

    Such a term can stand in for a fixed effect that the formula lacks, at a maximum far from the others.
    """
    first = 0
    for group in form.groups:
        for k in group.factor.blocks:
            size = k * (k + 1) // 2
            for column in np.eye(k) if group.factor.n_levels < _FEW_LEVELS and len(point) > 1 else []:
                large = np.diag(0.01 + 1000 * column)[_lower(k)]
                yield np.concatenate([point[:first], large, point[first + size :]])
            first += size


def _starts(widths: list[int], inflations: list[float]) -> Iterator[np.ndarray]:
    """All variances large, then all small, then a fixed scatter of sizes and directions."""
    unit = [v * (a == b) for k, v in zip(widths, inflations, strict=True) for a in range(k) for b in range(a + 1)]
    for size in (10, 0.02):
        yield size * np.array(unit)
    generator = np.random.default_rng(0)
    while True:
        roots = [generator.normal(size=(k, k + 1)) * np.exp(generator.normal(-1, 2, k + 1)) for k in widths]
        yield np.concatenate([(root @ root.T)[_lower(len(root))] for root in roots])
