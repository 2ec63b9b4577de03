"""The generalised inverse Gaussian distribution."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from .._native.base.rng import Stream
from .._native.distributions.densities import DensityKind
from . import _arrays
from .base import Continuous, Parameter, Shape, Values, finite, non_negative, require

if TYPE_CHECKING:
    from .fitting import Fit


def mixing_parameters(lam: Parameter, chi: Parameter, psi: Parameter) -> dict[str, Values]:
    return {"lam": finite("lam", lam), "chi": non_negative("chi", chi), "psi": non_negative("psi", psi)}


def check_corners(lam: Values, chi: Values, psi: Values) -> None:
    require((chi > 0) | (lam > 0), "lam", lam, "positive where chi is 0")
    require((psi > 0) | (lam < 0), "lam", lam, "negative where psi is 0")


class Tabulated(Continuous):
    """A distribution whose tails and quantiles come from a table of its density's integral."""

    @cached_property
    def _tails(self) -> _arrays.TailFunctions:
        return _arrays.TailFunctions(self._prepared[..., : len(self.parameters)])

    def _interruptibly(self, function: Callable[..., Values], x: np.ndarray, *arguments: object) -> Values:
        return function(x, *arguments)  # the tables look for Ctrl-C themselves

    def _tail(self, x: np.ndarray, upper: bool) -> Values:
        return self._tails(x, upper, inverse=False)

    def _quantile(self, q: np.ndarray, upper: bool) -> Values:
        return self._tails(q, upper, inverse=True)


class GIGFamily(Tabulated):
    """What GIG and GH share: three parameters, and moments from cumulants."""

    lam: Values
    chi: Values
    psi: Values

    def _check(self) -> None:
        check_corners(self.lam, self.chi, self.psi)

    @abstractmethod
    def _cumulant(self, order: int) -> Values: ...

    @abstractmethod
    def log_mgf(self, t: ArrayLike) -> Values:
        """log E exp(t x), the cumulant generating function. Infinite where the integral diverges."""

    def mgf(self, t: ArrayLike) -> Values:
        """The moment generating function, E exp(t x)."""
        return np.exp(self.log_mgf(t))

    def _moments(self) -> tuple[Values, Values]:
        return self._cumulant(1), self._cumulant(2)

    def _standardised_cumulant(self, order: int) -> Values:
        with np.errstate(all="ignore"):
            return self._spread(self._cumulant(order) / self._cumulant(2) ** (order / 2))

    def skewness(self) -> Values:
        """The third central moment over the cube of the standard deviation."""
        return self._standardised_cumulant(3)

    def kurtosis(self) -> Values:
        """The excess over the normal distribution's."""
        return self._standardised_cumulant(4)


class GIG(GIGFamily):
    """Density proportional to x^(lam - 1) exp(-(psi x + chi / x) / 2), for x > 0.

    chi = 0 with lam > 0 is Gamma(lam, psi / 2), and psi = 0 with lam < 0 is InverseGamma(-lam, chi / 2).
    """

    _density = DensityKind.GIG
    _lower = 0.0

    def __init__(self, lam: Parameter, chi: Parameter, psi: Parameter) -> None:
        super().__init__(**mixing_parameters(lam, chi, psi))

    @staticmethod
    def fit(x: ArrayLike, *, lam: float | None = None) -> "Fit[GIG]":
        """Maximum likelihood, the gamma and inverse-gamma edges included. A given `lam` is held fixed."""
        from .gig_fit import fit_gig

        return fit_gig(GIG, x, lam)

    def _cumulant(self, order: int) -> Values:
        return _arrays.gig_cumulant(self.lam, self.chi, self.psi, order)

    def moment(self, order: ArrayLike) -> Values:
        """E x^order, for any real order."""
        return _arrays.gig_moment(self.lam, self.chi, self.psi, finite("order", order))

    def mean_log(self) -> Values:
        """E log x."""
        return _arrays.gig_mean_log(self.lam, self.chi, self.psi)

    def mode(self) -> Values:
        """Where the density is highest."""
        excess = self.lam - 1
        total = np.hypot(excess, np.sqrt(self.chi) * np.sqrt(self.psi)) + np.abs(excess)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(excess >= 0, total / self.psi, self.chi / total)[()]

    def log_mgf(self, t: ArrayLike) -> Values:
        t = finite("t", t)
        tilted = np.subtract(self.psi, 2 * t)
        with np.errstate(invalid="ignore"):
            # The masses are scaled by exp(sqrt(chi psi)); this is the difference of those exponents.
            shift = np.where(t == 0, 0, 2 * t * np.sqrt(self.chi) / (np.sqrt(self.psi) + np.sqrt(tilted)))
        masses = [_arrays.gig_log_scaled_mass(self.lam, self.chi, psi) for psi in (tilted, self.psi)]
        return np.where(tilted < 0, np.inf, masses[0] - masses[1] + shift)[()]

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return _arrays.gig_draws(Stream(generator), self.lam, self.chi, self.psi, shape)
