"""The distribution of each row's response, given its linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hbcore._checks import as_choice, unmasked
from hbcore._labels import in_order_of
from hbcore.formula import Encoded
from hbcore.formula.table import Table
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.structured import StructuredRecords
from hbcore.mixed.families import Counts, Family
from hbcore.mixed.families.conditional import Parameters
from hbcore.mixed.form.records import GROUP, TIME

if TYPE_CHECKING:
    from hbcore.mixed.priors.tails import Tail

Scalars = dict[str, np.ndarray]  # sigma and the family's parameters, shaped (draw, 1, ...) or else like a predictor


def fitted_observations(engine: Engine, y: np.ndarray) -> "Observations":
    from hbcore.mixed.analysis.structured import StructuredObservations

    form, family, ones = engine.form, engine.family, np.ones(len(y))
    if family.is_generalised:
        counts = Counts(family, form.design, y)
        return GeneralisedObservations(family, None, counts.weights, counts.trials, counts.events)
    plain = Observations(family, _error_tail(engine), form.mean_weight * form.weighted(ones), ones, y)
    return (
        StructuredObservations.of_training(plain, engine) if isinstance(engine.response, StructuredRecords) else plain
    )


def new_observations(
    engine: Engine, fitted: Callable[[], "Observations"], data: Any, rows: Encoded, stated: dict[str, Any]
) -> "Observations":
    """Of a table's rows, whose weights, known_se or trials must be `stated` if the fitted rows had any."""
    from hbcore.mixed.analysis.structured import StructuredObservations

    design, family, ones = engine.form.design, engine.family, np.ones(rows.n)
    if not family.is_generalised:
        name = "known_se" if engine.form.known_scale else "weights"
        needed = name in design.row_values
    else:
        name, needed = "trials" if family.distribution.has_trials else "", bool((fitted().trials != 1).any())
    labels = [argument for argument, key in (("variance_by", GROUP), ("ar1", TIME)) if key in design.row_labels]
    for key in [key for key, value in stated.items() if value is not None and key != name]:
        if key not in labels:
            raise ValueError(f"{key} does not apply to a new observation of this {engine.title}")
        if data is None:
            raise ValueError(f"{key} describes new rows, so it needs data")
    kind = GeneralisedObservations if family.is_generalised else Observations
    own = fitted() if data is None else kind(family, _error_tail(engine), ones, ones, ones * np.nan)
    if data is not None and isinstance(engine.response, StructuredRecords):
        own = StructuredObservations.of_table(own, engine, data, rows, stated)
    if stated.get(name) is None:
        if needed and data is not None:
            raise ValueError(f"a new observation needs its {name}: give {name}= a number, a column or an array")
        return own
    values = _row_values(name, stated[name], data, rows)
    if name == "trials":
        return replace(own, trials=values)
    return replace(own, weights=values if name == "weights" else values**-2.0)


def _error_tail(engine: Engine) -> "Tail | None":
    return next((tail for tail in engine.tails if tail.owner is None), None)


@dataclass(frozen=True, eq=False)
class Observations:
    """Of a linear predictor plus an error. Arrays end in the rows, and a predictor starts with the draws."""

    family: Family
    tail: "Tail | None"  # the distribution of errors that are not normal
    weights: np.ndarray  # precisions
    trials: np.ndarray
    y: np.ndarray  # the successes, if there are trials; NaN in new data

    def __getitem__(self, part: slice) -> Self:
        return replace(self, weights=self.weights[part], trials=self.trials[part], y=self.y[..., part])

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
        z = (self.y - eta) * roots / sigma
        if self.tail:
            standard = self.tail.log_density([scalars[name] for name in self.tail.names], z)
            return standard + np.log(roots) - np.log(sigma)
        return np.square(z, out=z) / -2 + np.log(roots) - np.log(np.sqrt(2 * np.pi) * sigma)

    def residuals(self, kind: str, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        kind, raw = as_choice("kind", kind, ["response", "pearson", "deviance"]), self.y - self.mean(eta, scalars)
        if kind == "response":
            return raw / np.maximum(self.trials, 1)
        if kind == "deviance":
            return self.deviance_residuals(eta, scalars)
        return raw / np.sqrt(np.maximum(self.variance(eta, scalars), 1e-300))

    def best_predictor(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """That under which each response is most likely."""
        mode = self.tail.mode([scalars[name] for name in self.tail.names]) if self.tail else 0.0
        return self.y - mode * np.sqrt(self.variance(eta, scalars))

    def deviance_residuals(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        if self.family.is_gaussian and not self.tail:
            return self.residuals("pearson", eta, scalars)
        best = self.best_predictor(eta, scalars)
        gain = self.log_density(best, scalars) - self.log_density(eta, scalars)
        return np.sign(best - eta) * np.sqrt(2 * np.abs(gain))


class GeneralisedObservations(Observations):
    """Of a GLMM, whose `weights` multiply the log-likelihood."""

    def _at(self, eta: np.ndarray, scalars: Scalars) -> Parameters:
        return self.family.at(eta, scalars, self.trials)

    def mean(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        return self.family.distribution.mean(self._at(eta, scalars))

    def variance(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        return self.family.distribution.variance(self._at(eta, scalars)) / self.weights

    def draw(self, eta: np.ndarray, scalars: Scalars, generator: np.random.Generator) -> np.ndarray:
        return self.family.distribution.draw(self._at(eta, scalars), generator)

    def log_density(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        at = self._at(eta, scalars)
        terms = self.family.density(self.y, self.trials, eta, np.log(at.dispersion + 1e-300), at.zero_inflation)
        return self.weights * (terms + self.family.distribution.log_constant(self.y, self.trials))

    def best_predictor(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        share = np.maximum(self.y / np.maximum(self.trials, 1), 1e-300)
        best = np.clip(self.family.link_function.predictor(share), -700, 700) + np.zeros_like(eta)
        for step in () if self.family.distribution.peaks_at_response else 0.5 ** np.arange(-4, 24):
            trials = best + step * np.array([0, -1, 1]).reshape(3, *[1] * best.ndim)
            best = np.take_along_axis(trials, self.log_density(trials, scalars).argmax(axis=0)[None], 0)[0]
        return best


def _row_values(name: str, stated: Any, data: Any, rows: Encoded) -> np.ndarray:
    if isinstance(stated, str):
        if data is None:
            raise ValueError(f"{name} names a column, so it needs data")
        stated, missing = Table(data)[stated]
        if missing is not None and isinstance(stated, np.ndarray) and stated.dtype.kind in "iuf":
            stated = np.where(missing, np.nan, stated)
    values = unmasked(name, in_order_of(rows.index, stated, name, "the data"))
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
