"""REML and ML estimates with several traits, variances that differ by group, or AR(1) errors."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from hbcore._native.fitting.structured_reml import StructuredLikelihood
from hbcore.mixed.engines.structured import StructuredEngine
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.time_steps import step_in_words
from hbcore.mixed.form.traits import TraitForm
from hbcore.mixed.parameters.table import ParameterTable

# The equations need inv(R), so its eigenvalues are kept above a share of the variance about the fixed effects. Lower
# floors cost digits, and are tried only while the floor costs more than _FLOOR_COST of log-likelihood.
_FLOORS = (1e-6, 1e-9, 1e-12)
_FLOOR_COST = 0.01


def estimate_structured(engine: StructuredEngine, restricted: bool, table: ParameterTable) -> Estimate:
    holds_residuals = any(matrix.held for matrix in table.matrices if not matrix.group)
    for floor in _FLOORS[-1:] if holds_residuals else _FLOORS:
        estimate = StructuredEstimate(engine, restricted, floor, table)
        if not estimate.held_up:
            break
    return estimate


class StructuredEstimate(Estimate):
    """See `StructuredLikelihood` for the layout of `point`."""

    engine: StructuredEngine
    form: TraitForm

    def __init__(self, engine: StructuredEngine, restricted: bool, floor: float, table: ParameterTable) -> None:
        form, t = engine.form, len(engine.form.names)
        self.restricted, self._floor, self._lower = restricted, floor, np.tri(t, dtype=bool)
        self.method, self.method_in_words = ("reml", "REML") if restricted else ("ml", "maximum likelihood")
        first = table.matrices[len(table.terms)].entries.start
        self._own = slice(first, table.n_packed)
        self._unseen = first + np.flatnonzero(form.records.together[:, self._lower] == 0)
        self.table, self.point = table, _start(form)
        super().__init__(engine, form.layout.cost + form.pieces.cost + 2 * (self._own.stop - first) * form.n)
        if not math.isfinite(self.loglik):
            raise ValueError("the likelihood could not be evaluated; check for traits that repeat one another")
        self.loglik += form.log_jacobian + restricted * form.log_fixed_scale

    def objective(self) -> StructuredLikelihood:
        form = self.form
        model = form.layout, form.blocks, form.rows, form.pieces, form.records
        return StructuredLikelihood(*model, self.point, self._unseen, self._floor, self.restricted)

    @property
    def floor(self) -> float:  # type: ignore[override]
        return self._floor

    def refit(self, y: np.ndarray) -> Estimate:
        design = self.form.design
        if (
            np.isinf(y).any()
            or (missing := np.isnan(y).reshape(len(y), -1)).all(axis=1).any()
            or missing.all(axis=0).any()
        ):
            raise ValueError(
                f"{design.response_name} is infinite, or is missing in a whole row or column that the model uses; "
                "build a new MixedModel to leave rows out"
            )
        engine = StructuredEngine(replace(design, y=y), self.engine.titles)
        return estimate_structured(engine, self.restricted, engine.parameters(self.table.stated))

    @cached_property
    def beta(self) -> np.ndarray:
        return self.form.fixed.to_user @ (self.form.origin + self._effects[self.form.fixed_equations])

    def _unpack(self, point: np.ndarray) -> np.ndarray:
        """Each group's standard covariance above the floor."""
        lower = np.zeros((self.form.records.n_groups, *self._lower.shape))
        lower[:, self._lower] = point[self._own].reshape(len(lower), -1)
        return lower + np.tril(lower, -1).swapaxes(1, 2)

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(self._unpack(self.point))
        return np.where(values > 1e-3 * self._floor, values, 0), vectors

    @cached_property
    def held_up(self) -> bool:
        """Whether the likelihood would gain noticeably from a lower floor."""
        if self._spectrum[0].all() or self.given:
            return False
        objective = self.objective()
        gradient = self.run(objective, lambda: objective.evaluate(self.point))[1]
        return not -self._floor * np.trace(self._unpack(gradient), axis1=1, axis2=2).sum() < _FLOOR_COST

    @property
    def _decay_is_zero(self) -> bool:
        records = self.form.records
        return records.serial and not records.may_alternate and self.point[-1] < 1e-9

    def other_roots(self) -> list[tuple[np.ndarray, int]]:
        values, vectors = self._spectrum
        return list(zip(vectors * np.sqrt(values)[:, None], np.count_nonzero(values, axis=1).tolist(), strict=True))

    def other_steps(self) -> dict[int, float]:
        records = self.form.records
        if not records.serial or self._decay_is_zero:
            return {}
        return {len(self.point) - 1: 1.0 if records.may_alternate else float(self.point[-1])}

    @property
    def completed_residuals(self) -> np.ndarray:
        """With a covariance, as a rule zero, for traits that no row has together."""
        return self._residuals_at(self.point)

    def _residuals_at(self, point: np.ndarray) -> np.ndarray:
        values, vectors = self._spectrum
        standard = self._unpack(point) + self._floor * (vectors * (values > 0)[:, None]) @ vectors.swapaxes(1, 2)
        zero = self._unpack(self.point).diagonal(axis1=1, axis2=2) <= 1e-3 * self._floor
        return standard * (units := self.form.residual_units * ~zero)[:, None] * units[..., None]

    def residuals_at(self, point: np.ndarray, variance: float) -> np.ndarray:
        return np.where(self.form.records.together == 0, np.nan, self._residuals_at(point))

    def score(self, other: Estimate) -> np.ndarray:
        """Each response has standard units of its own."""
        assert isinstance(other, StructuredEstimate)
        ratios, form = self.form.scales / other.form.scales, self.form
        columns = [ratios[form.trait_of_column(g.factor.name)[term]] for g in form.by_size for term in g.terms]
        columns += [ratios] * form.records.n_groups
        units = np.concatenate([*(np.outer(x, x)[np.tri(len(x), dtype=bool)] for x in columns), [1]])[: len(self.point)]
        objective = other.objective()
        gradient = units * other.run(objective, lambda: objective.evaluate(units * self.point))[1]
        return np.delete(gradient, self._unseen)

    def phi_at(self, point: np.ndarray) -> float | None:
        records, x = self.form.records, float(point[-1])
        if not records.serial:
            return None
        if records.may_alternate:
            return math.copysign(abs(math.tanh(x)) ** (1 / records.least_gap), x)
        return 0.0 if self._decay_is_zero else math.exp(-math.log1p(1 / x) / records.least_gap)

    def notes(self) -> list[str]:
        phi = self.phi_at(self.point)
        step = step_in_words(self.form.records.step)
        return [] if phi is None else [f"Correlation of residuals {step} apart: phi = {phi:.6g}"]

    @property
    def n_parameters(self) -> int:
        together = self.form.records.together
        free = [(row.matrix, row.columns) for row in self.table.rows if not row.is_held]
        return super().n_parameters - sum(not together[m.index][pair] for m, pair in free if m and not m.group)

    @property
    def singular(self) -> bool:
        return super().singular or not self._spectrum[0].all()

    def fault(self) -> str | None:
        if self.held_up:
            return "a residual variance is zero, or some traits repeat one another, so the likelihood has no maximum"
        return super().fault()


def _start(form: TraitForm) -> np.ndarray:
    """Half of the covariance about the fixed effects for the residuals, and the rest shared among the terms."""
    records, t = form.records, len(form.names)
    y = form.y if form.weights is None else form.y * np.sqrt(form.weights)[:, None]
    products = y.T @ y  # with zeros for missing values, which keeps it positive and shrinks the correlations
    correlation = 0.9 * products / np.sqrt(np.outer(products.diagonal(), products.diagonal())) + 0.1 * np.eye(t)
    squares = np.transpose([np.bincount(records.by_group.codes, column**2) for column in y.T])
    sds = np.sqrt((squares + 1e-3) / records.together.diagonal(axis1=1, axis2=2) * (0.5 if form.groups else 1))
    shared = correlation / np.outer(form.boosts, form.boosts) * 0.5 / max(sum(form.widths) / t, 1)
    matrices = [*(np.kron(shared, np.eye(k // t)) for k in form.widths), *(correlation * sds[:, None] * sds[..., None])]
    decay = 0.3 if records.may_alternate else 1 / math.expm1(1.2 / records.typical_gap)  # 0.3 at the typical gap
    return np.concatenate([*(x[np.tri(len(x), dtype=bool)] for x in matrices), [decay] * records.serial])
