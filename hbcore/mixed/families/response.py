"""How a table's column is read as the response of a GLMM."""

from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore.formula import Design
from hbcore.mixed.families.family import Family
from hbcore.mixed.form.predictors import DISPERSION, ZERO_INFLATION, JoinedDesign, predictors_of

FIRST_DISPERSION = 0.3  # of counts


class GlmResponse:
    """Each row's `events`, or its value, in so many trials, with a weight that multiplies its log-likelihood."""

    def __init__(self, family: Family, design: Design, y: np.ndarray) -> None:
        self.family, self.design, self.y = family, design, y
        distribution, n = family.distribution, len(y)
        self._require(np.isfinite(y), "finite")
        self._require(distribution.allows(y), distribution.support)
        self.weights = design.row_values.get("weights", np.ones(n))
        self.events, self.trials = y, np.ones(n)
        if y.ndim == 2 and (not distribution.has_trials or y.shape[1] != 2):
            raise ValueError(f"{design.response_name} has {y.shape[1]} columns; only cbind(successes, failures) may")
        if y.ndim == 2:
            self.events, self.trials = y[:, 0], y.sum(axis=1)
        elif distribution.has_trials:
            self._require(y <= 1, "0 or 1, two labels, cbind(successes, failures), or a share of `weights` trials")
            if (y % 1).any():  # shares, so the weights are the trials
                self.events, self.trials, self.weights = y * self.weights, self.weights, np.ones(n)
        if distribution.is_count:
            whole = np.abs(self.events - self.events.round()) + np.abs(self.trials - self.trials.round()) < 1e-6
            self._require(whole, "whole numbers of events (with shares, give the trials as weights)")
            self.events, self.trials = self.events.round(), self.trials.round()
            is_constant = not self.events.any() or (distribution.has_trials and (self.events == self.trials).all())
        else:
            is_constant = not np.ptp(y)
        if is_constant:
            raise ValueError(f"the response {design.response_name} is constant, so there is nothing to explain")
        self.offset = np.zeros(n) if design.offset is None else design.offset
        self.further = predictors_of(design)[1:]
        if DISPERSION in self.further and not distribution.has_dispersion:
            raise ValueError(f"the {family.name} family has no dispersion; for counts, use 'negative_binomial'")
        if family.is_inflated and self.is_binary:
            raise ValueError("zero inflation cannot be told from the mean of a binary outcome; leave it out")

    def _require(self, holds: np.ndarray, condition: str) -> None:
        if not holds.all():
            place = int(np.argmin(holds.reshape(len(holds), -1).all(axis=1)))
            row = place if self.design.rows is None else self.design.rows[place]
            raise ValueError(
                f"the {self.family.name} response {self.design.response_name} must be {condition}, "
                f"but row {row} has {self.y[place]}"
            )

    @property
    def is_binary(self) -> bool:
        return self.family.distribution.has_trials and bool(self.trials.max() == 1)

    @property
    def has_residual(self) -> bool:
        """Whether a random effect for each row could not be told from the family's own variation."""
        return self.is_binary or not self.family.is_count

    def likelihood(self, with_pairs: bool = False) -> RowLikelihood:
        """For the form's `rows`, or with pairs for its `paired_rows`."""
        distribution, density, m = self.family.distribution, self.family.density, 1 + len(self.further)
        base = 0.0 if self.is_binary else float(self.weights @ distribution.log_constant(self.events, self.trials))
        offset = self.offset
        if self.further and isinstance(self.design, JoinedDesign):  # whose offsets are from held coefficients
            own = [np.zeros(len(offset)) if part.offset is None else part.offset for part in self.design.parts.values()]
            offset = np.pad(np.concatenate(own), (0, len(offset) * m * (m - 1) // 2 * with_pairs))
        arguments = density, self.events, self.trials, self.weights, offset, base
        if not density.has_dispersion:
            return RowLikelihood(*arguments, with_pairs=with_pairs)
        distinct, places = np.unique(self.events if distribution.is_count else self.trials, return_inverse=True)
        return RowLikelihood(
            *arguments, distinct, np.bincount(places, self.weights), DISPERSION in self.further, with_pairs
        )

    def of_mean(self) -> Self:
        """With no other predictor, and without the zeros if they are a hurdle's. It serves for starts and priors."""
        own = copy(self)
        own.family, own.further = replace(self.family, is_inflated=False), []
        if self.family.density.is_truncated:
            own.weights, own.events = self.weights * (self.events > 0), np.maximum(self.events, 1)
        return own

    def rough_dispersion(self, likelihood: RowLikelihood, eta: np.ndarray) -> float:
        """For the mean alone, at this predictor. Counts need none to start from."""
        if self.family.is_count:
            return 0.0
        best = 0.0
        for step in 16, 8, 4, 2, 1, 0.5:
            best = max(best - step, best, best + step, key=lambda x: likelihood.expand(eta, np.exp(x))[0])
        return float(np.exp(best))

    def start(self, predictor: str, dispersion: float) -> float:
        """A first guess at a further predictor, given the rough dispersion."""
        zeros = (np.count_nonzero(self.events == 0) + 0.5) / (len(self.events) + 1)
        chance = zeros if self.family.density.is_truncated else zeros / 2
        return float(
            np.log({DISPERSION: dispersion or FIRST_DISPERSION, ZERO_INFLATION: chance / (1 - chance)}[predictor])
        )

    def overall_predictor(self) -> float:
        """Roughly the intercept of a model with no other effect."""
        events = self.weights @ self.events
        if self.family.link == "log":
            top = self.offset.max()
            return float(np.log(events / (self.weights @ np.exp(self.offset - top))) - top)
        return float(self.family.link_function.predictor(events / (self.weights @ self.trials)) - self.offset.mean())

    def own_predictors(self, dispersion: float) -> np.ndarray:
        """Finite linear predictors for each row by itself. A count gets one event's worth of the overall rate."""
        link, own = self.family.link_function, self.events
        if self.family.is_count:
            overall = link.inverse(np.clip(self.offset + self.overall_predictor(), -700, 700))
            overall = np.clip(overall, 1e-12, 1 - 1e-12 if link.complement else None)
            prior_trials = 1 / (np.minimum(overall, 1 - overall) if link.complement else overall)
            own = (self.events + overall * prior_trials) / (self.trials + prior_trials)
        eta = link.predictor(np.minimum(own, 1 - 1e-15) if link.complement else own)
        return np.concatenate([eta, *(np.full_like(eta, self.start(name, dispersion)) for name in self.further)])
