"""The stationary AR(1) process with a GH marginal law."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.lapack import dtbtrs

from .._checks import RngLike, as_generator, as_integer, as_real
from .._fits import Fitted
from .._report import Report
from .._runtime import require_memory
from .base import Values, finite
from .fitting import observations
from .gh import GH
from .innovation import Innovation


@dataclass(frozen=True)
class GHAutoregression:
    """X_t = rho X_(t-1) + e_t with independent e_t, such that every X_t follows `marginal`.

    Such e_t exist for 0 <= rho < 1 because GH laws are self-decomposable, and for negative rho if beta is 0.
    """

    marginal: GH
    rho: float

    def __post_init__(self) -> None:
        if not isinstance(self.marginal, GH):
            raise TypeError(f"marginal must be a GH law, not {type(self.marginal).__name__}")
        if self.marginal.batch_shape:
            raise ValueError("marginal must be one law, with numbers and not arrays as parameters")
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
        """The n values that follow `start`, which by default is drawn from the marginal law."""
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
        """Estimate rho by the lag-one autocorrelation, and the marginal law as `GH.fit` does.

        Both estimates are consistent. rho is held at 0 or above unless the law is symmetric.
        """
        series = observations(x, 1)
        fit = GH.fit(series, family=family, symmetric=symmetric, lam=lam)
        centred = series - series.mean()
        rho = float(centred[1:] @ centred[:-1] / (centred @ centred))
        process = GHAutoregression(fit.dist, max(rho, 0.0) if fit.dist.beta else rho)
        return AutoregressionFit(process, float(np.sqrt((1 - rho**2) / len(series))), len(series), fit.converged)


@dataclass(frozen=True, repr=False)
class AutoregressionFit(Fitted):
    """A fitted process, and the large-sample standard error of its rho."""

    process: GHAutoregression
    rho_se: float
    n_obs: int
    converged: bool

    def _report(self) -> Report:
        report = Report().heading(f"AR(1) with a GH marginal law, fitted to {self.n_obs:,} observations")
        return report.line(f"rho {self.process.rho:.4f} (se {self.rho_se:.2g})").line(repr(self.process.marginal))
