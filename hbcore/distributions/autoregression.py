"""The stationary AR(1) process with a GH marginal distribution."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.lapack import dtbtrs
from scipy.special import ndtri

from .._checks import RngLike, as_generator, as_integer, as_real
from .._fits import LikelihoodFit
from .._labels import index_of
from .._protected import protected
from .._report import Report
from .._runtime import ConvergenceWarning, require_memory, warn
from .base import Values, finite
from .fitting import observations
from .gh import GH
from .gh_problem import Family
from .innovation import Innovation

if TYPE_CHECKING:
    import pandas as pd

_SOME_EVIDENCE, _STRONG_EVIDENCE = 3.84, 10.83  # chi-squared on one degree of freedom, at 5% and 0.1%


@dataclass(frozen=True)
class GHAutoregression:
    """X_t = rho X_(t-1) + e_t with independent e_t, such that every X_t follows `marginal`.

    Such e_t exist for 0 <= rho < 1 because GH distributions are self-decomposable, and for negative rho if beta is 0.
    """

    marginal: GH
    rho: float

    def __post_init__(self) -> None:
        if not isinstance(self.marginal, GH):
            raise TypeError(f"marginal must be a GH distribution, not {type(self.marginal).__name__}")
        if self.marginal.batch_shape:
            raise ValueError("marginal must be one distribution, with numbers and not arrays as parameters")
        if as_real("rho", self.rho, above=-1, below=1) < 0 and self.marginal.beta != 0:
            raise ValueError("a negative rho needs a symmetric marginal: set beta to 0")

    @cached_property
    def _innovation(self) -> Innovation:
        return Innovation(self.marginal, self.rho)

    def innovations(self, n: int, *, rng: RngLike = None) -> np.ndarray:
        """n draws of e_t."""
        n, generator = as_integer("n", n), as_generator(rng)
        require_memory(40 * n, f"{n:,} steps", "simulate a shorter stretch")
        if abs(self.rho) < 1e-16:
            return self.marginal.rvs(n, rng=generator)
        return self._innovation.draw(generator, n) if n else np.empty(0)

    def simulate(self, n: int, *, start: float | None = None, rng: RngLike = None) -> np.ndarray:
        """The n values that follow `start`, which by default is drawn from the marginal distribution."""
        generator = as_generator(rng)
        previous = self.marginal.rvs(rng=generator) if start is None else as_real("start", start)
        steps = np.r_[previous, self.innovations(n, rng=generator)]
        bands = np.broadcast_to([[1.0], [-self.rho]], (2, len(steps)))  # the recursion is a bidiagonal system
        return dtbtrs(bands, steps, uplo="L")[0][1:]

    def autocorrelation(self, lag: ArrayLike) -> Values:
        """rho^|lag|, at each lag."""
        return np.power(float(self.rho), np.abs(finite("lag", lag)))

    @staticmethod
    def fit(
        x: ArrayLike, *, family: str = "gh", symmetric: bool = False, lam: float | None = None
    ) -> "AutoregressionFit":
        """Maximise the joint likelihood of the series. The options are those of `GH.fit`.

        A dated series is put in order, and may have gaps. A negative rho needs a symmetric marginal, so the fit keeps
        whichever of the two the data support. Rounded values stand for intervals, and values that are carried forward
        count as missing.
        """
        from .autoregression_fit import maximise

        series, gaps = _in_order(observations(x, 1), index_of(x))
        fit = GH.fit(series, family=family, symmetric=symmetric, lam=lam)
        rho, n_pairs = _lag_one_correlation(series, gaps == 1), np.count_nonzero(gaps == 1)
        if rho < 0 and fit.dist.beta:
            even = GH.fit(series, family=family, symmetric=True, lam=lam)
            for_skew, for_rho = 2 * (fit.loglik - even.loglik), -n_pairs * np.log1p(-(rho**2))
            if min(for_skew, for_rho) > _STRONG_EVIDENCE:
                raise ValueError(
                    f"x is skewed and has a negative autocorrelation ({rho:.2g}), but this process can have only one "
                    "of the two; pass symmetric=True to keep the autocorrelation, or use GH.fit to keep the skew"
                )
            symmetric = bool(for_skew <= max(for_rho, _SOME_EVIDENCE))
            rho, fit = (rho, even) if symmetric else (0.0, fit)
        found = maximise(series, gaps, Family.chosen(family, symmetric, lam, 1), fit.dist, rho)
        if not found.converged:
            warn("the fit stopped short of a maximum; a smaller family may suit the data", ConvergenceWarning)
        process = GHAutoregression(found.marginal, found.rho)
        return AutoregressionFit(process, found.se, found.loglik, found.n_obs, found.n_parameters, found.converged)


def _in_order(series: np.ndarray, index: Any) -> tuple[np.ndarray, np.ndarray]:
    """And the number of periods from each value to the next."""
    rows = None
    if index is not None:
        from .._times import in_time_order

        rows = in_time_order(index, "x")[1]
    rows = np.arange(len(series)) if rows is None else rows
    return series[rows[rows >= 0]], np.diff(np.flatnonzero(rows >= 0))


def _lag_one_correlation(series: np.ndarray, adjacent: np.ndarray) -> float:
    if not adjacent.any():
        raise ValueError("x has no two adjacent periods, so its autocorrelation cannot be estimated")
    centred = series - series.mean()
    before, after = centred[:-1][adjacent], centred[1:][adjacent]
    return float(2 * before @ after / (before @ before + after @ after + centred[0] ** 2 + centred[-1] ** 2))


@protected("se")
@dataclass(frozen=True, repr=False, eq=False)
class AutoregressionFit(LikelihoodFit):
    """A fitted process. `se` has the standard errors of rho and of the marginal's parameters, or NaN on an edge."""

    process: GHAutoregression
    se: dict[str, float]
    loglik: float
    n_obs: int
    n_parameters: int
    converged: bool

    @property
    def rho_se(self) -> float:
        """The standard error of rho."""
        return self.se["rho"]

    @property
    def _estimates(self) -> dict[str, Any]:
        return {"rho": self.process.rho, **self.process.marginal.parameters}

    def confint(self, *, level: float = 0.95) -> "pd.DataFrame":
        """`estimate`, `lower` and `upper`, for rho and the marginal's parameters. The limits are NaN where `se` is.

        In a persistent series they are far from symmetric about the estimates, and chi may have no upper limit.
        """
        import pandas as pd

        limits = self._limits(as_real("level", level, above=0, below=1))
        rows = [[estimate, *limits[name]] for name, estimate in self._estimates.items()]
        return pd.DataFrame(rows, list(limits), ["estimate", "lower", "upper"], float)

    def _limits(self, level: float) -> dict[str, np.ndarray]:
        """The steps fix (1 - |rho|) sqrt(chi) and (1 - rho) mu, so chi and mu share the errors of 1 / (1 - rho).

        The information about mu goes as (1 - rho)^2, so estimating it lowers rho by about se^2 / (1 - rho). The upper
        limits allow for that.
        """
        at, z = self._estimates, ndtri((1 + level) / 2) * np.array([-1, 1])
        se = {name: self.se.get(name, np.nan) for name in at}
        limits, rho = {name: at[name] + z * se[name] for name in at}, at["rho"]
        gain = np.array([1, 1 + np.nan_to_num(se["rho"] / (1 - rho)) ** 2])  # by which 1 - rho may be too large
        centres = 1 - (1 - rho) / gain
        limits["rho"] = np.clip(centres + z * se["rho"], -1 if self.process.marginal.beta == 0 else 0, 1)
        limits["mu"], limits["psi"] = at["mu"] + z * se["mu"] * gain[1], np.maximum(limits["psi"], 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            limits["chi"] = at["chi"] / np.maximum(1 / gain - z * se["chi"] / (2 * at["chi"]), 0) ** 2
            if at["psi"] == 0:  # a t distribution's df is in proportion to chi, so its error is as skewed
                limits["lam"] = at["lam"] / np.maximum(1 - z * se["lam"] / (2 * at["lam"]), 0) ** 2
        return limits

    def _report(self) -> Report:
        estimates = self._estimates
        lower, upper = np.transpose(list(self._limits(0.95).values()))
        columns = {"se": [self.se.get(name, np.nan) for name in estimates], "2.5%": lower, "97.5%": upper}
        errors = {key: [None if np.isnan(x) else x for x in column] for key, column in columns.items()}
        report = Report().heading("AR(1) with a GH marginal distribution")
        report.line(f"{self.n_obs:,} observations, log-likelihood {self.loglik:.4f}, AIC {self.aic:.2f}")
        report.table({"": list(estimates), "estimate": list(estimates.values()), **errors})
        return report if self.converged else report.line("The fit did not converge.")
