"""Random walks of the first and the second order, at any times (Lindgren and Rue, 2008)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._native.terms.precision import Precision
from hbcore._runtime import warn
from hbcore.formula import GroupingFactor
from hbcore.mixed.fields.field import Conditionals, ContinuousField, conditionals, pinned
from hbcore.mixed.fields.times import check_times, elapsed, typical_gap

_MOST_FILLERS = 200  # times that carry a walk to the furthest new one


class Walk(ContinuousField):
    """The effects are orthogonal to the polynomials below the order, and the geometric mean of their variances is one
    (Sorbye and Rue, 2014). Times that lie very close together share a level, as they would cost the precision's digits.
    """

    order: int
    resolution: float  # the share of the span within which times may be merged
    most_steps: float  # across the span, beyond which the precision would have no digits left

    def __init__(self, factor: GroupingFactor, graph: Any = None) -> None:
        check_times(factor.variable_levels[0], factor.name)
        self.factor, times = factor, elapsed(factor.variable_levels[0], factor.variable_levels[0])
        if len(times) < self.order + 2:
            raise ValueError(f"{factor.name} needs at least {self.order + 2} distinct times, and has {len(times)}")
        self._least_gap = min(self.resolution * np.ptp(times), typical_gap(np.diff(np.sort(times))) / 2)
        if np.ptp(times) > self.most_steps * typical_gap(np.diff(np.sort(times))):
            warn(
                f"{factor.name} rounds its times to {self.most_steps:,.0f} even steps, as it cannot be computed on "
                "more. For waves shorter than some twenty of those, use matern() or a StateSpace trend."
            )
        self._least_gap = max(self._least_gap, np.ptp(times) / self.most_steps)
        knots, self.places = self._knots(times)
        self.points, is_first = knots[:, None], np.bincount(self.places, self.first_levels) > 0
        variances = self._precision(knots[is_first], 1.0).at().variances()
        self._rate = float(np.exp(-np.log(variances).mean()))  # of the variance
        self.part = self._precision(knots, self._rate, is_first)

    def coordinates(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return elapsed(self.factor.variable_levels[0], columns[0])[:, None]

    def _knots(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if np.diff(np.unique(times)).min() < self._least_gap:
            times = times.min() + np.round((times - times.min()) / self._least_gap) * self._least_gap
        knots, places = np.unique(times, return_inverse=True)
        return knots, places.astype(np.int32)

    def _intrinsic(self, knots: np.ndarray, rate: float) -> Any:
        def differences(m: int) -> Any:
            return sparse.eye_array(m - 1, m, k=1) - sparse.eye_array(m - 1, m)

        m, gaps = len(knots), np.diff(knots)
        contrasts, variances = differences(m), gaps
        if self.order == 2:
            contrasts, variances = differences(m - 1) @ (contrasts / gaps[:, None]), (gaps[1:] + gaps[:-1]) / 2
        return contrasts.T @ (contrasts / (rate * variances[:, None]))

    def _precision(self, knots: np.ndarray, rate: float, within: np.ndarray | None = None) -> Precision:
        within = np.ones(len(knots), bool) if within is None else within
        powers = np.vander((knots - knots[within].mean()) / np.ptp(knots), self.order, increasing=True)
        null = np.ascontiguousarray((powers / np.linalg.norm(powers[within], axis=0)).T)
        return pinned(self._intrinsic(knots, rate), null, np.array([0, len(knots) - 1][: self.order]), within)

    def conditionals(self, theta: np.ndarray, effects: np.ndarray, has_constant: bool) -> Conditionals:
        return conditionals(self._intrinsic(self.points[:, 0], self._rate), effects, has_constant)

    def neighbours(self, targets: np.ndarray) -> np.ndarray:
        """As many on each side as the order, of which those beyond an end repeat that end."""
        after = self.points[:, 0].searchsorted(targets[:, 0])
        return (after[:, None] + np.arange(-self.order, self.order)).clip(0, len(self.points) - 1)

    def extended(self, targets: np.ndarray) -> tuple[Precision, np.ndarray]:
        knots, times = self.points[:, 0], np.r_[self.points[:, 0], targets[:, 0]]
        for end, inner, furthest in (knots[0], knots[1], times.min()), (knots[-1], knots[-2], times.max()):
            count = min(round((furthest - end) / (end - inner)), _MOST_FILLERS)
            times = np.r_[times, np.linspace(end, furthest, count, endpoint=False)]
        knots, places = self._knots(times)
        return self._precision(knots, self._rate), places[: len(self.points) + len(targets)]


class FirstOrderWalk(Walk):
    order, resolution, most_steps = 1, 1e-7, np.inf

    def krige(self, targets: np.ndarray, neighbours: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A Brownian bridge, or beyond an end a Brownian motion."""
        precisions = 1 / (np.abs(self.points[neighbours, 0] - targets) + 1e-300)
        precisions[neighbours[:, 0] == neighbours[:, 1], 0] = 0
        return precisions / precisions.sum(axis=1, keepdims=True), self._rate / precisions.sum(axis=1)


class SecondOrderWalk(Walk):
    order, resolution, most_steps = 2, 5e-4, 10_000

    def krige(self, targets: np.ndarray, neighbours: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the three changes of slope that a further knot would enter. Beyond an end the last step is repeated."""
        knots = np.insert(self.points[neighbours, 0], 2, targets[:, 0], axis=1)
        gaps, contrasts = np.diff(knots), np.zeros((len(knots), 3, 5))
        gaps[:, 1:3] = np.where(np.abs(gaps[:, 1:3]) < 1e-9 * self._least_gap, 1e-9 * self._least_gap, gaps[:, 1:3])
        for i in range(3):
            exists = (gaps[:, i] > 0) & (gaps[:, i + 1] > 0)
            left, right = gaps[exists, i], gaps[exists, i + 1]
            own = np.column_stack([1 / left, -1 / left - 1 / right, 1 / right])
            contrasts[exists, i, i : i + 3] = own / np.sqrt((left + right) / 2)[:, None]
        row = np.einsum("ni,nij->nj", contrasts[:, :, 2], contrasts)
        weights, variances = -np.delete(row, 2, axis=1) / row[:, [2]], 1 / row[:, 2]
        for is_beyond, far, step in (gaps[:, 2] < 0, gaps[:, 1], gaps[:, 0]), (gaps[:, 1] < 0, gaps[:, 2], gaps[:, 3]):
            variances[is_beyond] = (far * (far + step) * (2 * far + step) / 6)[is_beyond]
        return weights, self._rate * variances
