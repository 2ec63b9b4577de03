"""The families of the response, and how a table's column is read as outcomes of one."""

from dataclasses import dataclass

import numpy as np

from hbcore._checks import as_choice
from hbcore._native.families.outcomes import Kind, Outcomes
from hbcore.formula import Design

_LINKS: dict[str, dict[str, Kind | None]] = {
    "gaussian": {"identity": None},
    **{name: {"identity": None} for name in ("student_t", "laplace", "nig", "gh")},
    "binomial": {"logit": Kind.LOGIT, "probit": Kind.PROBIT},
    "poisson": {"log": Kind.POISSON},
    "negative_binomial": {"log": Kind.NEGATIVE_BINOMIAL},
}
_MOST_COUNT = 1e15  # whole numbers end a little above it


@dataclass(frozen=True)
class Family:
    name: str
    link: str

    @classmethod
    def named(cls, name: str, link: str | None) -> "Family":
        links = _LINKS[as_choice("family", name, _LINKS)]
        return cls(name, next(iter(links)) if link is None else as_choice(f"the link of {name}", link, links))

    @property
    def is_gaussian(self) -> bool:
        return self.name == "gaussian"

    @property
    def is_discrete(self) -> bool:
        """Whether the response is binary or a count."""
        return self.kind is not None

    @property
    def kind(self) -> Kind | None:
        """Of a binary or count family."""
        return _LINKS[self.name][self.link]

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The inverse of the link; for the binomial, the chance of a success."""
        if self.link == "identity":
            return eta
        from scipy import special

        return {"log": np.exp, "logit": special.expit, "probit": special.ndtr}[self.link](eta)

    def slope(self, eta: np.ndarray) -> np.ndarray:
        """The derivative of `mean`."""
        if self.link == "probit":
            return np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)
        if self.link == "logit":
            return self.mean(eta) * self.mean(-eta)
        return np.exp(eta) if self.link == "log" else np.ones_like(eta)

    def predictor(self, mean: np.ndarray) -> np.ndarray:
        from scipy import special

        return {"log": np.log, "logit": special.logit, "probit": special.ndtri}[self.link](mean)


class Counts:
    """Each row's events in so many trials (one, for a count), with a weight that multiplies its log-likelihood."""

    def __init__(self, family: Family, design: Design, y: np.ndarray) -> None:
        self.family, self.design, self.y = family, design, y
        self._require(np.isfinite(y), "finite")
        self._require((y >= 0) & (y < _MOST_COUNT), "from 0 to 1e15")
        n = len(y)
        self.weights = design.row_values.get("weights", np.ones(n))
        self.trials = np.ones(n)
        if y.ndim == 2 and (family.name != "binomial" or y.shape[1] != 2):
            raise ValueError(f"{design.response_name} has {y.shape[1]} columns; only cbind(successes, failures) may")
        if y.ndim == 2:
            self.events, self.trials = y[:, 0], y.sum(axis=1)
        elif family.name == "binomial":
            self._require(y <= 1, "0 or 1, two labels, cbind(successes, failures), or a share of `weights` trials")
            self.events = y
            if (y % 1).any():  # shares, so the weights are the trials
                self.trials = self.weights
                self.events = y * self.trials
                self.weights = np.ones(n)
        else:
            self.events = y
        whole = np.abs(self.events - self.events.round()) + np.abs(self.trials - self.trials.round()) < 1e-6
        self._require(whole, "whole numbers of events (with shares, give the trials as weights)")
        self.events, self.trials = self.events.round(), self.trials.round()
        if not self.events.any() or (family.name == "binomial" and (self.events == self.trials).all()):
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
        return self.family.name == "binomial" and bool(self.trials.max() == 1)

    def outcomes(self) -> Outcomes:
        from scipy.special import gammaln

        kind, events, trials = self.family.kind, self.events, self.trials
        assert kind is not None
        base = 0.0
        if not self.is_binary:
            terms = -gammaln(events + 1)
            if self.family.name == "binomial":
                terms += gammaln(trials + 1) - gammaln(trials - events + 1)
            base = float(self.weights @ terms)
        arguments = kind, self.weights * events, self.weights * trials, self.offset, base
        if kind != Kind.NEGATIVE_BINOMIAL:
            return Outcomes(*arguments)
        distinct, places = np.unique(events, return_inverse=True)
        return Outcomes(*arguments, distinct, np.bincount(places, self.weights))

    def overall_predictor(self) -> float:
        """Roughly the intercept of a model with no other effect."""
        events = self.weights @ self.events
        if self.family.link == "log":
            top = self.offset.max()
            return float(np.log(events / (self.weights @ np.exp(self.offset - top))) - top)
        return float(self.family.predictor(events / (self.weights @ self.trials)) - self.offset.mean())

    def own_predictors(self) -> np.ndarray:
        """A finite linear predictor for each row by itself: its own rate, with one event's worth of the overall one."""
        share = self.family.name == "binomial"
        overall = self.family.mean(np.clip(self.offset + self.overall_predictor(), -700, 7 if share else 700))
        overall = np.maximum(overall, 1e-12)
        prior_trials = 1 / (np.minimum(overall, 1 - overall) if share else overall)
        return self.family.predictor((self.events + overall * prior_trials) / (self.trials + prior_trials))
