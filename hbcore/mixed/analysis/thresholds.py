"""The responses of a model with threshold traits."""

from dataclasses import replace

import numpy as np
from scipy import special

from hbcore.families.conditional import Parameters
from hbcore.families.links import LINKS
from hbcore.formula import Encoded
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws
from hbcore.mixed.analysis.observations import Scalars, normal_scores
from hbcore.mixed.analysis.structured import StructuredObservations
from hbcore.mixed.families.thresholds import ThresholdFamily


def mean_scores(draws: Draws, rows: Encoded) -> np.ndarray:
    """Shaped (draw, trait, row). The effects of unseen levels add to a liability's variance."""
    family, eta = draws.engine.family, draws.predictor(rows)
    assert isinstance(family, ThresholdFamily)
    unseen = [factor for factor in prediction.stacked(rows).factors if (factor.codes < 0).any()]
    added = sum(np.square(draws.unseen_loadings(factor)).sum(axis=-1).reshape(eta.shape) for factor in unseen)
    return family.response_mean(eta, draws.scalars, added)


class ThresholdObservations(StructuredObservations):
    """A threshold trait's values are the scores of its categories."""

    family: ThresholdFamily

    def mean(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        return self.family.response_mean(eta, scalars)

    def variance(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        of_scores = self.family.response_mean(eta, scalars, power=2) - self.mean(eta, scalars) ** 2
        return np.where(np.c_[list(map(bool, self.family.labels))], of_scores, super().variance(eta, scalars))

    def draw(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        values = super().draw(eta, scalars, generator)
        for a, ordinal in self.family.ordinals.items():
            is_above = values[:, a, :, None] > scalars["thresholds"][..., self.family.spans[a]]
            values[:, a] = ordinal.scores[is_above.sum(axis=-1)]
        return values

    def log_density(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """That of a row's Gaussian traits, plus the log probability of its category given those."""
        y, places = self.y.copy(), list(self.family.ordinals)
        if (np.isfinite(y[places]).sum(axis=0) > 1).any():
            raise ValueError("the likelihood of a row with two threshold traits has no closed form")
        y[places] = np.nan
        gaussian = StructuredObservations(**vars(replace(self, y=y)))
        total, R = gaussian.log_density(eta, scalars), scalars["residual"][:, 0, 0]
        errors, (kinds, _, present) = np.nan_to_num(y - eta), gaussian._kinds
        inverses = np.linalg.inv(np.where(present[:, None] & present[..., None], R[:, None], np.eye(len(y))))
        for a, ordinal in self.family.ordinals.items():
            seen, across = np.isfinite(self.y[a]), R[:, None, a] * present
            slopes = np.einsum("dkab,dkb->dka", inverses, across)
            means = eta[:, a, seen] + np.einsum("dra,dar->dr", slopes[:, kinds[seen]], errors[..., seen])
            sds = np.sqrt(1 - np.vecdot(slopes, across))[:, kinds[seen]]
            thresholds = tuple(np.moveaxis(scalars["thresholds"][..., self.family.spans[a]], -1, 0))
            at = Parameters(LINKS["probit"], means, 1.0, sds, shapes=thresholds)
            total[:, seen] += ordinal.log_probability(self.y[a, seen], at)
        return total

    def quantile_residuals(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        """Of each trait by itself, so those of a row are correlated."""
        scores = self.residuals("pearson", eta, scalars)
        for a, ordinal in self.family.ordinals.items():
            bounds, codes = (
                np.r_[-np.inf, scalars["thresholds"][0, 0, self.family.spans[a]], np.inf],
                ordinal.codes(self.y[a]),
            )
            from_it, above = special.ndtr(eta[:, a] - bounds[codes]), special.ndtr(eta[:, a] - bounds[codes + 1])
            scores[:, a] = normal_scores(above + (from_it - above) * generator.random(above.shape))
        return np.where(np.isnan(self.y), np.nan, scores)

    def deviance_residuals(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        raise ValueError("threshold traits have no deviance residuals; use 'quantile', or predictive_check()")
