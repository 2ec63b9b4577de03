"""Elementary distributions of vectors and matrices. Leading axes of the parameters broadcast."""

from contextlib import suppress
from functools import cached_property
from typing import ClassVar

import numpy as np
import scipy
from numpy.typing import ArrayLike

from .._checks import as_integer
from .base import Density, Parameter, Shape, Symbolic, Values, finite, numbers, positive, require, stacked
from .factored import has_root, root_of
from .portfolios import Portfolios
from .real_line import Normal


def is_positive_definite(matrices: np.ndarray) -> np.ndarray:
    """Whether each matrix is symmetric and positive definite, whatever the units of its rows."""
    with np.errstate(all="ignore"):
        sd = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))
        scaled = matrices / sd[..., None]
        scaled /= sd[..., None, :]
        symmetric = (scaled - scaled.mT).max(axis=(-2, -1), initial=0) < 1e-8
    if symmetric.all():
        with suppress(np.linalg.LinAlgError):  # with room to spare, a factor proves it at a tenth of the cost
            np.linalg.cholesky(scaled - 1e-9 * np.eye(matrices.shape[-1]))
            return symmetric
    least = np.linalg.eigvalsh(np.where(symmetric[..., None, None], scaled, 0))[..., 0]
    return least > matrices.shape[-1] * np.finfo(float).eps


def covariance(name: str, value: Parameter) -> Values:
    """A checked positive definite parameter. A number stands for a 1 x 1 matrix."""
    if isinstance(value := stacked(value), Symbolic):
        return value
    matrix = finite(name, np.atleast_2d(value))
    if has_root(value):
        return value
    if matrix.shape[-1] != matrix.shape[-2] or matrix.shape[-1] == 0:
        raise ValueError(f"{name} must be a square matrix; got shape {np.shape(value)}")
    if not is_positive_definite(matrix).all():
        raise ValueError(f"{name} must be symmetric and positive definite")
    return matrix


def vector(name: str, value: Parameter, matrix: Values) -> Values:
    """A checked parameter with one element for each row of the matrix. A number is repeated."""
    checked = finite(name, value)
    if isinstance(checked, Symbolic) or isinstance(matrix, Symbolic):
        return checked
    length = matrix.shape[-1]
    return events(name, checked, (length,)) if np.ndim(checked) else finite(name, np.full(length, checked))


def events(name: str, value: ArrayLike, shape: Shape) -> np.ndarray:
    """An array whose last axes have the given shape."""
    array = numbers(name, value)
    if array.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, shape))}); got {array.shape}")
    return array


def half_log_determinant(factor: np.ndarray) -> Values:
    """Of the matrix with this Cholesky factor."""
    return np.log(np.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)


