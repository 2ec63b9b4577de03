"""Maximum likelihood for stochastic volatility."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from hbcore._fits import LikelihoodFit
from hbcore._optimise import Step, bounded_step, central_differences, newton, stencil
from hbcore._protected import protected
from hbcore._report import Report
from hbcore._runtime import ConvergenceWarning, single_blas_thread, warn
from hbcore.distributions.fitting import checksum
from hbcore.statespace.volatility.likelihood import Likelihood, Path
from hbcore.statespace.volatility.problem import Problem
from hbcore.statespace.volatility.results import Volatility

if TYPE_CHECKING:
    import pandas as pd

_SPACING = 1e-3
_STARTS = [(0.98, 0.12), (0.9, 0.35), (0.3, 0.7), (-0.5, 0.3)]  # of phi and sigma
_RIVAL = 12  # a year or two of returns often has several maxima, so a start this far below the best is searched too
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
    _path: np.ndarray  # the mean and sd of h in its Gaussian approximation, on each day and the one after the last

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

    @property
    def _values(self) -> dict[str, np.ndarray]:
        names, estimates = self._problem.names, self.estimates.to_numpy()
        return dict(zip(names, estimates, strict=False)) | {"beta": estimates[len(names) :]}

    def _quantiles(self, scores: np.ndarray, first: int) -> np.ndarray:
        """Of h on the days from `first` to the one after the last, at these standard normal quantiles."""
        shift, values = 2 * np.log(self._problem.unit), self._values
        q = Path(self._path[0] - shift, self._path[1])
        return Likelihood(self._problem).quantiles(values | {"mu": values["mu"] - shift}, q, scores, first) + shift

    def _log_variances(self, tail: float) -> np.ndarray:
        return self._quantiles(special.ndtri([0.5, tail, 1 - tail]), 0)[:-1]

    def _tomorrow(self, paths: int, generator: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
        scores = np.linspace(-6, 6, 61)
        h_next = np.interp(
            generator.standard_normal(paths), scores, self._quantiles(scores, self._path.shape[1] - 1)[0]
        )
        return {name: value[None] for name, value in self._values.items()} | {"h_next": h_next}, np.zeros(paths, int)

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


class _Maximum(NamedTuple):
    height: float
    x: np.ndarray
    q: Path
    curvature: np.ndarray
    converged: bool


def fit(problem: Problem) -> VolatilityFit:
    import pandas as pd

    likelihood = Likelihood(problem)
    names = [*problem.names, *(f"beta[{name}]" for name in problem.columns)]
    if problem.seen.sum() < 3 * len(names):
        raise ValueError(f"{problem.seen.sum()} returns are too few to estimate {len(names)} parameters; use sample()")
    lower, upper = np.array([_BOUNDS.get(name, (-100, 100)) for name in names], float).T
    latest: dict[str, Any] = {}
    best: _Maximum | None = None

    def propose(x: np.ndarray, here: tuple[float, Path]) -> Step:
        changes = np.array([likelihood.near(point, here[1]) for point in x + stencil(len(x), _SPACING)]) - here[0]
        gradient, latest["curvature"] = central_differences(changes, len(x), _SPACING)
        latest["step"] = bounded_step(x, gradient, latest["curvature"], (lower, upper))
        if best is not None and here[0] < best.height:
            gap = x + latest["step"].move - best.x
            if np.abs(gap).max() < 1 and 0 <= gap @ best.curvature @ gap < 1:  # it is heading for the same maximum
                return Step(gap, 0.0)
        return latest["step"]

    with single_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        starts = [likelihood.start(*start) for start in _STARTS]
        heights, paths = zip(*(likelihood.at(x, 0.05) for x in starts), strict=True)
        for i in [0, *(i for i in range(1, len(starts)) if heights[i] > max(heights) - _RIVAL)]:
            likelihood.latest = paths[i]
            x, (height, q) = newton(
                likelihood.at, propose, starts[i], tolerance=2e-3, bounds=(lower, upper), most_steps=60
            )
            if best is None or height > best.height + 0.01:
                best = _Maximum(height, x, q, latest["curvature"], bool(latest["step"].decrement < 0.1))
        assert best is not None
        _, x, q, curvature, converged = best
        loglik = likelihood.exact(x, q)
    if not converged:
        warn("The volatility fit stopped short of a maximum; use sample(), or simpler errors.", ConvergenceWarning)

    def reported(x: np.ndarray) -> np.ndarray:
        return np.hstack(list(likelihood.values(x).values()))

    free = (lower < x) & (x < upper)
    slopes = np.array([reported(x + step) - reported(x - step) for step in 1e-5 * np.eye(len(x))[free]]) / 2e-5
    sizes, axes = np.linalg.eigh(curvature[np.ix_(free, free)])
    se = np.where(free, np.sqrt((slopes.T @ axes) ** 2 @ (1 / np.maximum(np.abs(sizes), 1e-12))), np.nan)
    estimates, log_unit = reported(x), np.log(problem.unit)
    estimates[0] += 2 * log_unit
    loglik = float(loglik - problem.seen.sum() * log_unit)
    path = np.array([q.mean + 2 * log_unit, q.sd])
    return VolatilityFit(
        problem, pd.Series(estimates, names, name="estimate"), pd.Series(se, names, name="se"), loglik, converged, path
    )
