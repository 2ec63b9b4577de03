"""The Tweedie distribution: the sum of a Poisson number of gamma variables."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from .._native.families.tweedie_series import standard_log_density
from .base import Density, Parameter, Shape, Symbolic, Values, finite, numbers, positive, require
from .risk import Risk

_MOST_TERMS = 1e15


def _parts(mu: Values, dispersion: Values, power: Values) -> tuple[Values, Values, Values]:
    """The mean number of gamma variables, and their shape and scale."""
    count = np.minimum(mu ** (2 - power) / (dispersion * (2 - power)), _MOST_TERMS)
    shape = (2 - power) / (power - 1)
    return count, shape, mu / (count * shape)


def tail(
    y: Values, mu: Values, dispersion: Values, power: Values, upper: bool = True, of_mean: bool = False
) -> np.ndarray:
    """The share of the probability, or of the mean, that lies above y or up to it, for y >= 0.

    Where the number varies widely, a grid stands for its values.
    """
    count, shape, size = _parts(mu, dispersion, power)
    first, total, mass = np.maximum(np.floor(count - 9 * np.sqrt(count)), 0), 0.0, 0.0
    step = np.where(first > 0, np.maximum(np.floor(np.sqrt(count / (1 + shape)) / 2), 1), 1)
    peak = special.xlogy(np.floor(count), count) - special.gammaln(np.floor(count) + 1)
    for k in range(int(np.max((count + 9 * np.sqrt(count) + 20 - first) / step, initial=1))):
        j = first + k * step
        weight = np.exp(special.xlogy(j, count) - special.gammaln(j + 1) - peak)
        given = (special.gammaincc if upper else special.gammainc)(j.clip(1) * shape + of_mean, y / size)
        weight = weight * j if of_mean else weight
        total, mass = total + weight * np.where(j > 0, given, not upper), mass + weight
    return np.asarray(total / mass)


def draw(mu: Values, dispersion: Values, power: Values, generator: np.random.Generator, shape: Shape | None) -> Values:
    count, each, size = _parts(mu, dispersion, power)
    return generator.gamma(generator.poisson(count, shape) * each, size)


class Tweedie(Density, Risk):
    """Zero or positive, with mean `mu` and variance dispersion * mu^power, for a power between 1 and 2."""

    mu: Values
    dispersion: Values
    power: Values

    def __init__(self, mu: Parameter, dispersion: Parameter, power: Parameter) -> None:
        checked = finite("power", power)
        if not isinstance(checked, Symbolic):
            require((checked > 1) & (checked < 2), "power", checked, "above 1 and below 2")
        super().__init__(mu=positive("mu", mu), dispersion=positive("dispersion", dispersion), power=checked)

    def support(self) -> tuple[Values, Values]:
        """The least and greatest possible values."""
        return 0.0, np.inf

    def logpdf(self, x: ArrayLike) -> Values:
        """The log-density above zero, and at zero the log-probability."""
        x, spread = numbers("x", x), self.dispersion * self.mu ** (self.power - 2)
        arrays = np.broadcast_arrays(x / self.mu, spread, (2 - self.power) / (self.power - 1))
        found = self._interruptibly(lambda *_: standard_log_density(*map(np.ravel, arrays)), x)
        return (found.reshape(arrays[0].shape) - (x > 0) * np.log(self.mu))[()]

    def _probability(self, x: ArrayLike, upper: bool) -> Values:
        x = numbers("x", x)
        found = self._interruptibly(tail, np.maximum(x, 0), self.mu, self.dispersion, self.power, upper)
        return np.where(x < 0, float(upper), np.where(np.isnan(x), x, found))[()]

    def cdf(self, x: ArrayLike) -> Values:
        """The probability of a value at or below x."""
        return self._probability(x, upper=False)

    def sf(self, x: ArrayLike) -> Values:
        """1 - cdf."""
        return self._probability(x, upper=True)

    def ppf(self, q: ArrayLike) -> Values:
        """The quantile: the least value at which `cdf` reaches q."""
        q = numbers("q", q)
        require(~((q < 0) | (q > 1)), "q", q, "a probability, from 0 to 1")
        low, high = np.array(-700.0), np.log(self.mu / np.maximum(1 - q, 1e-17))  # by Markov's inequality
        for _ in range(60):  # of bisection
            x = np.exp(middle := (low + high) / 2)
            is_below = np.where(q > 0.5, self.sf(x) > 1 - q, self.cdf(x) < q)
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return np.select([q == 1, q <= self.cdf(0)], [np.inf, 0], np.exp(high))[()]

    def _tail_mean(self, p: np.ndarray, edge: Values) -> Values:
        return self.mu * self._interruptibly(tail, edge, self.mu, self.dispersion, self.power, False, True) / p

    def mean(self) -> Values:
        """The expected value."""
        return self.mu + np.zeros(self.batch_shape)

    def var(self) -> Values:
        """The variance."""
        return self.dispersion * self.mu**self.power

    def std(self) -> Values:
        """The standard deviation."""
        return np.sqrt(self.var())

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return draw(self.mu, self.dispersion, self.power, generator, shape)
