"""Joint distributions of a normal model's location and variance; the location is normal given the variance."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from .._checks import RngLike, as_generator
from .base import Distribution, Parameter, Size, Values, finite, numbers, positive
from .compound import MultivariateT
from .factored import per_matrix, scaled
from .half_line import InverseGamma
from .multivariate import InverseWishart, MultivariateNormal, covariance, is_positive_definite, transform, vector
from .real_line import Normal, StudentT


class LocationAndVariance(Distribution):
    """Its values, and so its draws and moments, are pairs. `location` and `variance` are the marginal distributions."""

    mu: Values

    @property
    @abstractmethod
    def location(self) -> Any:
        """The marginal distribution of the location."""

    @property
    @abstractmethod
    def variance(self) -> Any:
        """The marginal distribution of the variance, or of the covariance matrix."""

    @abstractmethod
    def given(self, variance: ArrayLike) -> Any:
        """The distribution of the location at this variance."""

    @abstractmethod
    def _scatter(self, variance: np.ndarray, generator: np.random.Generator) -> Values:
        """A draw of the location, less its mean, for each variance. Unlike `given`, it accepts extreme ones."""

    def _possible(self, variance: np.ndarray) -> np.ndarray:
        """With a placeholder for each variance that has no density."""
        return np.where((variance > 0) & (variance < np.inf), variance, 1.0)

    def logpdf(self, location: ArrayLike, variance: ArrayLike) -> Values:
        """The log of the joint density."""
        variance = numbers("variance", variance)
        return self.variance.logpdf(variance) + self.given(self._possible(variance)).logpdf(location)

    def pdf(self, location: ArrayLike, variance: ArrayLike) -> Values:
        """The joint density."""
        return np.exp(self.logpdf(location, variance))

    def mean(self) -> tuple[Values, Values]:
        """The means of the location and of the variance."""
        return self.location.mean(), self.variance.mean()

    def var(self) -> tuple[Values, Values]:
        """The variances of the location and of the variance."""
        return self.location.var(), self.variance.var()

    def rvs(self, size: Size = None, *, rng: RngLike = None) -> tuple[Values, Values]:
        return self._draw(as_generator(rng), size)

    def _draw(self, generator: np.random.Generator, shape: Size) -> tuple[Values, Values]:
        variance = self.variance.rvs(shape, rng=generator)
        return self.mu + self._scatter(np.asarray(variance), generator), variance


class _ScalarVariance(LocationAndVariance):
    shape: Values
    scale: Values

    @property
    def variance(self) -> InverseGamma:
        return InverseGamma(self.shape + np.zeros(self.batch_shape), self.scale)


class NormalInverseGamma(_ScalarVariance):
    """A variance v that is InverseGamma(shape, scale), and a mean that is normal about `mu` with variance v / count."""

    count: Values

    def __init__(self, mu: Parameter, count: Parameter, shape: Parameter, scale: Parameter) -> None:
        mu, count = finite("mu", mu), positive("count", count)
        super().__init__(mu=mu, count=count, shape=positive("shape", shape), scale=positive("scale", scale))

    @property
    def location(self) -> StudentT:
        return StudentT(2 * self.shape, self.mu, np.sqrt(self.scale / (self.shape * self.count)))

    def given(self, variance: ArrayLike) -> Normal:
        return Normal(self.mu, np.sqrt(positive("variance", variance) / self.count))

    def _scatter(self, variance: np.ndarray, generator: np.random.Generator) -> Values:
        return np.sqrt(variance / self.count) * generator.standard_normal(variance.shape)


class MultivariateNormalInverseGamma(_ScalarVariance):
    """A variance v that is InverseGamma(shape, scale), and a vector that is normal about `mu` with covariance v cov."""

    _event_axes: ClassVar = {"mu": 1, "cov": 2}
    cov: Values

    def __init__(self, mu: Parameter, cov: Parameter, shape: Parameter, scale: Parameter) -> None:
        matrix = covariance("cov", cov)
        mu = vector("mu", mu, matrix)
        super().__init__(mu=mu, cov=matrix, shape=positive("shape", shape), scale=positive("scale", scale))

    @property
    def location(self) -> MultivariateT:
        return MultivariateT(2 * self.shape, self.mu, scaled(self.cov, self.scale / self.shape))

    def given(self, variance: ArrayLike) -> MultivariateNormal:
        return MultivariateNormal(self.mu, scaled(self.cov, positive("variance", variance)))

    def _scatter(self, variance: np.ndarray, generator: np.random.Generator) -> Values:
        return np.sqrt(variance)[..., None] * MultivariateNormal(0, self.cov).rvs(variance.shape, rng=generator)


class NormalInverseWishart(LocationAndVariance):
    """A covariance V that is InverseWishart(df, scale), and a mean that is normal about `mu` with V / count."""

    _event_axes: ClassVar = {"mu": 1, "scale": 2, "variance": 2}
    count: Values
    df: Values
    scale: Values

    def __init__(self, mu: Parameter, count: Parameter, df: Parameter, scale: Parameter) -> None:
        distribution = InverseWishart(df, scale)
        super().__init__(
            mu=vector("mu", mu, distribution.scale),
            count=positive("count", count),
            df=distribution.df,
            scale=distribution.scale,
        )

    @property
    def variance(self) -> InverseWishart:
        return InverseWishart(self.df + np.zeros(self.batch_shape), self.scale)

    @property
    def location(self) -> MultivariateT:
        df = self.df - self.scale.shape[-1] + 1
        return MultivariateT(df, self.mu, scaled(self.scale, 1 / (self.count * df)))

    def given(self, variance: ArrayLike) -> MultivariateNormal:
        return MultivariateNormal(self.mu, numbers("variance", variance) / per_matrix(self.count))

    def _possible(self, variance: np.ndarray) -> np.ndarray:
        return np.where(per_matrix(is_positive_definite(variance)), variance, np.eye(variance.shape[-1]))

    def _scatter(self, variance: np.ndarray, generator: np.random.Generator) -> Values:
        sd = np.sqrt(np.diagonal(variance, axis1=-2, axis2=-1))
        values, vectors = np.linalg.eigh(variance / sd[..., None] / sd[..., None, :])
        standard = transform(vectors, np.sqrt(np.maximum(values, 0)) * generator.standard_normal(sd.shape))
        return sd * standard / np.sqrt(np.expand_dims(self.count, -1))
