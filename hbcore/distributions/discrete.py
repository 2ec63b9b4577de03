"""Laws of counts and categories. Their draws are integers."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from .base import Distribution, Parameter, Shape, Symbolic, Values, finite, numbers, positive, require


def probability(name: str, value: Parameter) -> Values:
    checked = finite(name, value)
    if not isinstance(checked, Symbolic):
        require((checked >= 0) & (checked <= 1), name, checked, "a probability, from 0 to 1")
    return checked


def _level(q: ArrayLike) -> np.ndarray:
    q = numbers("q", q)
    require(~((q < 0) | (q > 1)), "q", q, "a probability, from 0 to 1")
    return q


class Discrete(Distribution):
    """A law on the whole numbers from zero. A subclass overrides `support` if it ends."""

    @abstractmethod
    def _log_mass(self, k: np.ndarray) -> Values:
        """For whole numbers k in the support."""

    @abstractmethod
    def _moments(self) -> tuple[Values, Values]: ...

    def support(self) -> tuple[Values, Values]:
        """The least and greatest possible values."""
        return 0.0, np.inf

    def logpmf(self, k: ArrayLike) -> Values:
        """Minus infinity outside the support, and NaN at NaN."""
        k = numbers("k", k) + np.zeros(self.batch_shape)
        inside = (k >= 0) & (k <= self.support()[1]) & (k == np.floor(k)) & np.isfinite(k)
        with np.errstate(divide="ignore"):
            return np.where(inside, self._log_mass(np.where(inside, k, 0)), np.where(np.isnan(k), k, -np.inf))[()]

    def pmf(self, k: ArrayLike) -> Values:
        return np.exp(self.logpmf(k))

    @abstractmethod
    def cdf(self, k: ArrayLike) -> Values: ...

    @abstractmethod
    def sf(self, k: ArrayLike) -> Values:
        """1 - cdf, accurate where it is small."""

    @abstractmethod
    def ppf(self, q: ArrayLike) -> Values:
        """The least value whose `cdf` is at least q."""

    def median(self) -> Values:
        return self.ppf(0.5)

    def interval(self, confidence: ArrayLike) -> tuple[Values, Values]:
        """The interval with equal tails that holds at least this probability."""
        level = probability("confidence", confidence)
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def mean(self) -> Values:
        return np.zeros(self.batch_shape) + self._moments()[0]

    def var(self) -> Values:
        return np.zeros(self.batch_shape) + self._moments()[1]

    def std(self) -> Values:
        return np.sqrt(self.var())


class Count(Discrete):
    """A law of counts that scipy.stats also has."""

    @abstractmethod
    def _in_scipy(self, stats: Any) -> Any:
        """The same law in scipy.stats, which supplies the tails and quantiles."""

    def _frozen(self) -> Any:
        from scipy import stats

        _ = self.batch_shape  # refuses parameters that are not numbers yet
        return self._in_scipy(stats)

    def cdf(self, k: ArrayLike) -> Values:
        return self._frozen().cdf(numbers("k", k))

    def sf(self, k: ArrayLike) -> Values:
        return self._frozen().sf(numbers("k", k))

    def ppf(self, q: ArrayLike) -> Values:
        return np.maximum(self._frozen().ppf(_level(q)), 0)


class Binomial(Count):
    """The number of successes in `n` trials, each with probability `p`."""

    n: Values
    p: Values

    def __init__(self, n: Parameter, p: Parameter) -> None:
        n = trials = finite("n", n)
        if not isinstance(n, Symbolic):
            require((trials >= 0) & (trials == np.floor(trials)), "n", trials, "a whole number, zero or more")
        super().__init__(n=n, p=probability("p", p))

    def support(self) -> tuple[Values, Values]:
        return 0.0, self.n

    def _log_mass(self, k: np.ndarray) -> Values:
        log_choices = -np.log1p(self.n) - special.betaln(k + 1, self.n - k + 1)
        return log_choices + special.xlogy(k, self.p) + special.xlog1py(self.n - k, -self.p)

    def _moments(self) -> tuple[Values, Values]:
        return self.n * self.p, self.n * self.p * (1 - self.p)

    def _in_scipy(self, stats: Any) -> Any:
        return stats.binom(self.n, self.p)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return generator.binomial(np.asarray(self.n, np.int64), self.p, shape)


class Bernoulli(Binomial):
    """One with probability `p`, and otherwise zero."""

    def __init__(self, p: Parameter) -> None:
        vars(self)["n"] = 1.0
        Discrete.__init__(self, p=probability("p", p))


class Poisson(Count):
    """The Poisson law with mean `rate`."""

    rate: Values

    def __init__(self, rate: Parameter) -> None:
        rate = mean = finite("rate", rate)
        if not isinstance(rate, Symbolic):
            require(mean >= 0, "rate", mean, "zero or positive")
        super().__init__(rate=rate)

    def _log_mass(self, k: np.ndarray) -> Values:
        return special.xlogy(k, self.rate) - self.rate - special.gammaln(k + 1)

    def _moments(self) -> tuple[Values, Values]:
        return self.rate, self.rate

    def _in_scipy(self, stats: Any) -> Any:
        return stats.poisson(self.rate)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return generator.poisson(self.rate, shape)


class NegativeBinomial(Count):
    """The failures before the `n`-th success, each trial succeeding with probability `p`. `n` need not be whole."""

    n: Values
    p: Values

    def __init__(self, n: Parameter, p: Parameter) -> None:
        super().__init__(n=positive("n", n), p=probability("p", positive("p", p)))

    @classmethod
    def from_mean(cls, mean: Parameter, shape: Parameter) -> Self:
        """The law with this mean, and the variance mean + mean^2 / shape."""
        n = positive("shape", shape)
        return cls(n, n / (n + positive("mean", mean)))

    def _log_mass(self, k: np.ndarray) -> Values:
        log_choices = -np.log(self.n + k) - special.betaln(k + 1, self.n)
        return log_choices + self.n * np.log(self.p) + special.xlog1py(k, -self.p)

    def _moments(self) -> tuple[Values, Values]:
        mean = self.n * (1 - self.p) / self.p
        return mean, mean / self.p

    def _in_scipy(self, stats: Any) -> Any:
        return stats.nbinom(self.n, self.p)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return generator.negative_binomial(self.n, self.p, shape)


class Categorical(Discrete):
    """The values 0, 1, ... with the probabilities along the last axis of `p`."""

    _event_axes: ClassVar = {"p": 1}
    p: Values

    def __init__(self, p: Parameter) -> None:
        p = weights = probability("p", p)
        if not isinstance(p, Symbolic):
            if np.ndim(weights) == 0:
                raise ValueError("p must hold a probability for each category; got one number")
            total = weights.sum(axis=-1)
            require(np.abs(total - 1) < 1e-6, "the sum of p", total, "1")
        super().__init__(p=p)

    def support(self) -> tuple[Values, Values]:
        return 0.0, self.p.shape[-1] - 1.0

    def _log_mass(self, k: np.ndarray) -> Values:
        rows = np.broadcast_to(self.p, (*k.shape, self.p.shape[-1]))
        return np.log(np.take_along_axis(rows, k.astype(np.intp)[..., None], -1)[..., 0])

    def _tail(self, k: ArrayLike, compare: np.ufunc) -> Values:
        k = numbers("k", k)
        total = (self.p * compare(np.arange(self.p.shape[-1]), k[..., None])).sum(axis=-1)
        return np.where(np.isnan(k), k, np.minimum(total, 1))[()]

    def cdf(self, k: ArrayLike) -> Values:
        return self._tail(k, np.less_equal)

    def sf(self, k: ArrayLike) -> Values:
        return self._tail(k, np.greater)

    def ppf(self, q: ArrayLike) -> Values:
        q, below = _level(q), np.cumsum(self.p, axis=-1)
        return np.where(np.isnan(q), q, (below < q[..., None] * below[..., -1:]).sum(axis=-1))[()]

    def _moments(self) -> tuple[Values, Values]:
        values = np.arange(self.p.shape[-1])
        mean = self.p @ values
        return mean, (self.p * np.square(values - mean[..., None])).sum(axis=-1)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        if self.p.ndim == 1:
            return generator.choice(len(self.p), shape, p=self.p / self.p.sum())
        return np.asarray(self.ppf(1 - generator.random(shape)), np.int64)
