"""The maximum of expectation propagation's likelihood plus its pairwise correction.

The correction has no cheap gradient, but over a few standard errors it is close to linear. So differences give its
slopes along the few directions that change the shapes of the rows' tilted distributions, and the search adds the plane.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations_with_replacement

import numpy as np

from hbcore._native.fitting.cumulants import pairwise_correction
from hbcore._native.fitting.expectation_propagation import ExpectationPropagation
from hbcore.formula.design import spans_of
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.parameters.table import triangle, unpack

_STEP = 0.02  # relative, or on the scale of the link
_SITE_ERROR = 1e-4  # a small share of what a step does to the sites
_FEW = 3  # columns of a term, or scalars, that are each given directions of their own
_STEEPEST = 2  # the correction's slope by a log variance, over its size: that of a square
_NEGLIGIBLE = 0.05  # this and the next are moves of the maximum, in standard errors
_NEAR = 1.5
_MOST_ROUNDS = 3
_TRIAL_STEPS = 8  # of a search with a new plane, which need have no maximum
_SETTLED = 1e-6  # a gain


def corrected(
    objective: ExpectationPropagation, form: StandardForm, search: Callable[[np.ndarray], End], end: End
) -> tuple[End, np.ndarray]:
    """From near the uncorrected maximum, where the objective is. Also returns the plane, which the objective gets."""
    (point, value, gain), features = end, objective.features
    plane, size = np.zeros(1 + len(point)), pairwise_correction(objective)
    curvature = objective.expand(point)[2]
    for _ in range(_MOST_ROUNDS if math.isfinite(size + gain) and _may_move(form, point, curvature, size) else 0):
        probes = point + _STEP * np.array(list(_directions(form, objective, point)))
        changes, here = _corrections_at(objective, probes) - size, features(point)
        if not np.isfinite(changes).all():
            break
        slopes = np.linalg.lstsq([features(probe) - here for probe in probes], changes)[0]
        objective.use_correction(trial := np.r_[size - slopes @ here, slopes])
        objective.most_steps = _TRIAL_STEPS
        moved, moved_value, moved_gain = search(point)
        objective.most_steps = 0
        moved_size = pairwise_correction(objective) if math.isfinite(moved_value + moved_gain) else math.nan
        moved_value -= (on_plane := trial[0] + slopes @ features(moved))
        # Where the likelihood is flat, as with no extra zeros, any slope leads off until rounding swamps the value.
        is_credible = abs(on_plane - moved_size) < 10 * (1 + abs(size))
        if not (is_credible and moved_value + moved_size > value + size - 0.01):  # the plane led too far
            break
        is_near = (moved - point) @ curvature @ (moved - point) < _NEAR**2
        point, value, gain, size, plane = moved, moved_value, moved_gain, moved_size, trial
        if is_near:
            break
    if not plane.any() or gain > _SETTLED:
        objective.use_correction(plane)
        point, value, gain = search(point)
        if not math.isfinite(value) or not math.isfinite(size := pairwise_correction(objective)):
            return (point, value, gain), plane
    plane[0] = size - plane[1:] @ features(point)
    objective.use_correction(plane)
    return (point, objective.settle(point), gain), plane


def _corrections_at(objective: ExpectationPropagation, points: np.ndarray) -> np.ndarray:
    tolerance, objective.tolerance = objective.tolerance, _SITE_ERROR
    found = [pairwise_correction(objective) if math.isfinite(objective.value(point)) else math.nan for point in points]
    objective.tolerance = tolerance
    return np.array(found)


def _may_move(form: StandardForm, point: np.ndarray, curvature: np.ndarray, size: float) -> bool:
    """Whether a correction of this size could move the maximum, were it all due to the least known term."""
    informations = [point[span] @ curvature[span, span] @ point[span] for span in _spans(form)]
    return not _STEEPEST * abs(size) < _NEGLIGIBLE * math.sqrt(max(min(informations), 1))


def _spans(form: StandardForm) -> list[slice]:
    """Of each term's covariance in a point."""
    return spans_of(k * (k + 1) // 2 for k in form.widths)


def _directions(form: StandardForm, objective: ExpectationPropagation, point: np.ndarray) -> Iterator[np.ndarray]:
    """Each covariance grows within its rank, and each scalar shrinks. Each predictor shifts, and spreads out."""

    def placed(places: slice | np.ndarray, values: np.ndarray | float) -> np.ndarray:
        direction = np.zeros(len(point))
        direction[places] = values
        return direction

    spans, first_fixed = _spans(form), len(point) - form.n_dense
    for span, k, rank in zip(spans, form.widths, objective.ranks(), strict=True):
        if k <= _FEW:
            sizes, axes = np.linalg.eigh(unpack(point[span]))
            for a, b in combinations_with_replacement((axes * np.sqrt(sizes.clip(0))).T[k - rank :], 2):
                yield placed(span, np.outer(a + b, a + b)[triangle(k)] / 4)
        elif rank:
            yield placed(span, point[span])
    scalars = np.arange(spans[-1].stop, first_fixed)
    for own in scalars[:, None] if len(scalars) <= _FEW else [scalars]:
        yield placed(own, -point[own])  # inwards, since a correlation may be on its bound
    counts = [own.n_dense for own in form.predictors.values()] or [form.n_dense]
    for own in np.split(np.arange(first_fixed, len(point)), np.cumsum(counts)[:-1]):
        if len(own):
            yield placed(own[:1], 1.0)  # the first whitened column is the intercept, if there is one
        if len(own) > 1:
            yield placed(own[1:], point[own[1:]] / (np.linalg.norm(point[own[1:]]) + 1e-300))
