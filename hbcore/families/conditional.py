"""The distribution of a GLMM's response given its linear predictors: what a family states besides its log-density."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from hbcore.distributions.base import Symbolic
from hbcore.families.links import Link

if TYPE_CHECKING:
    from hbcore.families.shapes import Shape

_MOST_POISSON = 1e18  # NumPy's limit on the mean


@dataclass(frozen=True, eq=False)
class Parameters:
    """Arrays that broadcast to the shape of eta."""

    link: Link
    eta: np.ndarray
    trials: Any = 1.0
    dispersion: Any = 0.0
    zero_inflation: Any = -np.inf  # the logit of its chance
    shapes: tuple[Any, ...] = ()

    @cached_property
    def mean(self) -> np.ndarray:
        """The inverse link: the mean of one trial, before any truncation or zero inflation."""
        return self.link.inverse(np.minimum(self.eta, 300) if self.link.inverse is np.exp else self.eta)

    @property
    def complement(self) -> np.ndarray:
        assert self.link.complement
        return self.link.complement(self.eta)

    def __getitem__(self, where: np.ndarray) -> "Parameters":
        arrays = np.broadcast_arrays(self.eta, self.trials, self.dispersion, self.zero_inflation, *self.shapes)
        eta, trials, dispersion, zero_inflation, *shapes = (values[where] for values in arrays)
        return Parameters(self.link, eta, trials, dispersion, zero_inflation, tuple(shapes))


class Conditional(ABC):
    """A hierarchy calls `log_constant` and `draw` on expressions, so they use only functions that take those."""

    support: str  # in words
    is_count = False
    has_trials = False
    has_dispersion = False
    shapes: tuple["Shape", ...] = ()
    is_chance = False  # whether the link gives a probability
    is_additive = False  # whether it is the mean plus an error
    has_varying_normaliser = True  # whether `log_normaliser` depends on y
    is_smooth = True  # whether the log-density has a curvature everywhere
    has_linked_mean = True  # whether the mean of one trial is `Parameters.mean`
    has_exponential_mean = False  # whether the mean grows exponentially with the dispersion
    peaks_at_response = True  # whether a response is most likely when `Parameters.mean` equals it

    @abstractmethod
    def allows(self, y: np.ndarray) -> np.ndarray:
        """Which of these finite values are in the range of the support."""

    @abstractmethod
    def log_constant(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        """The terms of the log-density that hold no parameter."""

    def mean(self, at: Parameters) -> np.ndarray:
        return at.trials * at.mean

    @abstractmethod
    def variance(self, at: Parameters) -> np.ndarray: ...

    @abstractmethod
    def sf(self, y: Any, at: Parameters) -> np.ndarray:
        """The probability above y, for a y in the support."""

    def cdf(self, y: Any, at: Parameters) -> np.ndarray:
        return 1 - self.sf(y, at)

    @abstractmethod
    def draw(self, at: Parameters, generator: np.random.Generator) -> np.ndarray: ...


class Count(Conditional):
    support = "from 0 to 1e15"  # whole numbers end a little above it
    is_count = True

    def allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y < 1e15)

    def log_constant(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return -special.gammaln(y + 1)


class Successes(Count):
    has_trials = is_chance = True

    def log_constant(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        if isinstance(y, Symbolic):
            return special.gammaln(trials + 1) - special.gammaln(y + 1) - special.gammaln(trials - y + 1)
        return -special.betaln(y + 1, trials - y + 1) - np.log1p(trials)


class GammaPoisson(Count):
    """A Poisson count whose mean is multiplied by a gamma variable of mean one."""

    has_dispersion = True

    @abstractmethod
    def rate_variance(self, at: Parameters) -> Any:
        """That of the gamma variable."""

    def variance(self, at: Parameters) -> np.ndarray:
        return at.mean * (1 + self.rate_variance(at) * at.mean)

    def sf(self, y: Any, at: Parameters) -> np.ndarray:
        spread = np.maximum(self.rate_variance(at), 1e-18)
        odds = spread * at.mean
        few, many = (
            special.betainc(y + 1, 1 / spread, odds / (1 + odds)),
            special.betaincc(1 / spread, y + 1, 1 / (1 + odds)),
        )
        return np.where(odds < 1, few, many)

    def draw(self, at: Parameters, generator: np.random.Generator) -> np.ndarray:
        spread = np.maximum(self.rate_variance(at), 1e-300)
        varies = isinstance(at.dispersion, Symbolic) or np.any(at.dispersion)
        rates = generator.gamma(1 / spread, spread, at.eta.shape) if varies else 1.0
        return draw_poisson(at.mean * rates, generator)


class Positive(Conditional):
    """Continuous. Its log-density leaves out the factor 1 / (y sqrt(2 pi))."""

    support, lower, upper = "positive (from 1e-300 to 1e300)", 1e-300, 1e300
    has_dispersion, has_varying_normaliser = True, False

    def allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= self.lower) & (y <= self.upper)

    def log_constant(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return -np.log(y) - np.log(2 * np.pi) / 2

    def inside(self, draws: np.ndarray) -> np.ndarray:
        """Rounding may have put them on the edge of the support."""
        return np.clip(draws, self.lower, self.upper)


def draw_binomial(trials: Any, chance: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    whole: Any = trials if isinstance(trials, Symbolic) else np.asarray(trials, np.int64)
    return 1.0 * generator.binomial(whole, chance)


def draw_poisson(mean: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return np.where(mean < _MOST_POISSON, generator.poisson(np.minimum(mean, _MOST_POISSON)), mean)
