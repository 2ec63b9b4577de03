"""The result of a maximum-likelihood fit, and what the fits share."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._fits import LikelihoodFit
from .._protected import protected
from .._report import Report
from .._runtime import ConvergenceWarning, warn
from . import _arrays
from .base import Distribution, Values, numbers, require
from .multivariate import is_positive_definite

_OTHER_UNITS = 25  # times the size of a year's returns: percentages exceed that, and a crash does not

D = TypeVar("D", bound=Distribution)

# Inside a fit chi and psi are held this far from zero, where the second derivatives may be infinite.
NEARLY_ZERO = 1e-60
# The columns of `gig_derivatives`: the log of the GIG's normalising integral, its gradient, and its Hessian.
LOG_MASS, GRADIENT, D_CHI, D_PSI = 0, slice(1, 4), 2, 3
HESSIAN = np.array([[4, 5, 6], [5, 7, 8], [6, 8, 9]])


def observations(x: ArrayLike, ndim: int) -> np.ndarray:
    """The data as a finite array with that many axes. A single column counts as a vector."""
    data = numbers("x", x)
    if ndim == 1 and data.shape[1:] == (1,):
        data = data[:, 0]
    if data.ndim != ndim or data.size == 0:
        wanted = "a vector of observations" if ndim == 1 else "a matrix with one observation in each row"
        raise ValueError(f"x must be {wanted}; got shape {data.shape}")
    require(np.isfinite(data), "x", data, "finite (drop the missing values first)")
    return data


def warn_if_rescaled(earlier: np.ndarray, later: np.ndarray) -> None:
    """From the sizes of the values before an update and in it."""
    if min(len(earlier), len(later)) >= 5:
        ratio = np.quantile(later, 0.75) / max(np.quantile(earlier[-250:], 0.75), 1e-300)
        if ratio > _OTHER_UNITS or (ratio < 1 / _OTHER_UNITS and len(later) >= 20):  # a few may be near zero
            warn(f"The new values are {ratio:.2g} times the size of those before; check that their units agree.")


def checksum(data: np.ndarray) -> int:
    """Tells whether two fits are of the same values, in whatever order, without keeping them."""
    return zlib.crc32(np.ascontiguousarray(data).view(np.uint64).sum().tobytes())


def is_proper(lam: float, chi: float, psi: float) -> bool:
    return bool((chi > 0 or lam > 0) and (psi > 0 or lam < 0))


def normaliser(lam: float, chi: float, psi: float) -> tuple[float, np.ndarray, np.ndarray]:
    """The log of the GIG's normalising integral plus sqrt(chi psi); and the gradient and Hessian of that log alone."""
    row = _arrays.gig_derivatives(lam, np.array([max(chi, NEARLY_ZERO)]), max(psi, NEARLY_ZERO))[0]
    return row[LOG_MASS], row[GRADIENT], row[HESSIAN]


def covariance_of(hessian: np.ndarray, estimated: np.ndarray) -> np.ndarray:
    """The inverse of the observed information, with zeros for the parameters held fixed; NaN if it is not a maximum."""
    block = np.ix_(estimated, estimated)
    result = np.zeros_like(hessian)
    result[block] = np.linalg.inv(-hessian[block]) if is_positive_definite(-hessian[block]) else np.nan
    return result


def root_or_nan(variance: Values) -> Values:
    return np.sqrt(np.where(variance > 0, variance, np.nan))[()]


@protected("se")
@dataclass(frozen=True, repr=False, eq=False)
class Fit(LikelihoodFit, Generic[D]):
    """A fitted distribution. `guarded` says that chi rests on the bound that keeps the density from a spike."""

    dist: D
    loglik: float
    n_obs: int
    n_parameters: int
    converged: bool
    family: str
    _standard_errors: Callable[[], dict[str, Values]]
    guarded: bool = False
    _checksum: int | None = None

    def __post_init__(self) -> None:
        if not self.converged:
            warn(
                f"the {self.family} fit stopped short of a maximum; a smaller family may suit the data",
                ConvergenceWarning,
            )

    @cached_property
    def se(self) -> dict[str, Values]:
        """Standard errors by parameter, from the observed information. NaN for one that is fixed or on an edge."""
        return self._standard_errors()

    def _report(self) -> Report:
        labels = getattr(self.dist, "names", None)
        rows = [
            (
                f"{name}[{labels[index[0]] if labels else index[0]}]" if index else name,
                value,
                np.asarray(self.se[name])[index],
            )
            for name, values in self.dist.parameters.items()
            if np.ndim(values) < 2
            for index, value in np.ndenumerate(values)
        ]
        names, estimates, errors = zip(*rows, strict=True)
        report = Report().heading(f"{type(self.dist).__name__} fit by maximum likelihood, family {self.family}")
        report.line(f"{self.n_obs:,} observations, log-likelihood {self.loglik:.4f}, AIC {self.aic:.2f}")
        report.table({"": names, "estimate": estimates, "se": [None if np.isnan(se) else se for se in errors]})
        if self.guarded:
            report.line("chi is held at its lower bound: a smaller one would put a spike on an observed value.")
        return report if self.converged else report.line("The fit did not converge.")
