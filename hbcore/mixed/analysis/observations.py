"""The law of each row's response, given its linear predictor."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from hbcore._checks import as_choice, unmasked
from hbcore.formula import Encoded
from hbcore.formula.table import Table
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.families import Counts, Family

_FAMILIES = ("gaussian", "binomial", "poisson", "negative_binomial")
_ERRORS = ("gaussian", "student_t", "laplace")
_MOST_POISSON = 1e18  # NumPy's limit on the mean


def require_one_response(engine: Engine, what: str) -> None:
    design = engine.form.design
    if engine.form.trait_names or design.row_labels:
        raise ValueError(f"{what} is not available with several traits, variance_by or ar1")
    if (name := law_of(engine)) not in (*_FAMILIES, *_ERRORS):
        raise ValueError(f"{what} is not available for the {name} family")


def law_of(engine: Engine) -> str:
    return next((tail.law for tail in engine.tails if tail.owner is None), engine.family.name)


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays end in the rows. `scalars` has sigma, the dispersion or df, which broadcast against the predictor.

    `weights` are precisions for a continuous response, and multiply the log-likelihood of a discrete one.
    """

    law: str
    family: Family
    weights: np.ndarray
    trials: np.ndarray
    y: np.ndarray  # the successes, if binomial; NaN in new data

    @classmethod
    def fitted(cls, engine: Engine, y: np.ndarray) -> "Observations":
        form, family = engine.form, engine.family
        if family.kind is None:
            return cls(law_of(engine), family, form.mean_weight * form.weighted(np.ones(form.n)), np.ones(form.n), y)
        counts = Counts(family, form.design, y)
        return cls(family.name, family, counts.weights, counts.trials, counts.events)

    def for_rows(self, engine: Engine, data: Any, rows: Encoded, stated: dict[str, Any]) -> "Observations":
        """Those of other rows, whose weights, known_se or trials must be stated if the fitted rows had any."""
        if self.family.kind is None:
            name = "known_se" if engine.form.known_scale else "weights"
            needed = name in engine.form.design.row_values
        else:
            name, needed = "trials" if self.law == "binomial" else "", bool((self.trials != 1).any())
        if wrong := [key for key, value in stated.items() if value is not None and key != name]:
            raise ValueError(f"{wrong[0]} does not apply to a new observation of this {engine.title}")
        ones = np.ones(len(rows.X))
        own = self if data is None else replace(self, weights=ones, trials=ones, y=ones * np.nan)
        if stated.get(name) is None:
            if needed and data is not None:
                raise ValueError(f"a new observation needs its {name}: give {name}= a number, a column or an array")
            return own
        values = _row_values(name, stated[name], data, rows)
        if name == "trials":
            return replace(own, trials=values)
        return replace(own, weights=values if name == "weights" else values**-2.0)

    def __getitem__(self, part: slice) -> "Observations":
        return replace(self, weights=self.weights[part], trials=self.trials[part], y=self.y[part])

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return self.trials * self.family.mean(eta)

    def variance(self, eta: np.ndarray, scalars: dict[str, Any]) -> np.ndarray:
        """Of a continuous law, the square of its scale."""
        if self.family.kind is None:
            return np.broadcast_to(scalars.get("sigma", 1.0) ** 2 / self.weights, eta.shape)
        mean = self.mean(eta)
        return mean * (self.family.mean(-eta) if self.law == "binomial" else 1 + scalars.get("dispersion", 0.0) * mean)

    def slope(self, eta: np.ndarray) -> np.ndarray:
        """The derivative of the inverse link."""
        if self.family.link == "logit":
            return special.expit(eta) * special.expit(-eta)
        if self.family.link == "probit":
            return np.exp(-(eta**2) / 2) / math.sqrt(2 * math.pi)
        return np.exp(eta) if self.family.link == "log" else np.ones_like(eta)

    def draw(self, eta: np.ndarray, scalars: dict[str, Any], generator: np.random.Generator) -> np.ndarray:
        if self.family.kind is None:
            if self.law == "student_t":
                errors = generator.standard_t(scalars["df"], eta.shape)
            elif self.law == "laplace":
                errors = generator.laplace(0, 0.5**0.5, eta.shape)
            else:
                errors = generator.standard_normal(eta.shape)
            return eta + scalars.get("sigma", 1.0) / np.sqrt(self.weights) * errors
        if self.law == "binomial":
            return generator.binomial(self.trials.astype(np.int64), self.family.mean(eta)).astype(float)
        mean = np.exp(np.minimum(eta, 600))
        if np.any(alpha := scalars.get("dispersion", 0.0)):
            mean = mean * generator.gamma(1 / alpha, alpha, eta.shape)
        return np.where(mean < _MOST_POISSON, generator.poisson(np.minimum(mean, _MOST_POISSON)), mean)

    def log_density(self, eta: np.ndarray, scalars: dict[str, Any]) -> np.ndarray:
        y, n = self.y, self.trials
        if self.family.kind is None:
            scale = scalars.get("sigma", 1.0) / np.sqrt(self.weights)
            z = (y - eta) / scale
            if self.law == "student_t":
                df = scalars["df"]
                return -(df + 1) / 2 * np.log1p(z**2 / df) - special.betaln(df / 2, 0.5) - np.log(scale * np.sqrt(df))
            if self.law == "laplace":
                return -math.sqrt(2) * np.abs(z) - np.log(math.sqrt(2) * scale)
            return -(z**2) / 2 - np.log(math.sqrt(2 * math.pi) * scale)
        if self.law == "binomial":
            log_chance = special.log_expit if self.family.link == "logit" else special.log_ndtr
            terms = y * log_chance(eta) + (n - y) * log_chance(-eta) - special.betaln(y + 1, n - y + 1) - np.log1p(n)
        elif np.any(alpha := scalars.get("dispersion", 0.0)):
            odds, size = eta + np.log(alpha), 1 / alpha
            terms = y * special.log_expit(odds) + size * special.log_expit(-odds)
            terms -= special.betaln(size, y + 1) + np.log(size + y)
        else:
            terms = y * eta - np.exp(eta) - special.gammaln(y + 1)
        return self.weights * terms

    def residuals(self, kind: str, eta: np.ndarray, scalars: dict[str, Any]) -> np.ndarray:
        kind, raw = as_choice("kind", kind, ["response", "pearson", "deviance"]), self.y - self.mean(eta)
        if kind == "response":
            return raw / np.maximum(self.trials, 1)
        if kind == "pearson" or self.law == "gaussian":
            weights = 1.0 if self.family.kind is None else self.weights
            return raw * np.sqrt(weights / np.maximum(self.variance(eta, scalars), 1e-300))
        if self.family.kind is None:
            raise ValueError(f"deviance residuals are not available for the {self.law} family; use 'pearson'")
        best = np.clip(self.family.predictor(np.maximum(self.y / np.maximum(self.trials, 1), 1e-300)), -700, 700)
        return np.sign(raw) * np.sqrt(np.abs(2 * (self.log_density(best, scalars) - self.log_density(eta, scalars))))


def _row_values(name: str, stated: Any, data: Any, rows: Encoded) -> np.ndarray:
    if isinstance(stated, str):
        if data is None:
            raise ValueError(f"{name} names a column, so it needs data")
        stated, missing = Table(data)[stated]
        if missing is not None and isinstance(stated, np.ndarray) and stated.dtype.kind in "iuf":
            stated = np.where(missing, np.nan, stated)
    values = unmasked(name, stated)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, or a column or an array of numbers")
    if values.shape not in ((), (rows.n_input,)):
        raise ValueError(f"{name} must have one value for each of {rows.n_input:,} rows, not shape {values.shape}")
    places = np.arange(rows.n_input) if rows.rows is None else rows.rows
    values = np.broadcast_to(values, rows.n_input)[places].astype(float)
    valid = (values > 1e-150) & (values < 1e150)
    if name == "trials":
        valid = (values >= 0) & (values < 1e15) & (values == np.floor(values))
    if not valid.all():
        wanted = "whole numbers, at least 0" if name == "trials" else "positive and finite"
        raise ValueError(f"{name} must be {wanted}, but row {places[valid.argmin()]} has {values[valid.argmin()]:g}")
    return values
