"""How a table's column is read as the response of a GLMM."""

from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from hbcore._native.families.outcomes import Outcomes
from hbcore.formula import Design
from hbcore.mixed.families.family import Family
from hbcore.mixed.form.predictors import DISPERSION, ZERO_INFLATION, predictors_of


class Counts:
    """Each row's events in so many trials (one, for a count), with a weight that multiplies its log-likelihood."""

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
        whole = np.abs(self.events - self.events.round()) + np.abs(self.trials - self.trials.round()) < 1e-6
        self._require(whole, "whole numbers of events (with shares, give the trials as weights)")
        self.events, self.trials = self.events.round(), self.trials.round()
        if not self.events.any() or (distribution.has_trials and (self.events == self.trials).all()):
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

    def outcomes(self, with_pairs: bool = False) -> Outcomes:
        """For the form's `rows`, or with pairs for its `paired_rows`."""
        distribution, density, m = self.family.distribution, self.family.density, 1 + len(self.further)
        base = 0.0 if self.is_binary else float(self.weights @ distribution.log_constant(self.events, self.trials))
        offset = self.offset if m == 1 else np.pad(self.offset, (0, len(self.y) * (m - 1) * (2 + m * with_pairs) // 2))
        arguments = density, self.events, self.trials, self.weights, offset, base
        if not density.has_dispersion:
            return Outcomes(*arguments, with_pairs=with_pairs)
        distinct, places = np.unique(self.events, return_inverse=True)
        return Outcomes(*arguments, distinct, np.bincount(places, self.weights), DISPERSION in self.further, with_pairs)

    def of_mean(self) -> Self:
        """With no other predictor, and without the zeros if they are a hurdle's. It serves for starts and priors."""
        own = copy(self)
        own.family, own.further = replace(self.family, is_inflated=False), []
        if self.family.density.is_truncated:
            own.weights, own.events = self.weights * (self.events > 0), np.maximum(self.events, 1)
        return own

    def start(self, predictor: str) -> float:
        """A first guess at a further predictor."""
        zeros = (np.count_nonzero(self.events == 0) + 0.5) / (len(self.events) + 1)
        chance = zeros if self.family.density.is_truncated else zeros / 2
        return {DISPERSION: -1.0, ZERO_INFLATION: float(np.log(chance / (1 - chance)))}[predictor]

    def overall_predictor(self) -> float:
        """Roughly the intercept of a model with no other effect."""
        events = self.weights @ self.events
        if self.family.link == "log":
            top = self.offset.max()
            return float(np.log(events / (self.weights @ np.exp(self.offset - top))) - top)
        return float(self.family.link_function.predictor(events / (self.weights @ self.trials)) - self.offset.mean())

    def own_predictors(self) -> np.ndarray:
        """A finite linear predictor for each row by itself: its own rate, with one event's worth of the overall one."""
        link = self.family.link_function
        overall = link.inverse(np.clip(self.offset + self.overall_predictor(), -700, 700))
        overall = np.clip(overall, 1e-12, 1 - 1e-12 if link.complement else None)
        prior_trials = 1 / (np.minimum(overall, 1 - overall) if link.complement else overall)
        own = (self.events + overall * prior_trials) / (self.trials + prior_trials)
        eta = link.predictor(np.minimum(own, 1 - 1e-15) if link.complement else own)
        return np.concatenate([eta, *(np.full_like(eta, self.start(name)) for name in self.further)])
