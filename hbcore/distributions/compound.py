"""Compound distributions, whose parameter is drawn from a conjugate prior: the predictives of hbcore.conjugate."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from .._native.distributions.densities import DensityKind
from .._runtime import require_memory
from . import _arrays
from .base import Distribution, Parameter, Shape, Symbolic, Values, finite, positive, require
from .discrete import Categorical, Count, entries
from .half_line import Positive
from .multivariate import Whitening, covariance, events, half_log_determinant, transform, vector
from .portfolios import Portfolios
from .proportions import Dirichlet
from .real_line import StudentT

_BLOCK_VALUES = 2**17


def whole(name: str, value: Any) -> Values:
    checked = finite(name, value)
    if not isinstance(checked, Symbolic):
        require((checked >= 0) & (checked == np.floor(checked)), name, checked, "a whole number, zero or more")
    return checked


def log_multivariate_beta(alpha: np.ndarray) -> Values:
    """Over the last axis, as a chain of beta functions, which stay accurate when their arguments are far apart."""
    return special.betaln(np.cumsum(alpha, axis=-1)[..., :-1], alpha[..., 1:]).sum(axis=-1)


def log_arrangements(counts: np.ndarray) -> Values:
    """The multinomial coefficient of the counts along the last axis."""
    totals, later = np.cumsum(counts, axis=-1), counts[..., 1:]
    return -(np.log1p(totals[..., 1:]) + special.betaln(totals[..., :-1] + 1, later + 1)).sum(axis=-1)


class BetaBinomial(Count):
    """The successes in `n` trials that share one probability, which is Beta(a, b)."""

    n: Values
    a: Values
    b: Values

    def __init__(self, n: Parameter, a: Parameter, b: Parameter) -> None:
        super().__init__(n=whole("n", n), a=positive("a", a), b=positive("b", b))

    def support(self) -> tuple[Values, Values]:
        return 0.0, self.n

    def _log_mass(self, k: np.ndarray) -> Values:
        ratio = special.betaln(self.a + k, self.b + (self.n - k)) - special.betaln(self.a, self.b)
        return ratio + log_arrangements(np.stack([k, self.n - k], axis=-1))

    def _moments(self) -> tuple[Values, Values]:
        total = self.a + self.b
        mean = self.n * self.a / total
        return mean, mean * (self.b / total) * (total + self.n) / (total + 1)

    def _tail(self, k: np.ndarray, upper: bool) -> Values:
        """Running sums of the masses, a block of counts at a time."""
        if upper:
            return self.replace(a=self.b, b=self.a)._tail(self.n - k - 1, upper=False)
        require_memory(80 * np.max(self.n), "Adding up a beta-binomial tail", "use Beta(a, b) for the proportion")
        total, before = np.zeros(k.shape), np.zeros(self.batch_shape)
        step, end = max(_BLOCK_VALUES // max(before.size, 1), 1), int(k.max(initial=0)) + 1
        for start in range(0, end, step):
            counts = np.arange(start, min(start + step, end)).reshape(-1, *[1] * before.ndim)
            sums = before + self.pmf(counts).cumsum(axis=0)
            own = entries(np.moveaxis(sums, 0, -1), np.clip(k - start, 0, len(sums) - 1))
            total, before = np.where(k >= start, own, total), sums[-1]
        return np.minimum(total, 1)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return generator.binomial(np.asarray(self.n, np.int64), generator.beta(self.a, self.b, shape))


class Multinomial(Distribution):
    """The count of each category in `n` trials, with the probabilities along the last axis of `p`."""

    _event_axes: ClassVar = {"p": 1}
    n: Values
    p: Values

    def __init__(self, n: Parameter, p: Parameter) -> None:
        super().__init__(n=whole("n", n), p=Categorical(p).p)

    def logpmf(self, k: ArrayLike) -> Values:
        """The log-probability of the counts along the last axis of k."""
        return _log_mass(k, self.n, self.p, lambda counts: special.xlogy(counts, self.p).sum(axis=-1))

    def pmf(self, k: ArrayLike) -> Values:
        """The probability of the counts along the last axis of k."""
        return np.exp(self.logpmf(k))

    def mean(self) -> np.ndarray:
        """The expected count of each category, along the last axis."""
        return np.expand_dims(self.n, -1) * self.p

    def var(self) -> np.ndarray:
        """The variance of each count."""
        return self.mean() * (1 - self.p)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return generator.multinomial(np.asarray(self.n, np.int64), self.p / self.p.sum(-1, keepdims=True), shape)


def _log_mass(k: ArrayLike, n: Values, weights: np.ndarray, of_one_order: Callable[[np.ndarray], Values]) -> Values:
    """Of counts by category, given the log-probability of one sequence of trials that has them."""
    k = events("k", k, weights.shape[-1:])
    counts = (k >= 0) & (k == np.floor(k)) & np.isfinite(k)
    safe = np.where(counts, k, 0)
    outside = np.where(np.isnan(k).any(axis=-1), np.nan, -np.inf)
    is_possible = counts.all(axis=-1) & (safe.sum(axis=-1) == n)
    return np.where(is_possible, log_arrangements(safe) + of_one_order(safe), outside)[()]


class DirichletMultinomial(Distribution):
    """The count of each category in `n` trials that share one vector of probabilities, which is Dirichlet(alpha)."""

    _event_axes: ClassVar = {"alpha": 1}
    n: Values
    alpha: Values

    def __init__(self, n: ArrayLike, alpha: Parameter) -> None:
        super().__init__(n=whole("n", n), alpha=Dirichlet(alpha).alpha)

    def logpmf(self, k: ArrayLike) -> Values:
        """The log-probability of the counts along the last axis of k."""
        prior = log_multivariate_beta(self.alpha)
        return _log_mass(k, self.n, self.alpha, lambda counts: log_multivariate_beta(self.alpha + counts) - prior)

    def pmf(self, k: ArrayLike) -> Values:
        """The probability of the counts along the last axis of k."""
        return np.exp(self.logpmf(k))

    def mean(self) -> np.ndarray:
        """The expected count of each category, along the last axis."""
        return np.expand_dims(self.n, -1) * Dirichlet(self.alpha).mean()

    def var(self) -> np.ndarray:
        """The variance of each count."""
        return np.expand_dims(self.n * (self.n + self.alpha.sum(axis=-1)), -1) * Dirichlet(self.alpha).var()

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return generator.multinomial(np.asarray(self.n, np.int64), Dirichlet(self.alpha).rvs(shape, rng=generator))


class Lomax(Positive):
    """An exponential time whose rate is Gamma(shape, scale). It exceeds x with probability (1 + x / scale)^-shape."""

    _density = DensityKind.LOMAX
    shape: Values
    scale: Values

    def __init__(self, shape: Parameter, scale: Parameter = 1.0) -> None:
        super().__init__(shape=positive("shape", shape), scale=positive("scale", scale))

    def _tail(self, x: np.ndarray, upper: bool) -> Values:
        log_above = -self.shape * np.log1p(x / self.scale)
        return np.exp(log_above) if upper else -np.expm1(log_above)

    def _quantile(self, q: np.ndarray, upper: bool) -> Values:
        return self.scale * np.expm1(-(np.log(q) if upper else np.log1p(-q)) / self.shape)

    def _moments(self) -> tuple[Values, Values]:
        mean = self.scale / np.maximum(self.shape - 1, 0)
        return mean, mean**2 * self.shape / np.maximum(self.shape - 2, 0)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return self.scale * np.expm1(generator.standard_exponential(shape) / self.shape)


class MultivariateT(Whitening, Portfolios):
    """mu + N(0, dispersion) / sqrt(g), where g is a chi-square on `df` degrees of freedom, divided by df."""

    _matrix = "dispersion"
    _event_axes: ClassVar = {"mu": 1, "dispersion": 2}
    df: Values
    mu: Values
    dispersion: Values

    def __init__(self, df: Parameter, mu: Parameter, dispersion: Parameter) -> None:
        matrix = covariance("dispersion", dispersion)
        super().__init__(df=positive("df", df), mu=vector("mu", mu, matrix), dispersion=matrix)

    @property
    def dimension(self) -> int:
        """The length of one vector."""
        return self.dispersion.shape[-1]

    @property
    def marginals(self) -> StudentT:
        """The distribution of each component, along the last axis."""
        scale = np.sqrt(np.diagonal(self.dispersion, axis1=-2, axis2=-1))
        return StudentT(np.expand_dims(self.df, -1), self.mu, scale)

    def logpdf(self, x: ArrayLike) -> Values:
        half = self.dimension / 2
        distance = self._squared_distance(events("x", x, (self.dimension,)) - self.mu)
        constant = _arrays.student_log_constant(self.df, self.dimension)
        return constant - half_log_determinant(self._factor) - (self.df / 2 + half) * np.log1p(distance / self.df)

    def support(self) -> tuple[float, float]:
        """The least and greatest possible values of an entry."""
        return -np.inf, np.inf

    def mean(self) -> np.ndarray:
        """The mean, with the vector along the last axis."""
        return self.marginals.mean()

    def var(self) -> np.ndarray:
        """The variance of each component."""
        return self.marginals.var()

    def _mixture(self) -> tuple[Values, Values, Values]:
        return self.mu, np.zeros(self.dimension), np.asarray(self.dispersion)

    def _sum(self, mu: Values, _beta: Values, dispersion: Values) -> StudentT:
        return StudentT(self.df, mu, np.sqrt(dispersion))

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        normal = transform(self._factor, generator.standard_normal((*shape, self.dimension)))
        return self.mu + normal * np.sqrt(self.df / generator.chisquare(self.df, shape))[..., None]
