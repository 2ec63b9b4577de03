"""Maximum likelihood for the GIG distribution: an exponential family, so its log-likelihood is concave."""

from collections.abc import Callable
from functools import partial
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._checks import as_real
from .base import Continuous, Values, require
from .fitting import Fit, covariance_of, is_proper, normaliser, observations, root_or_nan
from .newton import Chart, has_converged, maximise, onto_edges

C = TypeVar("C", bound=Continuous)


class _Point:
    """For data scaled so that x and 1/x have one mean, e^spread. `mixing` holds chi and psi times that mean.

    The statistics are the mean of log x, the spread, and the number of observations.
    """

    def __init__(self, statistics: tuple[float, float, int], mixing: np.ndarray) -> None:
        self.statistics, self.mixing, self.value = statistics, mixing, -np.inf
        (mean_log, spread, n), (lam, chi, psi) = statistics, mixing
        self.units = np.exp([0, -spread, -spread])
        if is_proper(lam, chi, psi):
            log_mass, self.mean, self.cov = normaliser(*mixing * self.units)
            excess = 0.5 * (chi**0.5 - psi**0.5) ** 2 - (chi * psi) ** 0.5 * np.expm1(-spread)
            self.value = n * (lam * mean_log - excess - log_mass)

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        mean_log, _, n = self.statistics
        gradient = np.array([mean_log, -0.5, -0.5]) - self.mean * self.units
        return n * gradient, -n * self.cov * np.outer(self.units, self.units)

    def moved(self, mixing: np.ndarray, step: np.ndarray | None = None) -> Self:
        return type(self)(self.statistics, mixing)

    def polished(self) -> Self:
        return self


def _standard_errors(point: _Point, free: np.ndarray, units: np.ndarray) -> dict[str, Values]:
    cov = covariance_of(point.derivatives()[1], free & (point.mixing > [-np.inf, 0, 0]))
    return dict(zip(("lam", "chi", "psi"), units * root_or_nan(np.diag(cov)), strict=True))


def fit_gig(kind: Callable[..., C], x: ArrayLike, lam: float | None) -> Fit[C]:
    """`kind` is the class GIG."""
    data = observations(x, 1)
    require(data > 0, "x", data, "positive")
    logs = np.log(data)
    centre = logs.mean()
    logs -= centre
    if not (logs.std() > 1e-6 and np.ptp(logs) < 230):
        raise ValueError("x must vary by at least a millionth of its size, and by a factor of at most 1e100")
    down, up = np.log1p(np.expm1(-logs).mean()), np.log1p(np.expm1(logs).mean())
    spread, shift = (up + down) / 2, (up - down) / 2
    order = 0.0 if lam is None else as_real("lam", lam, above=-1e4, below=1e4)
    start = np.array([order, max(-2 * order, 0) + 0.5 / spread, max(2 * order, 0) + 0.5 / spread])
    chart = Chart(np.array([-np.inf, 0, 0]), np.array([lam is None, True, True]))
    model = maximise(_Point((-shift, spread, len(data)), start), chart)
    point, converged = onto_edges(model.point, chart), has_converged(model)
    units = point.units * np.exp([0, centre + shift, -centre - shift])
    dist = kind(*point.mixing * units)
    errors = partial(_standard_errors, point, chart.free, units)
    return Fit(dist, float(dist.logpdf(data).sum()), len(data), int(chart.free.sum()), converged, "gig", errors)
