"""Maximum likelihood for the GIG law: an exponential family, so its log-likelihood is concave."""

from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import as_real
from .base import Values, require
from .fitting import Fit, covariance_of, is_proper, normaliser, observations, root_or_nan
from .gig import GIG
from .newton import Chart, has_converged, maximise, onto_edges


class _Point:
    """For data of geometric mean 1, whose statistics are the mean of 1/x - 1, the mean of x - 1, and their number."""

    def __init__(self, statistics: tuple[float, float, int], mixing: np.ndarray) -> None:
        self.statistics, self.mixing, self.value = statistics, mixing, -np.inf
        (down, up, n), (lam, chi, psi) = statistics, mixing
        if is_proper(lam, chi, psi):
            log_mass, self.mean, self.cov = normaliser(lam, chi, psi)
            self.value = -n * (0.5 * (chi * down + psi * up + (chi**0.5 - psi**0.5) ** 2) + log_mass)

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        down, up, n = self.statistics
        return -n * (np.array([0, (1 + down) / 2, (1 + up) / 2]) + self.mean), -n * self.cov

    def moved(self, mixing: np.ndarray, step: np.ndarray | None = None) -> Self:
        return type(self)(self.statistics, mixing)

    def polished(self) -> Self:
        return self


def _standard_errors(point: _Point, free: np.ndarray, units: np.ndarray) -> dict[str, Values]:
    cov = covariance_of(point.derivatives()[1], free & (point.mixing > [-np.inf, 0, 0]))
    return dict(zip(("lam", "chi", "psi"), units * root_or_nan(np.diag(cov)), strict=True))


def fit_gig(x: ArrayLike, lam: float | None) -> Fit[GIG]:
    data = observations(x, 1)
    require(data > 0, "x", data, "positive")
    logs = np.log(data)
    centre = logs.mean()
    logs -= centre
    if logs.std() < 1e-6:
        raise ValueError("x must vary, by at least a millionth of its size, for a GIG law to be fitted")
    down, up = np.expm1(-logs).mean(), np.expm1(logs).mean()
    omega = 1 / (down + up + down * up)  # the inverse Gaussian's estimate
    scale = np.sqrt((1 + up) / (1 + down))
    start = np.array([-0.5 if lam is None else as_real("lam", lam), omega * scale, omega / scale])
    chart = Chart(np.array([-np.inf, 0, 0]), np.array([lam is None, True, True]))
    model = maximise(_Point((down, up, len(data)), start), chart)
    point, converged = onto_edges(model.point, chart), has_converged(model)
    units = np.exp([0, centre, -centre])
    dist = GIG(*point.mixing * units)
    errors = partial(_standard_errors, point, chart.free, units)
    return Fit(dist, float(dist.logpdf(data).sum()), len(data), int(chart.free.sum()), converged, "gig", errors)
