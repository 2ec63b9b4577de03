"""How a table's column is read as the response of a GLMM."""

import numpy as np

from hbcore._native.families.outcomes import Outcomes
from hbcore.formula import Design
from hbcore.mixed.families.family import Family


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

    def outcomes(self) -> Outcomes:
        distribution, density = self.family.distribution, self.family.density
        base = 0.0 if self.is_binary else float(self.weights @ distribution.log_constant(self.events, self.trials))
        arguments = density, self.events, self.trials, self.weights, self.offset, base
        if not density.has_dispersion:
            return Outcomes(*arguments)
        distinct, places = np.unique(self.events, return_inverse=True)
        return Outcomes(*arguments, distinct, np.bincount(places, self.weights))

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
        return link.predictor(np.minimum(own, 1 - 1e-15) if link.complement else own)
