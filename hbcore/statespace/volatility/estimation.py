"""Maximum likelihood for stochastic volatility.

The path is integrated out by a Gaussian q that is fitted to the days by Gauss-Hermite quadrature. With R the log of the
joint density over q, the log-likelihood is E R + var(R) / 2 + ..., of which the first term is the variational bound.
The second removes most of that bound's bias in sigma. With leverage and heavy tails together, the normal part of an
error is taken to be normal given the error; that is the only other approximation.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special
from scipy.linalg.lapack import dtbtrs

from hbcore._fits import LikelihoodFit
from hbcore._native.linalg.tridiagonal import Tridiagonal
from hbcore._native.volatility.state import chain_of
from hbcore._optimise import Step, bounded_step, central_differences, newton, stencil
from hbcore._protected import protected
from hbcore._report import Report
from hbcore._runtime import ConvergenceWarning, single_blas_thread, stop_if_abandoned, warn
from hbcore.distributions import GH, GIG
from hbcore.distributions.fitting import checksum
from hbcore.statespace.volatility.problem import Problem
from hbcore.statespace.volatility.results import Volatility

if TYPE_CHECKING:
    import pandas as pd

_NODES, _WEIGHTS = special.roots_hermitenorm(4)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
# From values at the nodes to the coefficients of the Hermite polynomials of degrees 0 to 3.
_HERMITE = np.array([special.eval_hermitenorm(k, _NODES) * _WEIGHTS / special.factorial(k) for k in range(4)])
_SPACING = 1e-3
_STARTS = [(0.98, 0.12), (0.9, 0.35), (0.3, 0.7), (-0.5, 0.3)]  # of phi and sigma
_BOUNDS = {"phi": (-7, 7), "sigma": (-9, 2), "rho": (-4, 4), "df": (-5, 6), "shape": (-5, 6), "skew": (-30, 30)}


@protected("estimates se")
@dataclass(frozen=True, eq=False, repr=False)
class VolatilityFit(LikelihoodFit, Volatility):
    """The `estimates` and their standard errors `se`, by name. One that rests on the edge of its range has NaN."""

    _problem: Problem
    estimates: "pd.Series"
    se: "pd.Series"
    loglik: float
    converged: bool
    _path: np.ndarray  # the mean and sd of h, on each day and the one after the last

    @property
    def n_obs(self) -> int:
        """The days that are not missing."""
        return int(self._problem.seen.sum())

    @property
    def n_parameters(self) -> int:
        """Those that were estimated."""
        return len(self.estimates)

    @property
    def family(self) -> str:
        """The model in a few words, as `compare` labels it."""
        return f"volatility, {self._problem.errors}{', leverage' * self._problem.leverage}"

    @property
    def _checksum(self) -> int:
        return checksum(self._problem.returns[self._problem.seen])

    def _log_variances(self, tail: float) -> np.ndarray:
        mean, sd = self._path[:, :-1, None]
        return mean + sd * special.ndtri([0.5, tail, 1 - tail])

    def _tomorrow(self, paths: int, generator: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
        names, estimates, (mean, sd) = self._problem.names, self.estimates.to_numpy(), self._path[:, -1]
        values = dict(zip(names, estimates[:, None], strict=False)) | {"beta": estimates[None, len(names) :]}
        return values | {"h_next": generator.normal(mean, sd, paths)}, np.zeros(paths, int)

    def _report(self) -> Report:
        report = Report().heading(f"{self._problem.title}, by maximum likelihood")
        report.line(f"{self.n_obs:,} days, log-likelihood {self.loglik:.2f}, AIC {self.aic:.2f}")
        errors = [None if np.isnan(se) else se for se in self.se]
        report.table({"": self.estimates.index, "estimate": self.estimates, "se": errors})
        if note := self._problem.note_on_zeros:
            report.line(note)
        if self._problem.stated:
            report.line("The stated priors were not used.")
        return report if self.converged else report.line("The fit did not converge.")


class _Path(NamedTuple):
    """The Gaussian q. Given the day before, a day has this `slope` on it and the sd `step_sd`."""

    mean: np.ndarray
    sd: np.ndarray
    slope: Any = None
    step_sd: Any = None


class _Likelihood:
    """In the problem's unit, over the days and one more. The coordinates are unbounded, and of a scale near one."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._n = problem, len(problem.y) + 1
        self._gaussian = Tridiagonal(self._n)
        self._seen, self._y = np.append(problem.seen, False), np.append(problem.y, 0)
        self._X = np.vstack([problem.X, np.zeros(len(problem.columns))])
        self._lower = {name: problem.natural(name).domain[0] for name in problem.names}
        self.latest = _Path(np.zeros(self._n), np.full(self._n, 0.3))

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

    def _days(self, values: dict[str, Any], q: _Path) -> tuple[np.ndarray, ...]:
        """At each node of each day: h, the log-density and the mean of z. Then each day's variance of z."""
        h = q.mean + _NODES[:, None] * q.sd
        error = (self._y - self._X @ values["beta"]) * np.exp(-0.5 * h)
        if self.problem.errors == "normal":
            loglik, z, variance = -0.5 * (error * error + np.log(2 * np.pi)), error, 0.0
        else:
            loglik, z, variance = _mixture(error, self.problem.leverage, *self.problem.error_parameters(values))
        return h, (loglik - 0.5 * h) * self._seen, z * self._seen, np.where(self._seen, variance, 1)

    def refitted(self, values: dict[str, Any], q: _Path) -> _Path:
        _, loglik, z, variance = self._days(values, q)
        (rise, bend), (z_mean, z_rise) = _HERMITE[1:3] @ loglik, _HERMITE[:2] @ z
        weight, z_slope = np.maximum(-2 * bend, 0) / q.sd**2, z_rise / q.sd
        days = weight, rise / q.sd + weight * q.mean, z_mean - z_slope * q.mean, z_slope, variance
        return _Path(*self._gaussian.smooth(_chain(values), days))

    def near(self, x: np.ndarray, q: _Path) -> float:
        """The log-likelihood, from a q that suits a point close to x."""
        stop_if_abandoned()
        values = self.values(x)
        mu, first, phi, offset, lever, noise = _chain(values).values()
        q = self.refitted(values, q)
        h, terms, z, z_variance = self._days(values, q)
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
        return float(bound + 3 * cubic @ (2 * carried - cubic) + bends @ bends)

    def at(self, x: np.ndarray, tolerance: float = 1e-4) -> tuple[float, _Path]:
        values, q, share, before = self.values(x), self.latest, 1.0, np.inf
        for _ in range(200):
            new = self.refitted(values, q)
            distance = max(np.abs(new.mean - q.mean).max(), np.abs(new.sd - q.sd).max())
            if not np.isfinite(distance):
                return -np.inf, q
            if distance < tolerance:
                break
            share, before = max(0.7 * share, 0.2) if distance > 0.8 * before else share, distance
            q = _Path(q.mean + share * np.clip(new.mean - q.mean, -1.5, 1.5), q.sd + share * (new.sd - q.sd))
        self.latest = q
        return self.near(x, q), q


