"""Wrappers that give any count family too few or too many zeros. `_native/families/density.pyx` has their densities."""

from abc import abstractmethod
from typing import Any

import numpy as np
from scipy import special

from hbcore.families.conditional import Conditional, GammaPoisson, Parameters, draw_poisson


class Wrapper(Conditional):
    """It multiplies the probability of every positive count by one `factor`."""

    has_linked_mean = False

    def __init__(self, base: Conditional) -> None:
        self.base, self.support, self.peaks_at_response = base, base.support, base.peaks_at_response
        self.has_trials, self.has_dispersion = base.has_trials, base.has_dispersion
        self.is_count, self.is_chance, self.shapes = base.is_count, base.is_chance, base.shapes

    @abstractmethod
    def factor(self, at: Parameters) -> np.ndarray: ...

    def allows(self, y: np.ndarray) -> np.ndarray:
        return self.base.allows(y)

    def log_constant(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return self.base.log_constant(y, trials)

    def mean(self, at: Parameters) -> np.ndarray:
        return self.factor(at) * self.base.mean(at)

    def variance(self, at: Parameters) -> np.ndarray:
        factor, mean = self.factor(at), self.base.mean(at)
        return np.maximum(factor * self.base.variance(at) + (factor * mean) * ((1 - factor) * mean), 0)

    def sf(self, y: Any, at: Parameters) -> np.ndarray:
        return np.minimum(self.factor(at) * self.base.sf(y, at), 1)


class ZeroInflated(Wrapper):
    """Around a truncated family it is a hurdle."""

    def factor(self, at: Parameters) -> np.ndarray:
        return special.expit(-at.zero_inflation)

    def allows(self, y: np.ndarray) -> np.ndarray:
        return self.base.allows(y) | (y == 0)

    def draw(self, at: Parameters, generator: np.random.Generator) -> np.ndarray:
        return self.base.draw(at, generator) * (generator.random(at.eta.shape) < self.factor(at))


class Truncated(Wrapper):
    """Given that the count is positive."""

    def __init__(self, base: Conditional) -> None:
        super().__init__(base)
        self.support, self.peaks_at_response = "from 1 to 1e15 (with zeros, zero_inflation= makes a hurdle)", False

    def factor(self, at: Parameters) -> np.ndarray:
        return 1 / np.maximum(self.base.sf(0, at), 1e-300)

    def allows(self, y: np.ndarray) -> np.ndarray:
        return self.base.allows(y) & (y > 0)

    def draw(self, at: Parameters, generator: np.random.Generator) -> np.ndarray:
        """For a Poisson process with a gamma rate: its first event, given that there is one, and then the rest.

        Rejection would never end where zeros are all but certain.
        """
        spread = np.maximum(self.base.rate_variance(at) if isinstance(self.base, GammaPoisson) else 0, 1e-30)
        odds = spread * at.mean
        hazard = -np.log1p(generator.random(at.eta.shape) * np.expm1(-np.log1p(odds) / spread))  # to the first event
        spent = np.expm1(spread * hazard)  # the odds, times the time of that event
        rest = generator.gamma(1 / spread + 1, np.maximum(odds - spent, 0) / (1 + spent))
        return 1 + draw_poisson(rest, generator)
