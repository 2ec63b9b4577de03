"""Linear regression. The rows [X y] are kept as centred `Moments`, and the posterior comes from a QR factorisation."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from hbcore.conjugate.family import Conjugate
from hbcore.conjugate.normal import log_evidence_at, log_evidence_over
from hbcore.conjugate.statistics import Moments, combined_root
from hbcore.distributions import InverseGamma, MultivariateNormal, Normal, StudentT
from hbcore.distributions.base import Values, finite, positive
from hbcore.distributions.factored import from_root, per_matrix, root_of
from hbcore.distributions.multivariate import events, half_log_determinant, transform
from hbcore.distributions.normal_joint import MultivariateNormalInverseGamma


class _Regression(Conjugate):
    """The prior has three parts: normal coefficients, the noise sd at which they are so, and the variance's prior."""

    _event_axes: ClassVar = {"mean": 1, "cov": 2}

    def __init__(self, mean: ArrayLike, cov: ArrayLike, unit: Values, variance: InverseGamma | None) -> None:
        if np.ndim(cov) < 2:
            diagonal = np.atleast_1d(positive("cov", cov))
            cov = np.eye(max(len(diagonal), np.atleast_1d(mean).shape[-1])) * diagonal
        distribution = MultivariateNormal(mean, cov)
        shapes = [distribution.batch_shape, np.shape(unit), () if variance is None else variance.batch_shape]
        super().__init__((distribution, unit, variance), shapes, Moments.empty(distribution.dimension + 1))

    def update(self, X: ArrayLike, y: ArrayLike, *, where: ArrayLike = True) -> Self:
        """The state after these rows, leaving out those at which `where` is false. X includes any intercept."""
        if np.ndim(y) != np.ndim(X) - 1 and not self.shape:
            raise ValueError(f"X must have one axis more than y; got shapes {np.shape(X)} and {np.shape(y)}")
        return self._update(where, {"X": (X, (self._prior[0].dimension,)), "y": (y, ())})

    def _summarise(self, used: np.ndarray | None, *data: np.ndarray) -> Moments:
        return Moments.of(np.concatenate([data[0], data[1][..., None]], axis=-1), used)

    def _fit(self) -> tuple[np.ndarray, np.ndarray, Values, Values]:
        """The coefficients, a root of their covariance per unit noise variance, the penalised sum of squares, and the
        log of the factor by which their spread has shrunk.
        """
        (distribution, unit, _), seen = self._prior, self._seen
        whiten = np.linalg.inv(root_of(distribution.cov)) * per_matrix(unit) + np.zeros((*self.shape, 1, 1))
        prior_rows = np.concatenate([whiten, transform(whiten, distribution.mu)[..., None]], axis=-1)
        mean_row = per_matrix(np.sqrt(seen.count)) * seen.mean_less(0)[..., None, :]
        root = combined_root(mean_row, seen.root, prior_rows)
        spread = np.linalg.inv(root[..., :-1, :-1])
        shrinkage = half_log_determinant(np.abs(spread)) + half_log_determinant(whiten)
        return (spread @ root[..., :-1, -1:])[..., 0], spread, root[..., -1, -1] ** 2, shrinkage

    @property
    def coefficients(self) -> np.ndarray:
        """Their posterior mean."""
        return self._fit()[0]

    def _predict(self, X: Any) -> tuple[Values, Values, Values]:
        """Each row's mean and sd, per unit noise sd, and the penalised sum of squares."""
        X = events("X", finite("X", self._matched({"X": X}, 1)["X"]), (self._prior[0].dimension,))
        mean, spread, squares, _ = self._fit()
        return np.vecdot(X, mean), np.hypot(1, np.linalg.norm(transform(spread.mT, X), axis=-1)), squares


class LinearRegression(_Regression):
    """y = X beta + N(0, v), where v is InverseGamma(shape, scale) and beta given v is N(mean, v cov).

    A number or a vector for `cov` is its diagonal.
    """

    def __init__(self, mean: ArrayLike, cov: ArrayLike, shape: ArrayLike, scale: ArrayLike) -> None:
        super().__init__(mean, cov, 1.0, InverseGamma(shape, scale))

    def _variance(self, squares: Values) -> tuple[Values, Values]:
        prior = self._prior[2]
        return prior.shape + self.n_obs / 2, prior.scale + squares / 2

    @property
    def posterior(self) -> MultivariateNormalInverseGamma:
        mean, spread, squares, _ = self._fit()
        return MultivariateNormalInverseGamma(mean, from_root(spread), *self._variance(squares))

    def predictive(self, X: ArrayLike) -> StudentT:
        """The distribution of a new response at each row of X, taken alone."""
        mean, sd, squares = self._predict(X)
        shape, scale = self._variance(squares)
        return StudentT(2 * shape, mean, sd * np.sqrt(scale / shape))

    def _log_evidence(self) -> Values:
        *_, squares, shrinkage = self._fit()
        return log_evidence_over(self._prior[2], self.n_obs, squares) + shrinkage


class KnownNoiseRegression(_Regression):
    """y = X beta + noise with a known standard deviation, where beta is N(mean, cov)."""

    def __init__(self, mean: ArrayLike, cov: ArrayLike, noise_sd: ArrayLike) -> None:
        super().__init__(mean, cov, positive("noise_sd", noise_sd), None)

    @property
    def posterior(self) -> MultivariateNormal:
        mean, spread, *_ = self._fit()
        return MultivariateNormal(mean, from_root(spread * per_matrix(self._prior[1])))

    def predictive(self, X: ArrayLike) -> Normal:
        """The distribution of a new response at each row of X, taken alone."""
        mean, sd, _ = self._predict(X)
        return Normal(mean, sd * self._prior[1])

    def _log_evidence(self) -> Values:
        *_, squares, shrinkage = self._fit()
        return log_evidence_at(self._prior[1], self.n_obs, squares) + shrinkage