def _chain(values: dict[str, Any]) -> dict[str, float]:
    return chain_of(*(values.get(name, 0) for name in ("mu", "phi", "sigma", "rho")))


def _mixture(error: np.ndarray, leverage: bool, *parameters: np.ndarray) -> tuple[Any, Any, Any]:
    """The log-density of errors, the mean of z given each, and its variance for each day."""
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
    return loglik + np.log(sd), z, _WEIGHTS @ (square - z * z)


def fit(problem: Problem) -> VolatilityFit:
    import pandas as pd

    likelihood = _Likelihood(problem)
    names = [*problem.names, *(f"beta[{name}]" for name in problem.columns)]
    if problem.seen.sum() < 3 * len(names):
        raise ValueError(f"{problem.seen.sum()} returns are too few to estimate {len(names)} parameters; use sample()")
    lower, upper = np.array([_BOUNDS.get(name, (-100, 100)) for name in names], float).T
    latest: dict[str, Any] = {}

    def propose(x: np.ndarray, here: tuple[float, _Path]) -> Step:
        changes = np.array([likelihood.near(point, here[1]) for point in x + stencil(len(x), _SPACING)]) - here[0]
        gradient, latest["curvature"] = central_differences(changes, len(x), _SPACING)
        latest["step"] = bounded_step(x, gradient, latest["curvature"], (lower, upper))
        return latest["step"]

    with single_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        x = max((likelihood.start(*start) for start in _STARTS), key=lambda x: likelihood.at(x, 0.05)[0])
        x, (loglik, q) = newton(likelihood.at, propose, x, tolerance=2e-3, bounds=(lower, upper), most_steps=60)
    if not (converged := bool(latest["step"].decrement < 0.1)):
        warn("The volatility fit stopped short of a maximum; use sample(), or simpler errors.", ConvergenceWarning)

    def reported(x: np.ndarray) -> np.ndarray:
        return np.hstack(list(likelihood.values(x).values()))

    free = (lower < x) & (x < upper)
    slopes = np.array([reported(x + step) - reported(x - step) for step in 1e-5 * np.eye(len(x))[free]]) / 2e-5
    sizes, axes = np.linalg.eigh(latest["curvature"][np.ix_(free, free)])
    se = np.where(free, np.sqrt((slopes.T @ axes) ** 2 @ (1 / np.maximum(np.abs(sizes), 1e-12))), np.nan)
    estimates, log_unit = reported(x), np.log(problem.unit)
    estimates[0] += 2 * log_unit
    loglik = float(loglik - problem.seen.sum() * log_unit)
    path = np.array([q.mean + 2 * log_unit, q.sd])
    return VolatilityFit(
        problem, pd.Series(estimates, names, name="estimate"), pd.Series(se, names, name="se"), loglik, converged, path
    )