def transform(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The matrix, or each of a stack of them, times the vectors along the last axis."""
    return vectors @ matrix.T if matrix.ndim == 2 else (matrix @ vectors[..., None])[..., 0]


class Whitening(Density):
    """A distribution of vectors that is factored once, however many densities are asked for."""

    _matrix: ClassVar[str]  # the parameter that is its covariance or dispersion

    @cached_property
    def _factor(self) -> np.ndarray:
        return root_of(self._parameters[self._matrix])

    @cached_property
    def _inverse_factor(self) -> np.ndarray:
        return np.linalg.inv(self._factor)

    def _squared_distance(self, deviations: np.ndarray) -> Values:
        """Mahalanobis's."""
        with np.errstate(invalid="ignore", over="ignore"):
            z = transform(self._inverse_factor, deviations)
            distance = np.vecdot(z, z)
        if np.isnan(distance).any():  # whitening turns an infinite component into NaN
            return np.where(np.isnan(distance) & ~np.isnan(deviations).any(axis=-1), np.inf, distance)[()]
        return distance


class MultivariateNormal(Whitening, Portfolios):
    """The normal distribution of a vector. As everywhere `mean()` is a method; the attribute is `mu`."""

    _matrix = "cov"
    _event_axes: ClassVar = {"mean": 1, "cov": 2}
    mu: Values
    cov: Values

    def __init__(self, mean: Parameter, cov: Parameter) -> None:
        matrix = covariance("cov", cov)
        super().__init__(mean=vector("mean", mean, matrix), cov=matrix)
        vars(self)["mu"] = self.parameters["mean"]

    @property
    def dimension(self) -> int:
        """The length of one vector."""
        return self.cov.shape[-1]

    def logpdf(self, x: ArrayLike) -> Values:
        distance = self._squared_distance(events("x", x, (self.dimension,)) - self.mu)
        return -0.5 * (distance + self.dimension * np.log(2 * np.pi)) - half_log_determinant(self._factor)

    def support(self) -> tuple[float, float]:
        """The least and greatest possible values of an entry."""
        return -np.inf, np.inf

    def mean(self) -> np.ndarray:
        """The mean, with the vector along the last axis."""
        return self.mu + np.zeros((*self.batch_shape, 1))

    def var(self) -> np.ndarray:
        """The variance of each component."""
        return np.diagonal(self.cov, axis1=-2, axis2=-1) + np.zeros((*self.batch_shape, 1))

    def _mixture(self) -> tuple[Values, Values, Values]:
        return self.mu, np.zeros(self.dimension), np.asarray(self.cov)

    def _sum(self, mu: Values, _beta: Values, dispersion: Values) -> Normal:
        return Normal(mu, np.sqrt(dispersion))

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return self.mu + transform(self._factor, generator.standard_normal((*shape, self.dimension)))


def _bartlett(generator: np.random.Generator, df: np.ndarray, shape: Shape) -> np.ndarray:
    """Lower triangles with normals below the diagonal, and on it chi variables with these degrees of freedom."""
    k = df.shape[-1]
    factor = np.tril(generator.standard_normal((*shape, k, k)), -1)
    factor[..., range(k), range(k)] = np.sqrt(generator.chisquare(df, (*shape, k)))
    return factor


def _factor_where(valid: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    usable = matrices if valid.all() else np.where(valid[..., None, None], matrices, np.eye(matrices.shape[-1]))
    return np.linalg.cholesky(usable)


class LKJ(Density):
    """Correlation matrices with density proportional to det^(eta - 1). A prior takes `dimension` from its model."""

    eta: Values
    dimension: int | None

    def __init__(self, eta: Parameter = 1.0, dimension: int | None = None) -> None:
        order = None if dimension is None else as_integer("dimension", dimension, minimum=1)
        super().__init__(eta=positive("eta", eta), dimension=order)

    def _order(self) -> int:
        if self.dimension is None:
            raise ValueError("this needs the size of the matrix: use LKJ(eta, dimension=...)")
        return self.dimension

    def logpdf(self, x: ArrayLike) -> Values:
        k = self.dimension or np.atleast_2d(x).shape[-1]
        x = events("x", x, (k, k))
        valid = is_positive_definite(x) & np.all(np.abs(np.diagonal(x, axis1=-2, axis2=-1) - 1) < 1e-8, axis=-1)
        # Level j of a vine holds k - j partial correlations, each a symmetric beta on (-1, 1).
        count = np.arange(1, k)
        log_volume = scipy.special.betaln(0.5, np.add.outer(self.eta, (count - 1) / 2)) @ count
        log_determinant = 2 * half_log_determinant(_factor_where(valid, x))
        return np.where(valid, (self.eta - 1) * log_determinant - log_volume, -np.inf)[()]

    def support(self) -> tuple[float, float]:
        """The least and greatest possible values of an entry."""
        return -1.0, 1.0

    def mean(self) -> np.ndarray:
        """The identity matrix. This needs a `dimension`."""
        return np.eye(self._order()) + np.zeros((*self.batch_shape, 1, 1))

    def var(self) -> np.ndarray:
        """The variance of each element."""
        k = self._order()
        return np.multiply.outer(1 / (2 * self.eta + k - 1), 1 - np.eye(k))

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        # The correlations of a Wishart matrix with 2 eta + k - 1 degrees of freedom follow this distribution.
        k = self._order()
        factor = _bartlett(generator, np.add.outer(2 * self.eta, np.arange(k)[::-1]), shape)
        factor[..., 0, 0] = 1
        factor /= np.linalg.norm(factor, axis=-1, keepdims=True)
        return np.where(np.eye(k, dtype=bool), 1, factor @ factor.mT)


class InverseWishart(Density):
    """k x k covariance matrices with density proportional to det(x)^(-(df + k + 1)/2) exp(-tr(scale x^-1)/2)."""

    _event_axes: ClassVar = {"scale": 2}
    df: Values
    scale: Values

    def __init__(self, df: Parameter, scale: Parameter) -> None:
        super().__init__(df=positive("df", df), scale=covariance("scale", scale))

    def _check(self) -> None:
        require(self.df > self.dimension - 1, "df", self.df, f"greater than {self.dimension - 1} for this scale")

    @property
    def dimension(self) -> int:
        """The number of rows of one matrix."""
        return self.scale.shape[-1]

    def logpdf(self, x: ArrayLike) -> Values:
        from .._native.linalg.lapack import solve_lower_each  # it imports scipy.linalg

        k = self.dimension
        x = events("x", x, (k, k))
        valid = is_positive_definite(x)
        factor, root = _factor_where(valid, x), root_of(self.scale)
        trace = np.einsum("...ij,...ij->...", half := solve_lower_each(factor, root.mT), half)
        constant = self.df * (half_log_determinant(root) - k / 2 * np.log(2)) - scipy.special.multigammaln(
            self.df / 2, k
        )
        return np.where(valid, constant - (self.df + k + 1) * half_log_determinant(factor) - trace / 2, -np.inf)[()]

    def support(self) -> tuple[float, float]:
        """The least and greatest possible values of an entry."""
        return -np.inf, np.inf

    def _excess(self, least: int) -> np.ndarray:
        excess = np.asarray(self.df - self.dimension)[..., None, None]
        return np.where(excess > least, excess, np.nan)

    def mean(self) -> np.ndarray:
        """NaN unless df > k + 1."""
        return self.scale / (self._excess(1) - 1)

    def var(self) -> np.ndarray:
        """The variance of each element; NaN unless df > k + 3."""
        m, diagonal = self._excess(3), np.diagonal(self.scale, axis1=-2, axis2=-1)
        products = diagonal[..., None] * diagonal[..., None, :]
        return ((m + 1) * self.scale**2 + (m - 1) * products) / (m * (m - 1) ** 2 * (m - 3))

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        factor = _bartlett(generator, np.subtract.outer(self.df, np.arange(self.dimension)), shape)
        root = np.linalg.solve(factor, root_of(self.scale).mT)
        return root.mT @ root
