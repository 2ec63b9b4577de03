"""The distribution of each row's response, given its linear predictor."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import special

from hbcore.families.conditional import Parameters
from hbcore.families.errors import Errors
from hbcore.mixed.families import Family
from hbcore.mixed.families.censoring import Limits
from hbcore.mixed.form.known_covariance import root_of

if TYPE_CHECKING:
    from hbcore.mixed.priors.tails import Tail

Scalars = dict[str, np.ndarray]  # sigma and the family's parameters, shaped (draw, 1, ...) or else like a predictor
RESIDUALS = "response", "pearson", "deviance", "quantile"
_LEAST_TAIL = 2.0**-53  # one less it is still below one


@dataclass(frozen=True, eq=False)
class Observations:
    """Of a linear predictor plus an error. Arrays end in the rows, and a predictor starts with the draws."""

    family: Family
    tail: "Tail | None"  # the distribution of errors that are not normal
    weights: np.ndarray  # precisions
    trials: np.ndarray
    y: np.ndarray  # the successes, if there are trials; NaN in new data
    limits: Limits | None = field(default=None, kw_only=True)  # if any are censored; y then has the recorded values
    unit: float = field(default=1.0, kw_only=True)  # a large change in the predictor

    def __getitem__(self, part: slice) -> Self:
        limits = self.limits and Limits(self.limits.lower[part], self.limits.upper[part])
        return replace(self, weights=self.weights[part], trials=self.trials[part], y=self.y[..., part], limits=limits)

    def noise(self, residuals: np.ndarray) -> np.ndarray:
        """Each normal error's variance, given the model's residual covariances."""
        return residuals.item() / self.weights

    def mean(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        return eta

    def variance(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """The square of the error's scale."""
        return np.broadcast_to(scalars.get("sigma", 1.0) ** 2 / self.weights, eta.shape)

    def draw(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        errors = generator.standard_normal(eta.shape)
        if self.tail:
            values = [scalars[name][:, 0] for name in self.tail.names]
            errors = self.tail.draw(values, errors[..., None], generator)[..., 0]
        return eta + scalars.get("sigma", 1.0) / np.sqrt(self.weights) * errors

    def log_density(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        sigma, roots = scalars.get("sigma", 1.0), np.sqrt(self.weights)
        z = (self.y - eta) / sigma
        z *= roots
        if self.tail:
            standard = self.tail.log_density([scalars[name] for name in self.tail.names], z)
            return standard + np.log(roots) - np.log(sigma)
        z *= z
        z *= -0.5
        z += np.log(roots)
        z -= np.log(np.sqrt(2 * np.pi) * sigma)
        return z

    def residuals(self, kind: str, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        raw = self.y - self.mean(eta, scalars)
        if kind == "response":
            return raw / np.maximum(self.trials, 1)
        if kind == "deviance":
            return self.deviance_residuals(eta, scalars)
        return raw / np.sqrt(np.maximum(self.variance(eta, scalars), 1e-300))

    def quantile_residuals(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        """The normal scores of the responses' places in their distributions (Dunn and Smyth, 1996)."""
        errors = self._standard_errors(eta, scalars)
        if not self.tail:
            return errors
        shapes, distribution = [scalars[name].item() for name in self.tail.names], self.family.distribution
        assert isinstance(distribution, Errors)
        return np.where(
            np.isnan(errors), np.nan, normal_scores(distribution.standard_sf(np.nan_to_num(errors), shapes))
        )

    def _standard_errors(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """Uncorrelated, and of unit scale."""
        return self.residuals("pearson", eta, scalars)

    def best_predictor(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """That under which each response is most likely."""
        mode = self.tail.mode([scalars[name] for name in self.tail.names]) if self.tail else 0.0
        return self.y - mode * np.sqrt(self.variance(eta, scalars))

    def deviance_residuals(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        if self.family.is_gaussian and not self.tail:
            return self.residuals("pearson", eta, scalars)
        best = self.best_predictor(eta, scalars)
        gain = self.log_density(best, scalars) - self.log_density(eta, scalars)
        return np.sign(self.family.mean(best) - self.family.mean(eta)) * np.sqrt(2 * np.abs(gain))


@dataclass(frozen=True, eq=False)
class SamplingErrors(Observations):
    """Normal errors that are drawn with the correlations of `known_cov`. All else is of each row by itself."""

    covariance: Any

    def __getitem__(self, part: slice) -> Self:
        return replace(super().__getitem__(part), covariance=self.covariance[part][:, part])

    def draw(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        errors = (root_of(self.covariance) @ generator.standard_normal(eta.shape).T).T
        return eta + errors / np.sqrt(self.covariance.diagonal() * self.weights)


class GeneralisedObservations(Observations):
    """Of a GLMM, whose `weights` multiply the log-likelihood, unless the family takes them as precisions."""

    @property
    def _trials_and_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """As the family takes them."""
        return (self.weights, self.trials) if self.family.takes_precisions else (self.trials, self.weights)

    def _at(self, eta: np.ndarray, scalars: Scalars) -> Parameters:
        return self.family.at(eta, scalars, self._trials_and_weights[0])

    def mean(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        return self.family.distribution.mean(self._at(eta, scalars))

    def variance(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        return self.family.distribution.variance(self._at(eta, scalars)) / self._trials_and_weights[1]

    def draw(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        return self.family.distribution.draw(self._at(eta, scalars), generator)

    def log_density(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        family, at, (trials, weights) = self.family, self._at(eta, scalars), self._trials_and_weights
        shapes = [-shape.unbounded(value) for shape, value in zip(family.shapes, at.shapes, strict=True)]
        y, second = self.limits or (self.y, trials)
        terms = family.density(y, second, eta, np.log(at.dispersion + 1e-300), at.zero_inflation, shapes, self.unit)
        is_seen = self.limits is None or y == second
        if np.any(constant := is_seen * family.distribution.log_constant(self.y, trials)):
            terms = terms + constant
        return terms if np.all(weights == 1) else weights * terms

    def quantile_residuals(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        """A count, a zero or a censored value covers a range of places, among which one is drawn."""
        from_it, above = self._upper_tails(self._at(eta, scalars))
        return normal_scores(above + (from_it - above) * generator.random(eta.shape))

    def _upper_tails(self, at: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities of each response or more, and of more."""
        distribution, y = self.family.distribution, self.y
        if self.limits:
            lower, upper = (
                np.where(np.isinf(limit), limit < 0, distribution.sf(np.where(np.isinf(limit), y, limit), at))
                for limit in self.limits
            )
            return lower, upper
        above = distribution.sf(y, at)
        from_it = distribution.sf(np.maximum(y - 1, 0), at) if distribution.is_count else above
        return np.where((y == 0) & (not distribution.is_additive), 1, from_it), above

    def deviance_residuals(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """With zero inflation, the saturated model makes a zero certain, and gives other rows no extra zeros."""
        if self.limits:  # and it makes a row with one limit certain
            side = np.isinf(self.limits.upper) * 1 - np.isinf(self.limits.lower)
            gain = -self.log_density(eta, scalars)
            return np.where(side, side * np.sqrt(2 * np.abs(gain)), super().deviance_residuals(eta, scalars))
        if not self.family.is_inflated:
            return super().deviance_residuals(eta, scalars)
        plain = replace(self, family=replace(self.family, is_inflated=False), y=np.where(self.y > 0, self.y, 1))
        saturated = np.where(self.y > 0, plain.log_density(plain.best_predictor(eta, scalars), scalars), 0)
        gain = saturated - self.log_density(eta, scalars)
        return np.copysign(np.sqrt(2 * np.abs(gain)), self.y - self.mean(eta, scalars))

    def best_predictor(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        family, best = self.family, self.y / np.maximum(self.trials, 1) + np.zeros_like(eta)
        if not family.is_linear:
            reach = 1e100 if family.has_units else 700
            best = np.clip(family.link_function.predictor(np.maximum(best, 1e-300)), -reach, reach)
        is_best = family.distribution.peaks_at_response and self.limits is None
        for step in () if is_best else self.unit * 0.5 ** np.arange(-4, 24):
            trials = best + step * np.array([0, -1, 1]).reshape(3, *[1] * best.ndim)
            best = np.take_along_axis(trials, self.log_density(trials, scalars).argmax(axis=0)[None], 0)[0]
        return best


def normal_scores(upper_tails: np.ndarray) -> np.ndarray:
    return -special.ndtri(np.clip(upper_tails, _LEAST_TAIL, 1 - _LEAST_TAIL))
