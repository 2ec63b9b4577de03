"""The limit of the GH laws in which all the variance comes from beta w: a shifted GIG law.

The likelihood of skewed data with light tails often rises all the way to it, so it is fitted in its own right.
"""

from typing import Self

import numpy as np

from .fitting import is_proper, normaliser
from .gh_likelihood import GHPoint
from .gh_problem import Family
from .newton import Chart, Model, has_converged, maximise, onto_edges

_NORMAL_SHARE = 1e-5  # of the variance, in the member that stands for the limit
_LEAST_CLEARANCE = 1e-3  # in standard deviations; with the support's end on an observation, the density can spike


class LimitPoint:
    """For y with mean 0 and variance 1, v = 1 + cv y follows GIG(*mixing). The fourth coordinate is log cv."""

    def __init__(self, y: np.ndarray, mixing: np.ndarray, cv: float) -> None:
        self.y, self.mixing, self.cv, self.value = y, mixing, cv, -np.inf
        lam, chi, psi = mixing
        if is_proper(lam, chi, psi) and 1 / cv + y.min() > _LEAST_CLEARANCE:
            log_mass, self.mean, self.cov = normaliser(lam, chi, psi)
            self.statistics = np.array([np.log1p(cv * y).mean(), -0.5 * np.mean(1 / (1 + cv * y)), -0.5])
            self.value = len(y) * (self.statistics @ [lam - 1, chi, psi] + np.log(cv) + np.sqrt(chi * psi) - log_mass)

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        (lam, chi, _), v = self.mixing, 1 + self.cv * self.y
        rate = (v - 1) / v  # of log v in log cv
        slopes = np.array([rate.mean(), 0.5 * np.mean(rate / v), 0])
        curvature = np.mean(rate / v * (lam - 1 + chi * (0.5 - rate)))
        gradient = np.append(self.statistics - self.mean, 1 + slopes @ [lam - 1, chi, 0])
        return len(v) * gradient, len(v) * np.block([[-self.cov, slopes[:, None]], [slopes, curvature]])

    def moved(self, mixing: np.ndarray, step: np.ndarray | None = None) -> Self:
        return type(self)(self.y, mixing, self.cv if step is None else self.cv * np.exp(step[0]))

    def polished(self) -> Self:
        return self


def near_limit(x: np.ndarray, family: Family) -> list[tuple[GHPoint, Model[LimitPoint]]]:
    """For x shaped (1, n), the member next to the best shifted GIG law, if there is a best."""
    mean, sd = x.mean(), x.std()
    y = (x[0] - mean) / sd
    skewness = np.mean(y * y * y)
    sign = np.copysign(1, skewness)
    cv = min(max(abs(skewness) / 2, 0.01), -0.8 / (sign * y).min())  # that of a gamma law as skewed
    chart = Chart(np.array([-np.inf, 0, 0]), family.free)
    start = LimitPoint(sign * y, family.concentrated(cv**-2) + np.array([0, 0.1 * family.has_chi, 0]), cv)
    if start.value == -np.inf or not has_converged(model := maximise(start, chart)):
        return []
    limit, typical_w = onto_edges(model.point, chart), _NORMAL_SHARE * sd**2
    drift, mixing = np.array([sign * sd / limit.cv]), limit.mixing * [1, typical_w, 1 / typical_w]
    return [(GHPoint(x, False, mixing, mean - drift, drift / typical_w, np.eye(1)), model)]
