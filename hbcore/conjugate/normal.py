"""Normal observations with an unknown mean, variance or both. Their sums are kept as centred `Moments`."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from hbcore.conjugate.family import Conjugate
from hbcore.conjugate.statistics import Moments, combined_root
from hbcore.distributions import GH, GIG, InverseGamma, Normal, StudentT, normal_joint
from hbcore.distributions.base import Values, finite, positive
from hbcore.distributions.compound import MultivariateT
from hbcore.distributions.factored import from_root, root_of
from hbcore.distributions.multivariate import half_log_determinant


def log_evidence_at(sd: Values, n: Values, squares: Values) -> Values:
    """The log-density of n normal errors with this sum of squares."""
    return -0.5 * (n * np.log(2 * np.pi) + squares / sd**2) - n * np.log(sd)


def log_evidence_over(prior: Any, n: Values, squares: Values) -> Values:
    """The same, with their variance integrated out under an inverse gamma prior."""
    half = np.maximum(n, 1) / 2
    growth = special.gammaln(half) - special.betaln(prior.shape, half)  # accurate even if the shape is huge
    return (
        growth - half * np.log(2 * np.pi * prior.scale) - (prior.shape + half) * np.log1p(squares / (2 * prior.scale))
    )


class _Scalar(Conjugate):
    """The prior is a distribution, and any known parameter of the model."""

    def __init__(self, distribution: Any, known: Values = 0.0) -> None:
        super().__init__((distribution, known), [distribution.batch_shape, np.shape(known)], Moments.empty(1))

    def update(self, x: ArrayLike, *, where: ArrayLike = True) -> Self:
        """The state after x, leaving out the observations at which `where` is false."""
        return self._update(where, {"x": (x, ())})

    def _summarise(self, used: np.ndarray | None, *data: np.ndarray) -> Moments:
        return Moments.of(data[0][..., None], used)

    def _shrink(self, centre: Values, count: Values = np.inf) -> tuple[Values, Values]:
        """With `count` prior observations at `centre`, the mean of all and the sum of squares about it."""
        mean, between = self._seen.pool(np.expand_dims(centre, -1), count)
        return mean[..., 0], self._seen.root[..., 0, 0] ** 2 + between[..., 0] ** 2


class NormalMean(_Scalar):
    """An unknown mean with a Normal(mean, sd) prior, observed with the known `noise_sd`."""

    def __init__(self, mean: ArrayLike, sd: ArrayLike, noise_sd: ArrayLike) -> None:
        super().__init__(Normal(mean, sd), positive("noise_sd", noise_sd))

    def _fit(self) -> tuple[Values, Values, Values]:
        prior, noise_sd = self._prior
        count = (noise_sd / prior.std()) ** 2
        return *self._shrink(prior.mean(), count), count

    @property
    def posterior(self) -> Normal:
        mean, _, count = self._fit()
        return Normal(mean, self._prior[1] / np.sqrt(count + self.n_obs))

    def predictive(self) -> Normal:
        """The distribution of the next observation."""
        posterior = self.posterior
        return Normal(posterior.mean(), np.hypot(posterior.std(), self._prior[1]))

    def _log_evidence(self) -> Values:
        _, squares, count = self._fit()
        return log_evidence_at(self._prior[1], self.n_obs, squares) - 0.5 * np.log1p(self.n_obs / count)


class NormalVariance(_Scalar):
    """An unknown variance with an InverseGamma(shape, scale) prior, about the known `mean`."""

    def __init__(self, shape: ArrayLike, scale: ArrayLike, mean: ArrayLike = 0.0) -> None:
        super().__init__(InverseGamma(shape, scale), finite("mean", mean))

    @property
    def posterior(self) -> InverseGamma:
        prior, mean = self._prior
        return InverseGamma(prior.shape + self.n_obs / 2, prior.scale + self._shrink(mean)[1] / 2)

    def predictive(self) -> StudentT:
        """The distribution of the next observation."""
        distribution = self.posterior
        return StudentT(2 * distribution.shape, self._prior[1], np.sqrt(distribution.scale / distribution.shape))

    def _log_evidence(self) -> Values:
        prior, mean = self._prior
        return log_evidence_over(prior, self.n_obs, self._shrink(mean)[1])


class GIGVariance(_Scalar):
    """An unknown variance with a GIG(lam, chi, psi) prior, about the known `mean`."""

    def __init__(self, lam: ArrayLike, chi: ArrayLike, psi: ArrayLike, mean: ArrayLike = 0.0) -> None:
        super().__init__(GIG(lam, chi, psi), finite("mean", mean))

    @property
    def posterior(self) -> GIG:
        prior, mean = self._prior
        return GIG(prior.lam - self.n_obs / 2, prior.chi + self._shrink(mean)[1], prior.psi)

    def predictive(self) -> GH:
        """The distribution of the next observation."""
        distribution = self.posterior
        return GH(distribution.lam, distribution.chi, distribution.psi, mu=self._prior[1])

    def _log_evidence(self) -> Values:
        """Likelihood times prior over posterior, which is the same at any variance: take the mode of its logarithm."""
        (prior, mean), posterior = self._prior, self.posterior
        total = np.hypot(posterior.lam, np.sqrt(posterior.chi) * np.sqrt(posterior.psi)) + np.abs(posterior.lam)
        with np.errstate(divide="ignore"):
            at = np.where(posterior.lam > 0, total / posterior.psi, posterior.chi / total)
        return log_evidence_at(np.sqrt(at), self.n_obs, self._shrink(mean)[1]) + prior.logpdf(at) - posterior.logpdf(at)


class NormalInverseGamma(_Scalar):
    """An unknown variance, InverseGamma(shape, scale), and an unknown mean, as if seen in `count` observations."""

    def __init__(self, mean: ArrayLike, count: ArrayLike, shape: ArrayLike, scale: ArrayLike) -> None:
        super().__init__(normal_joint.NormalInverseGamma(finite("mean", mean), count, shape, scale))

    @property
    def posterior(self) -> normal_joint.NormalInverseGamma:
        prior, n = self._prior[0], self.n_obs
        mean, squares = self._shrink(prior.mu, prior.count)
        return normal_joint.NormalInverseGamma(mean, prior.count + n, prior.shape + n / 2, prior.scale + squares / 2)

    def predictive(self) -> StudentT:
        """The distribution of the next observation."""
        distribution = self.posterior
        return distribution.replace(count=distribution.count / (distribution.count + 1)).location

    def _log_evidence(self) -> Values:
        prior = self._prior[0]
        squares = self._shrink(prior.mu, prior.count)[1]
        return log_evidence_over(prior, self.n_obs, squares) - 0.5 * np.log1p(self.n_obs / prior.count)


class NormalInverseWishart(Conjugate):
    """Vectors with an unknown covariance, InverseWishart(df, scale), and a mean as if seen in `count` observations."""

    _event_axes: ClassVar = {"mean": 1, "scale": 2}

    def __init__(self, mean: ArrayLike, count: ArrayLike, df: ArrayLike, scale: ArrayLike) -> None:
        prior = normal_joint.NormalInverseWishart(finite("mean", mean), count, df, scale)
        super().__init__((prior,), [prior.batch_shape], Moments.empty(prior.scale.shape[-1]))

    def update(self, x: ArrayLike, *, where: ArrayLike = True) -> Self:
        """The state after the vectors along the last axis of x, leaving out those at which `where` is false."""
        return self._update(where, {"x": (x, self._prior[0].scale.shape[-1:])})

    def _summarise(self, used: np.ndarray | None, *data: np.ndarray) -> Moments:
        return Moments.of(data[0], used)

    def _fit(self) -> tuple[np.ndarray, np.ndarray]:
        """The posterior's mean, and a root of its scale."""
        prior, seen = self._prior[0], self._seen
        mean, between = seen.pool(prior.mu, prior.count)
        return mean, combined_root(root_of(prior.scale).mT, seen.root, between[..., None, :])

    @property
    def posterior(self) -> normal_joint.NormalInverseWishart:
        prior, (mean, root) = self._prior[0], self._fit()
        return normal_joint.NormalInverseWishart(
            mean, prior.count + self.n_obs, prior.df + self.n_obs, from_root(root.mT)
        )

    def predictive(self) -> MultivariateT:
        """The distribution of the next observation."""
        distribution = self.posterior
        return distribution.replace(count=distribution.count / (distribution.count + 1)).location

    def _log_evidence(self) -> Values:
        prior, n = self._prior[0], self.n_obs
        k, df = prior.scale.shape[-1], prior.df + n
        gammas = special.multigammaln(df / 2, k) - special.multigammaln(prior.df / 2, k)
        before, after = map(half_log_determinant, (root_of(prior.scale), np.abs(self._fit()[1])))
        return gammas + prior.df * before - df * after - k / 2 * (n * np.log(np.pi) + np.log1p(n / prior.count))
