"""Coordinates for a search in which the ridge between a field's variance and its range runs along an axis.

Once the range is well beyond the gaps between locations, the data fix little but variance / range^(2 nu) (Zhang, 2004).
Likewise they fix the variance of an autoregression's innovations.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_SMALL = 0.01  # a standard variance
_VANISHED = 1e-9  # a variance's coordinate, below which the slope by its hyperparameter is rounding
_LONGEST_STEP = 2.5  # roughly, in a logarithm
_MOST_OF_ROOM = 0.9  # of the way to a correlation of one, which is the same step in the logarithm of that distance


class Ridge(NamedTuple):
    """`place` is that of a hyperparameter in a chart, `growth` is its `ridge`, and `ends` are those of its domain."""

    covariance: slice
    place: int
    growth: Callable[[float], tuple[float, float]]
    ends: tuple[float, float]


def on_ridge(hyperparameter: Any, first: float, variance: float) -> float:
    """A start beside a held variance. One far above the response's is likely only further along the ridge."""
    from scipy.optimize import brentq

    def excess(place: float) -> float:
        return variance * math.exp(-hyperparameter.ridge(place)[0]) - 1

    last = hyperparameter.to_point(hyperparameter.limits[int(hyperparameter.is_log or first > 0)])
    return first if excess(first) <= 0 else last if excess(last) >= 0 else brentq(excess, first, last)


class Straightened:
    """A chart whose covariances are those of `chart`, over the factors by which they grow along their ridges.

    A lone variance v is then log(1 + v / _SMALL), since Newton's steps in v itself keep overshooting to zero. `lone`
    has the place of each, and the greatest v.
    """

    def __init__(self, chart: Any, ridges: list[Ridge], lone: dict[int, float]) -> None:
        self._chart, self._ridges = chart, ridges
        self._lone, self._highest = np.array(list(lone), int), np.log1p(np.array(list(lone.values())) / _SMALL)
        self.size, self.widths, self.lower, self.upper = chart.size, chart.widths, chart.lower, chart.upper

    def from_chart(self, z: np.ndarray) -> np.ndarray:
        x = self._scaled(z, -1)
        x[self._lone] = np.minimum(np.log1p(x[self._lone] / _SMALL), self._highest)
        return x

    def to_chart(self, x: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[self._lone] = _SMALL * np.expm1(np.minimum(x[self._lone], self._highest))
        return self._scaled(x, 1)

    def _scaled(self, z: np.ndarray, exponent: int) -> np.ndarray:
        z = z.copy()
        for span, place, growth, _ in self._ridges:
            z[span] *= math.exp(exponent * growth(z[place])[0])
        return z

    def value(self, objective: Any, x: np.ndarray) -> float:
        self._latest = x, self.to_chart(x)
        return self._chart.value(objective, self._latest[1])

    def derivatives(self, objective: Any, with_curvature: bool) -> tuple[np.ndarray, Any]:
        (gradient, curvature), (x, z) = self._chart.derivatives(objective, with_curvature), self._latest
        jacobian = np.eye(self.size)
        jacobian[self._lone, self._lone] = _SMALL * np.exp(np.minimum(x[self._lone], self._highest))
        for span, place, growth, _ in self._ridges:
            log_factor, slope = growth(z[place])
            jacobian[span, span] *= math.exp(log_factor)
            jacobian[span, place] = z[span] * slope
        stopped = self._lone[(x[self._lone] >= self._highest) & (gradient[self._lone] > 0)]
        idle = [place for span, place, *_ in self._ridges if np.abs(x[span]).max() < _VANISHED]
        jacobian[:, stopped := [*stopped, *idle]] = 0
        gradient = gradient @ jacobian
        if with_curvature:
            curvature = jacobian.T @ curvature @ jacobian
            curvature[self._lone, self._lone] += np.abs(gradient[self._lone]) / _LONGEST_STEP
            # As the variance vanishes, Newton's step in a hyperparameter grows without limit.
            for place, ends in {ridge.place: ridge.ends for ridge in self._ridges}.items():
                room = abs(ends[int(gradient[place] > 0)] - x[place])
                unit = x[place] - ends[0] if -math.inf < ends[0] < ends[1] == math.inf else 1
                curvature[place, place] += abs(gradient[place]) / min(_LONGEST_STEP * unit, _MOST_OF_ROOM * room)
            curvature[stopped, stopped] = 1
        return gradient, curvature
