"""Distributions of one proportion, and of several that sum to one."""

from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from .._native.distributions.densities import DensityKind
from .base import Continuous, Density, Parameter, Shape, Symbolic, Values, positive
from .multivariate import events


def beta_tail(a: Values, b: Values, x: Values, upper: bool) -> Values:
    """The probability above or below x. scipy's `betaincc` is slow, so it serves only where 1 - cdf loses digits."""
    below = special.betainc(a, b, x)
    if not upper:
        return below
    above = np.array(1 - below)
    if (small := above < 0.02).any():
        above[small] = special.betaincc(*(np.broadcast_to(value, small.shape)[small] for value in (a, b, x)))
    return above


class Beta(Continuous):
    """Density proportional to x^(a - 1) (1 - x)^(b - 1)."""

    _density = DensityKind.BETA
    a: Values
    b: Values

    def __init__(self, a: Parameter, b: Parameter) -> None:
        super().__init__(a=positive("a", a), b=positive("b", b))

    def support(self) -> tuple[Values, Values]:
        return 0.0, 1.0

    def _tail(self, x: np.ndarray, upper: bool) -> Values:
        return beta_tail(self.a, self.b, x, upper)

    def _quantile(self, q: np.ndarray, upper: bool) -> Values:
        return (special.betainccinv if upper else special.betaincinv)(self.a, self.b, q)

    def _moments(self) -> tuple[Values, Values]:
        total = self.a + self.b
        return self.a / total, (self.a / total) * (self.b / total) / (total + 1)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return generator.beta(self.a, self.b, shape)


class Dirichlet(Density):
    """Vectors that sum to one, with density proportional to the product of x^(alpha - 1) along the last axis."""

    _event_axes: ClassVar = {"alpha": 1}
    alpha: Values

    def __init__(self, alpha: Parameter) -> None:
        checked = positive("alpha", alpha)
        if not isinstance(checked, Symbolic) and np.shape(checked)[-1:] in ((), (0,)):
            raise ValueError("alpha must hold a concentration for each component")
        super().__init__(alpha=checked)

    @property
    def dimension(self) -> int:
        """The number of shares."""
        return self.alpha.shape[-1]

    def logpdf(self, x: ArrayLike) -> Values:
        """With respect to all components but one."""
        x = events("x", x, (self.dimension,))
        outside = (x < 0).any(axis=-1) | (np.abs(x.sum(axis=-1) - 1) > 1e-8)
        constant = special.gammaln(self.alpha.sum(axis=-1)) - special.gammaln(self.alpha).sum(axis=-1)
        with np.errstate(invalid="ignore"):
            return np.where(outside, -np.inf, constant + special.xlogy(self.alpha - 1, x).sum(axis=-1))[()]

    def support(self) -> tuple[float, float]:
        """The least and greatest possible values of an entry."""
        return 0.0, 1.0

    def mean(self) -> np.ndarray:
        """The expected shares, along the last axis."""
        return self.alpha / self.alpha.sum(axis=-1, keepdims=True)

    def var(self) -> np.ndarray:
        """The variance of each component."""
        return self.mean() * (1 - self.mean()) / (self.alpha.sum(axis=-1, keepdims=True) + 1)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        # Gamma(a) is Gamma(a + 1) U^(1/a). In logarithms, small concentrations do not underflow all together.
        size = (*shape, self.dimension)
        logs = np.log(generator.standard_gamma(self.alpha + 1, size))
        return special.softmax(logs - generator.standard_exponential(size) / self.alpha, axis=-1)
