"""The likelihood of a stochastic volatility model, and the distribution of its path given the parameters.

The path is integrated out by a Gaussian q that is fitted to the days by Gauss-Hermite quadrature. With R the log of the
joint density over q, the log-likelihood is log E exp(R) = E R + var(R) / 2 + ..., of which the first term is the
variational bound. A search uses two terms: the second removes most of that bound's bias in sigma. At the estimates,
q is weighted by exp(R) on a grid. With leverage and heavy tails together, the normal part of an error is taken to be
normal given the error; that is the only approximation left.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.linalg.lapack import dtbtrs

from hbcore._native.linalg.tridiagonal import Tridiagonal
from hbcore._native.volatility.grid import reweigh
from hbcore._native.volatility.state import chain_of
from hbcore._runtime import stop_if_abandoned
from hbcore.distributions import GH, GIG
from hbcore.statespace.volatility.problem import Problem

_NODES, _WEIGHTS = special.roots_hermitenorm(4)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
# From values at the nodes to the coefficients of the Hermite polynomials of degrees 0 to 3.
_HERMITE = np.array([special.eval_hermitenorm(k, _NODES) * _WEIGHTS / special.factorial(k) for k in range(4)])
_LEGENDRE = special.roots_legendre(12)
_REACH, _FINEST = 7, 0.04  # of the grid and its spacing, in sds of q
_WINDOW, _MARGIN = 2000, 150  # days on the grid at once, and on either side of those; beyond that, q stands in


class Path(NamedTuple):
    """The Gaussian q. Given the day before, a day has this `slope` on it and the sd `step_sd`."""

    mean: np.ndarray
    sd: np.ndarray
    slope: Any = None
    step_sd: Any = None
    days: Any = None  # the arrays from which `Tridiagonal` made it


class Likelihood:
    """In the problem's unit, over the days and one more. The coordinates are unbounded, and of a scale near one."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._n = problem, len(problem.y) + 1
        self._gaussian = Tridiagonal(self._n)
        self._seen, self._y = np.append(problem.seen, False), np.append(problem.y, 0)
        self._X = np.vstack([problem.X, np.zeros(len(problem.columns))])
        self._is_coarse = np.zeros(self._n, bool)  # otherwise the value that stands for a zero serves
        self._is_coarse[problem.zeros] = problem.resolution > 0.1 * np.median(np.abs(problem.y[problem.seen]))
        self._lower = {name: problem.natural(name).domain[0] for name in problem.names}
        self.latest = Path(np.zeros(self._n), np.full(self._n, 0.3))

    def values(self, x: np.ndarray) -> dict[str, Any]:
        problem = self.problem
        values: dict[str, Any] = {
            name: np.tanh(own) if lower == -1 else own if lower == -np.inf else lower + np.exp(own)
            for (name, lower), own in zip(self._lower.items(), x, strict=False)
        }
        return values | {"beta": problem.beta_start + problem.unit * problem.whitener @ x[len(values) :]}

    def start(self, phi: float, sigma: float) -> np.ndarray:
        known = {"phi": np.arctanh(phi), "sigma": np.log(sigma), "df": 2, "shape": 1.5, "lam": -0.5}
        known["mu"] = -0.5 * sigma**2 / (1 - phi**2)
        return np.array([known.get(name, 0) for name in self.problem.names] + [0.0] * len(self.problem.columns))

    def _days(self, values: dict[str, Any], h: np.ndarray, days: slice = slice(None)) -> tuple[np.ndarray, ...]:
        """For each h, shaped (node, day): the log-density of the return, and the mean and variance of z."""
        seen, residual, inverse_sd = self._seen[days], self._y[days] - self._X[days] @ values["beta"], np.exp(-0.5 * h)
        loglik, z, variance = self._errors(values, residual * inverse_sd)
        if (own := self._is_coarse[days]).any():
            # The mean density over a zero's interval, by Gauss-Legendre quadrature in asinh(error).
            half, centre = self.problem.resolution, residual[own] + self.problem.origin - self._y[days][own]
            low, high = (np.arcsinh((centre + side) * inverse_sd[:, own]) for side in (-half, half))
            s = low + (high - low) * (1 + _LEGENDRE[0][:, None, None]) / 2
            logs, means, variances = self._errors(values, np.sinh(s))
            logs += np.log(_LEGENDRE[1][:, None, None] * np.cosh(s) * (high - low) / (4 * half * inverse_sd[:, own]))
            loglik[:, own] = total = special.logsumexp(logs, axis=0)
            shares, variance = np.exp(logs - total), variance + np.zeros_like(z)
            z[:, own] = mean = np.sum(shares * means, axis=0)
            variance[:, own] = np.sum(shares * (variances + (means - mean) ** 2), axis=0)
        return (loglik - 0.5 * h) * seen, z * seen, np.where(seen, variance, 1)

    def _errors(self, values: dict[str, Any], error: np.ndarray) -> tuple[Any, Any, Any]:
        """Their log-density, and the mean and variance of z given each."""
        if self.problem.errors == "normal":
            return -0.5 * (error * error + np.log(2 * np.pi)), error, 0.0
        return _mixture(error, self.problem.leverage, *self.problem.error_parameters(values))

    def _at_nodes(self, values: dict[str, Any], q: Path) -> tuple[np.ndarray, ...]:
        """At the Gauss-Hermite nodes: h, and the same with one variance for each day."""
        h = q.mean + _NODES[:, None] * q.sd
        loglik, z, variance = self._days(values, h)
        return h, loglik, z, _WEIGHTS @ variance if variance.ndim > 1 else variance

    def refitted(self, values: dict[str, Any], q: Path) -> Path:
        _, loglik, z, variance = self._at_nodes(values, q)
        (rise, bend), (z_mean, z_rise) = _HERMITE[1:3] @ loglik, _HERMITE[:2] @ z
        weight, z_slope = np.maximum(-2 * bend, 0) / q.sd**2, z_rise / q.sd
        days = weight, rise / q.sd + weight * q.mean, z_mean - z_slope * q.mean, z_slope, variance
        return Path(*self._gaussian.smooth(_chain(values), days), days)

    def near(self, x: np.ndarray, q: Path) -> float:
        """The log-likelihood, from a q that suits a point close to x."""
        stop_if_abandoned()
        values = self.values(x)
        return sum(self._two_terms(values, self.refitted(values, q)))

    def _two_terms(self, values: dict[str, Any], q: Path) -> tuple[float, float]:
        mu, first, phi, offset, lever, noise = _chain(values).values()
        h, terms, z, z_variance = self._at_nodes(values, q)
        variance = noise + lever**2 * z_variance[:-1]
        following = q.mean[1:] + q.slope[1:] * (h - q.mean)[:, :-1]
        surprise = following - offset - phi * h[:, :-1] - lever * z[:, :-1]
        terms[:, :-1] -= 0.5 * surprise**2 / variance
        narrowing = q.step_sd**2 / np.append(first, variance)
        bound = _WEIGHTS @ terms.sum(axis=1) + 0.5 * np.sum(np.log(narrowing) + 1 - narrowing)
        bound -= 0.5 * (q.mean[0] - mu) ** 2 / first
        # Cubic terms are correlated as the cube of the path; the bend of z meets each step's own noise.
        cubic, bands = _HERMITE[3] @ terms, np.ones((2, self._n))
        bands[1, :-1] = -((q.slope[1:] * q.sd[:-1] / q.sd[1:]) ** 3)
        carried = dtbtrs(bands, cubic, uplo="L", diag="U")[0]
        bends = lever * (_HERMITE[2] @ z[:, :-1]) * q.step_sd[1:] / variance
        return float(bound), float(3 * cubic @ (2 * carried - cubic) + bends @ bends)

    def at(self, x: np.ndarray, tolerance: float = 1e-4) -> tuple[float, Path]:
        values, q, share, before = self.values(x), self.latest, 1.0, np.inf
        for _ in range(200):
            new = self.refitted(values, q)
            distance = max(np.abs(new.mean - q.mean).max(), np.abs(new.sd - q.sd).max())
            if not np.isfinite(distance):
                return -np.inf, q
            if distance < tolerance:
                break
            share, before = max(0.7 * share, 0.2) if distance > 0.8 * before else share, distance
            q = Path(q.mean + share * np.clip(new.mean - q.mean, -1.5, 1.5), q.sd + share * (new.sd - q.sd))
        self.latest = q
        return self.near(x, q), q

    def _on_grid(self, values: dict[str, Any], q: Path, first: int, smooths: bool) -> Iterator[tuple[np.ndarray, ...]]:
        """Window by window: h at the nodes, their probabilities, and each day's part of log E exp(R) - E R."""
        chain = _chain(values)
        step_sds = np.append(q.step_sd[1:] / q.sd[1:], 1)  # into the next day, in q's standard units
        for start in range(first, self._n, _WINDOW):
            stop_if_abandoned()
            days = slice(max(start - _MARGIN, 0), min(start + _WINDOW + _MARGIN * smooths, self._n))
            following, step_sd = np.minimum(np.arange(days.start, days.stop) + 1, self._n - 1), step_sds[days]
            blurred = np.clip(step_sd, _FINEST, 1)  # the trapezoid rule needs a node for each sd of a step
            grid = np.linspace(-_REACH, _REACH, 1 + int(2 * _REACH / min(blurred.min(), 0.4)))
            x, k = np.append(_NODES, grid)[:, None], len(_NODES)  # the first k give E R, as the bound has it
            h = q.mean[days] + x * q.sd[days]
            loglik, z, _ = self._days(values, h, days)
            weight, pull, shock, slope, z_variance = (own[days] for own in q.days)
            misfit = loglik - h * (pull - 0.5 * weight * h)
            # The true step over q's linear one is exp(tilt (the next h - middle)), which shifts q's own step.
            sd = q.sd[following]
            mean = q.slope[following] * q.sd[days] / sd * x
            lever, line = chain["lever"], shock + slope * h
            tilt = lever * (z - line) / (chain["variance"] + lever**2 * z_variance)
            middle = chain["offset"] + chain["slope"] * h + 0.5 * lever * (z + line)
            misfit += tilt * (q.mean[following] + sd * mean - middle)
            misfit -= _WEIGHTS @ misfit[:k]
            weights, means = np.exp(misfit + 0.5 * (tilt * sd * step_sd) ** 2), mean + tilt * sd * step_sd**2
            means *= np.sqrt(
                1 - (blurred**2 - step_sd**2) / np.maximum(1 - step_sd**2, 0.5)
            )  # so that a blurred step keeps q's variance
            chances, gains = reweigh(grid, weights[k:].T.copy(), means[k:].T.copy(), blurred, smooths)
            kept = slice(start - days.start, start - days.start + _WINDOW)
            yield h[k:].T[kept], chances[kept], gains[kept]

    def exact(self, x: np.ndarray, q: Path) -> float:
        """As `near`, with all the terms."""
        values = self.values(x)
        q = self.refitted(values, q)
        return self._two_terms(values, q)[0] + sum(gains.sum() for *_, gains in self._on_grid(values, q, 0, False))

    def quantiles(self, values: dict[str, Any], q: Path, scores: np.ndarray, first: int) -> np.ndarray:
        """Of each day's h from `first` on, given all the returns, at these standard normal quantiles."""
        found = []
        for h, chances, _ in self._on_grid(values, self.refitted(values, q), first, first < self._n - 1):
            # Midway between nodes, by the Euler-Maclaurin formula. Its normal score is nearly linear in h.
            below = chances.cumsum(axis=1)[:, :-1] + np.diff(chances) / 24
            known, rows = special.ndtri(np.clip(below, 1e-13, 1 - 1e-13)), np.arange(len(h))[:, None]
            left = np.clip((known[:, None] < scores[:, None]).sum(axis=2) - 1, 0, known.shape[1] - 2)
            share = (scores - known[rows, left]) / np.maximum(known[rows, left + 1] - known[rows, left], 1e-9)
            found.append(h[rows, left] + (0.5 + np.clip(share, 0, 1)) * (h[:, 1:2] - h[:, :1]))
        return np.concatenate(found)


def _chain(values: dict[str, Any]) -> dict[str, float]:
    return chain_of(*(values.get(name, 0) for name in ("mu", "phi", "sigma", "rho")))


def _mixture(error: np.ndarray, leverage: bool, *parameters: np.ndarray) -> tuple[Any, Any, Any]:
    lam, chi, psi, skew, sd = (float(own[0]) for own in parameters)
    centred = error * sd + skew
    loglik = GH(lam, chi, psi, 0.0, skew).logpdf(centred)
    if not leverage:
        return loglik + np.log(sd), error, 0.0

    def moment(order: float) -> np.ndarray:
        """Of w given the error. Weighting by a power of w only changes lam."""
        tilted = GH(lam + order, chi, psi, 0.0, skew).logpdf(centred)
        return GIG(lam, chi, psi).moment(order) * np.exp(tilted - loglik)

    z, square = centred * moment(-0.5), centred**2 * moment(-1)
    if skew:
        z, square = z - skew * moment(0.5), square - 2 * skew * centred + skew**2 * moment(1)
    return loglik + np.log(sd), z, square - z * z
