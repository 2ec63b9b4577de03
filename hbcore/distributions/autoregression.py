"""The stationary AR(1) process with a GH marginal distribution."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.lapack import dtbtrs

from .._checks import RngLike, as_generator, as_integer, as_real
from .._fits import Fitted
from .._labels import index_of
from .._report import Report
from .._runtime import require_memory
from .base import Values, finite
from .fitting import observations
from .gh import GH
from .innovation import Innovation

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
        """Estimate rho by the lag-one autocorrelation, and the marginal distribution as `GH.fit` does.

        Both estimates are consistent. A dated series is put in order, and only adjacent periods count towards rho.
        A negative rho needs a symmetric marginal, so the fit keeps whichever of the two the data support.
        """
        series = observations(x, 1)
        fit = GH.fit(series, family=family, symmetric=symmetric, lam=lam)
        rho, n_pairs = _lag_one_correlation(series, index_of(x))
        se = float(np.sqrt((1 - rho**2) / (n_pairs + 1)))
        if rho < 0 and fit.dist.beta:
            even = GH.fit(series, family=family, symmetric=True, lam=lam)
            for_skew, for_rho = 2 * (fit.loglik - even.loglik), -n_pairs * np.log1p(-(rho**2))
            if min(for_skew, for_rho) > _STRONG_EVIDENCE:
                raise ValueError(
                    f"x is skewed and has a negative autocorrelation ({rho:.2g}), but this process can have only one "
                    "of the two; pass symmetric=True to keep the autocorrelation, or use GH.fit to keep the skew"
                )
            rho, fit = (0.0, fit) if for_skew > max(for_rho, _SOME_EVIDENCE) else (rho, even)
        return AutoregressionFit(GHAutoregression(fit.dist, rho), se, len(series), fit.converged)


def _lag_one_correlation(series: np.ndarray, index: Any) -> tuple[float, int]:
    """And the number of pairs of adjacent periods."""
    centred = series - series.mean()
    if index is not None:
        from .._times import in_time_order

        if (rows := in_time_order(index, "x")[1]) is not None:
            centred = np.where(rows < 0, np.nan, centred[rows])
    pairs = np.column_stack([centred[:-1], centred[1:]])
    pairs = pairs[~np.isnan(pairs).any(axis=1)]
    if not len(pairs):
        raise ValueError("x has no two adjacent periods, so its autocorrelation cannot be estimated")
    squares = (np.sum(pairs**2) + centred[0] ** 2 + centred[-1] ** 2) / 2  # without gaps, the sum over the series
    return float(pairs[:, 0] @ pairs[:, 1] / squares), len(pairs)


@dataclass(frozen=True, repr=False)
class AutoregressionFit(Fitted):
    """A fitted process, and the large-sample standard error of its rho."""

    process: GHAutoregression
    rho_se: float
    n_obs: int
    converged: bool

    def _report(self) -> Report:
        report = Report().heading(f"AR(1) with a GH marginal distribution, fitted to {self.n_obs:,} observations")
        return report.line(f"rho {self.process.rho:.4f} (se {self.rho_se:.2g})").line(repr(self.process.marginal))
