"""The limit of the GH family in which, along one direction, all the variance comes from beta w: a shifted GIG.

The likelihood of skewed data with light tails often rises all the way to it, so it is fitted in its own right. That
direction gives each row's w, and the other directions are then a regression on w with weights 1 / w.
"""

from typing import Self

import numpy as np

from .fitting import is_proper, normaliser
from .gh_likelihood import GHPoint, unimodular_root
from .gh_problem import Family
from .newton import Chart, Model, has_converged, maximise, onto_edges

_NORMAL_SHARE = 1e-5  # of the variance, in the member that stands for the limit
_LEAST_CLEARANCE = 1e-3  # in standard deviations; with the support's end on an observation, the density can spike
_MOST_DIRECTIONS = 6
_MOST_WORK = 2e8  # n d^3, summed over the directions


class LimitPoint:
    """For y shaped (d, n) with mean 0 and covariance I, v = 1 + c.y follows GIG(*mixing).

    The coordinates after those three stretch c by their exponential, and turn it. With M the mean of (1, y)(1, y)' / v,
    the regression and the Jacobian add log((M[0, 0] - 1) / det M) / 2 - (d - 1)(1 + log v) / 2 for each row.
    """

    def __init__(self, y: np.ndarray, mixing: np.ndarray, c: np.ndarray) -> None:
        self.y, self.mixing, self.c, self.value = y, mixing, c, -np.inf
        (d, n), (lam, chi, psi), shift = y.shape, mixing, c @ y
        self.v, self.powers = 1 + shift, np.array([lam - (d + 1) / 2, chi, psi])
        if is_proper(lam, chi, psi) and self.v.min() > _LEAST_CLEARANCE * np.linalg.norm(c):
            log_mass, self.mean, self.cov = normaliser(lam, chi, psi)
            self.excess, self.rows = np.mean(shift**2 / self.v), np.vstack([np.ones(n), y])
            self.moments = self.rows / self.v @ self.rows.T / n
            self.statistics = np.array([np.log1p(shift).mean(), -0.5 * (1 + self.excess), -0.5])
            rest = np.log(self.excess) - np.linalg.slogdet(self.moments)[1] - (d - 1)
            self.value = n * (self.statistics @ self.powers + rest / 2 + np.sqrt(chi * psi) - log_mass)

    def _axes(self) -> np.ndarray:
        """Rows as long as c: c itself, then others at right angles."""
        return np.vstack([self.c, np.linalg.norm(self.c) * np.linalg.svd(self.c[None])[2][1:]])

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        v, n, (power, chi, _) = self.v, len(self.v), self.powers
        rates = self._axes() @ self.y / v  # of log v
        white = np.linalg.solve(np.linalg.cholesky(self.moments), self.rows) / np.sqrt(v)
        leverages, of_excess = np.square(white).sum(axis=0), -(rates / v).mean(axis=1)
        of_moments = np.array([(white * rate @ white.T).ravel() for rate in rates]) / n
        pulls = (1 / self.excess - chi) / (2 * v) - leverages / 2
        slope = rates @ (power - pulls) / n
        bend = rates * (2 * pulls - power) @ rates.T / n
        bend += (of_moments @ of_moments.T - np.outer(of_excess, of_excess) / self.excess**2) / 2
        bend[0] += slope
        bend[1:, 0] += slope[1:]
        mixed = np.array([rates.mean(axis=1), -of_excess / 2, 0 * slope])
        return n * np.r_[self.statistics - self.mean, slope], n * np.block([[-self.cov, mixed], [mixed.T, bend]])

    def moved(self, mixing: np.ndarray, step: np.ndarray | None = None) -> Self:
        return type(self)(
            self.y, mixing, self.c if step is None else np.exp(step[0]) * np.r_[1, step[1:]] @ self._axes()
        )

    def polished(self) -> Self:
        return self

    def member(self, x: np.ndarray, factor: np.ndarray) -> GHPoint:
        """The GH distribution next to this limit, for the x that is its mean plus factor @ y."""
        roots = np.sqrt(self.v)
        predictors = np.array([1 / roots, roots])
        mu, drift = coefficients = np.linalg.lstsq(predictors.T, (x / roots).T)[0]
        residuals, along = x / roots - coefficients.T @ predictors, factor @ self.c / np.linalg.norm(self.c)
        root, sd = unimodular_root(residuals @ residuals.T / len(roots) + _NORMAL_SHARE * np.outer(along, along))
        return GHPoint(x, False, self.mixing * [1, sd**2, sd**-2], mu, drift / sd**2, root)


def _skewed_directions(y: np.ndarray, count: int) -> list[np.ndarray]:
    """Those at which the skewness has its highest peaks, by power iteration from the farthest observations."""
    directions = y[:, np.argsort(np.square(y).sum(axis=0))[-4 * count :]].T
    for _ in range(40):
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        pulls = np.square(directions @ y) @ y.T / y.shape[1]
        skewness = np.vecdot(pulls, directions)
        directions = pulls + (0.5 * np.abs(skewness[:, None]) + 1e-9) * directions
    found: list[np.ndarray] = []
    for direction in directions[np.argsort(-skewness)]:
        unit = direction / np.linalg.norm(direction)
        if all(abs(unit @ other) < 0.95 for other in found):
            found.append(unit)
    return found[:count]


def near_limits(like: GHPoint, family: Family) -> list[tuple[GHPoint, Model[LimitPoint]]]:
    """The members next to the limits at which the likelihood peaks. One search starts where `like` is skewed."""
    (d, n), centred = like.x.shape, like.x - like.x.mean(axis=1, keepdims=True)
    factor = np.linalg.cholesky(centred @ centred.T / n)
    y, own = np.linalg.solve(factor, centred), np.linalg.solve(factor, like.beta + 1e-100)
    directions = [own / np.linalg.norm(own), *(_skewed_directions(y, _MOST_DIRECTIONS - 1) if d > 1 else [])]
    chart, ends = Chart(np.array([-np.inf, 0, 0]), family.free), []
    for direction in directions[: max(int(_MOST_WORK / (n * d**3)), d == 1)]:
        skewness = np.mean((direction @ y) ** 3)
        towards = np.copysign(1, skewness) * direction
        cv = min(max(abs(skewness) / 2, 0.01), -0.8 / (towards @ y).min())  # that of a gamma distribution as skewed
        start = LimitPoint(y, family.concentrated(cv**-2) + np.array([0, 0.1 * family.has_chi, 0]), cv * towards)
        if start.value > -np.inf and has_converged(model := maximise(start, chart)):
            ends.append((onto_edges(model.point, chart).member(like.x, factor), model))
    return ends
