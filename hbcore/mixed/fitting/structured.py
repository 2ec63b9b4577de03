"""The restricted and the full likelihood with several traits, variances that differ by group, or correlated errors."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.structured_reml import CorrelatedLikelihood, StructuredLikelihood
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.structured import StructuredRecords
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import read_method
from hbcore.mixed.fitting.likelihood import Fields, MarginalLikelihood
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.form.correlated import VisitRecords
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.records import rough_correlations
from hbcore.mixed.form.residual_formula import PLOTS
from hbcore.mixed.form.time_steps import step_in_words
from hbcore.mixed.form.traits import TraitForm
from hbcore.mixed.parameters.chart import Chart, Part
from hbcore.mixed.parameters.table import Matrix, ParameterTable, triangle

# The equations need inv(R), so its eigenvalues are kept above a share of the variance about the fixed effects. Lower
# floors cost digits, and are tried only while the floor costs more than _FLOOR_COST of log-likelihood.
_FLOORS = (1e-6, 1e-9, 1e-12)
_LEAST_DECAY = 1e-9  # the coordinate of a correlation that is zero but for rounding
_FLOOR_COST = 0.01
_MOST_CORRELATION = 0.998  # of neighbouring plots
_LEAST_FIELD = 100  # floors, for the variance of a field


class StructuredResiduals(MarginalLikelihood):
    """See `StructuredLikelihood` for the layout of a point."""

    engine: Engine[StructuredRecords]
    form: TraitForm

    def __init__(self, engine: Engine[StructuredRecords], options: Fields, table: ParameterTable) -> None:
        super().__init__(engine, options, table)
        form, t = engine.response.form, len(engine.response.form.records.labels)
        self.method, self.method_in_words = read_method(options)
        held = [m.held.sds / m.to_user.diagonal() for m in table.matrices if m.held and not m.group]
        least = np.fmin.reduce(np.concatenate([[1.0], *held])) ** 2  # a held variance must be well above the floor
        self.floor = next((floor for floor in _FLOORS if floor < 1e-3 * least), _FLOORS[-1])
        self.floor = _FLOORS[-1] if table.holds_all else self.floor
        self._lower, self._is_held_up = triangle(t), False
        first = table.matrices[len(table.terms)].entries.start
        self._own = slice(first, table.n_packed)
        self._unseen = first + np.flatnonzero(form.records.unseen[:, self._lower] & (not form.records.structure))
        for row in table.rows:
            if row.is_held and row.matrix and not row.matrix.group:  # a held correlation is tied to nothing else
                place = row.matrix.entries.start + math.comb(max(row.columns) + 1, 2) + min(row.columns)
                self._unseen = self._unseen[self._unseen != place]
        self.point = np.insert(_start(form), table.n_of_terms, table.first_hyperparameters)
        self.constant = form.log_jacobian + (self.method == "reml") * form.log_fixed_scale

    @cached_property
    def cost(self) -> float:  # type: ignore[override]
        return self.form.layout.cost + self.form.pieces.cost + 2 * (self._own.stop - self._own.start) * self.form.n

    def new_objective(self, layout: Layout) -> StructuredLikelihood:
        form = self.form
        model = layout, self.engine.own_gram(), form.blocks, form.rows, form.pieces, form.records
        kind = CorrelatedLikelihood if form.records.name else StructuredLikelihood
        return kind(*model, self.point, self._unseen, self.floor, self.method == "reml")

    @property
    def _has_nugget(self) -> bool:
        return self.form.records.name == PLOTS and any(g.factor.n_levels == self.form.n for g in self.form.groups)

    def chart(self, objective: MixedObjective, free: Callable[[Matrix], Part] | None = None) -> Chart:
        """Beside a nugget, a field's likelihood can peak where R is singular, so the search stops short of it."""
        chart = super().chart(objective, free)
        for matrix in self.table.matrices[len(self.table.terms) :] if self._has_nugget else []:
            part = chart.of_matrix[matrix]
            is_correlation = part.upper == 1
            part.lower[:] = np.where(is_correlation, _MOST_CORRELATION * part.lower, _LEAST_FIELD * self.floor)
            part.upper[is_correlation] = _MOST_CORRELATION
            chart.lower[chart.spans[part]], chart.upper[chart.spans[part]] = part.lower, part.upper
        return chart

    def search(self, objective: MixedObjective, tolerance: float, start: np.ndarray | None = None) -> End:
        assert isinstance(objective, StructuredLikelihood)
        for floor in _FLOORS[_FLOORS.index(self.floor) :]:
            objective.floor = self.floor = floor
            objective.chart = objective.chart and self.chart(objective)
            end = super().search(objective, tolerance, start)
            self._is_held_up = math.isfinite(end[1]) and self._gains_from_lower_floor(objective, end[0])
            if not self._is_held_up:
                break
        return end

    def _gains_from_lower_floor(self, objective: MixedObjective, point: np.ndarray) -> bool:
        if self.table.holds_all or self._spectrum_at(point)[0].all():
            return False
        gradient = objective.evaluate(point)[1]
        objective.settle(point)
        return not -self.floor * np.trace(self._unpack(gradient), axis1=1, axis2=2).sum() < _FLOOR_COST

    def approximation(self) -> Fields:
        return {"floor": self.floor, "is_accurate": not self._is_held_up}

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        self.floor, self._is_held_up = _FLOORS[_FLOORS.index(approximation["floor"])], not approximation["is_accurate"]
        units = self.form.residual_units
        values, vectors = np.linalg.eigh(found["parameters"]["residual"] / units / units[:, None])
        above = (vectors * np.maximum(values - self.floor, 0)[:, None]) @ vectors.mT  # a zero lies on the floor
        own = np.r_[above[:, self._lower].ravel(), self.scalars_in_point(found["parameters"])]
        return np.r_[self.packed(found["cov_root"], 1.0), own]

    def failure(self) -> str:
        return f"{super().failure()}; check for traits or visits that repeat one another"

    def with_response(self, y: np.ndarray) -> Self:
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
        engine = Engine(StructuredRecords(replace(design, y=y), self.engine.family, self.engine.response.titles))
        return type(self)(engine, self.options, engine.parameters(self.table.stated))

    def standard_beta(self, solution: np.ndarray) -> np.ndarray:
        return self.form.origin + solution[self.form.fixed_equations]

    def _unpack(self, point: np.ndarray) -> np.ndarray:
        """Each group's standard covariance above the floor."""
        whole = np.empty((self.form.records.n_groups, *self._lower.shape))
        whole[:, self._lower] = whole.mT[:, self._lower] = point[self._own].reshape(len(whole), -1)
        return whole

    def _spectrum_at(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(self._unpack(point))
        return np.where(values > 1e-3 * self.floor, values, 0), vectors

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        return self._spectrum_at(self.point)

    @property
    def _decay_is_zero(self) -> bool:
        records = self.form.records
        return records.serial and not records.may_alternate and self.point[-1] < _LEAST_DECAY

    @property
    def is_random_walk(self) -> bool:
        return any(abs(self.point[-1]) > 0.999 * each.limits[1] for each in self.table.with_ridges if each.limits)

    def other_roots(self) -> list[tuple[np.ndarray, int]]:
        values, vectors = self._spectrum
        return list(zip(vectors * np.sqrt(values)[:, None], np.count_nonzero(values, axis=1).tolist(), strict=True))

    def other_steps(self) -> dict[int, float]:
        records = self.form.records
        if not records.serial or self._decay_is_zero or self.is_random_walk:
            return {}
        return {len(self.point) - 1: 1.0 if records.may_alternate else float(self.point[-1])}

    def parameters(self, variance: float) -> Fields:
        """With a covariance, as a rule zero, for traits that no row has together."""
        return {"residual": self._residuals_at(self.point), "phi": self.phi_at(self.point) or 0.0}

    def _residuals_at(self, point: np.ndarray) -> np.ndarray:
        values, vectors = self._spectrum
        standard = self._unpack(point) + self.floor * (vectors * (values > 0)[:, None]) @ vectors.swapaxes(1, 2)
        zero = self._unpack(self.point).diagonal(axis1=1, axis2=2) <= 1e-3 * self.floor
        return standard * (units := self.form.residual_units * ~zero)[:, None] * units[..., None]

    def residuals_at(self, point: np.ndarray, variance: float) -> np.ndarray:
        return np.where(self.form.records.unseen, np.nan, self._residuals_at(point))

    def score(self, other: Self) -> np.ndarray:
        """Each response has standard units of its own."""
        ratios, form = self.form.scales / other.form.scales, self.form
        columns = [ratios[form.trait_of_column(g.factor.name)[term]] for g in form.by_size for term in g.terms]
        columns += [np.resize(ratios, len(self._lower))] * form.records.n_groups
        units = np.concatenate(
            [*(np.outer(x, x)[triangle(len(x))] for x in columns), np.ones(len(self.table.places) + 1)]
        )[: len(self.point)]
        objective = other.objective()
        gradient = units * other.run(objective, lambda: objective.evaluate(units * self.point))[1]
        return np.delete(gradient, self._unseen)

    def phi_at(self, point: np.ndarray) -> float | None:
        records, x = self.form.records, float(point[-1])
        if not records.serial:
            return None
        if records.may_alternate:
            return math.copysign(abs(math.tanh(x)) ** (1 / records.least_gap), x)
        return 0.0 if x < _LEAST_DECAY else math.exp(-math.log1p(1 / x) / records.least_gap)

    def notes(self) -> list[str]:
        if self._has_nugget:
            S = self._unpack(self.point)
            if (np.abs(S[:, 0, 1:]).max(axis=1) > (_MOST_CORRELATION - 1e-9) * (S[:, 0, 0] + self.floor)).any():
                return [f"A correlation of the field is at its limit of {_MOST_CORRELATION}; try a trend."]
        phi = self.phi_at(self.point)
        step = step_in_words(self.form.records.step)
        notes = [] if phi is None else [f"Correlation of residuals {step} apart: phi = {phi:.6g}"]
        if self.is_random_walk:
            notes.append(
                "That is its limit, a random walk, so sigma and the subjects' levels have no finite estimates."
            )
        for group, a, b in unpaired(self.form, self.table):
            name, pair = group.factor.name, f"{group.factor.columns[a]} with {group.factor.columns[b]}"
            notes.append(f"No level of {name} has {pair}, so the data say nothing of that correlation.")
        return notes

    @property
    def n_free(self) -> int:
        unseen = self.form.records.unseen
        free = [(row.matrix, row.columns) for row in self.table.rows if not row.is_held]
        return (
            len(free)
            - len(unpaired(self.form, self.table))
            - int(sum(unseen[m.index][pair] for m, pair in free if m and not m.group))
        )

    def fault(self, estimate: Estimate) -> str | None:
        if self._is_held_up:
            return "a residual variance is zero, or traits or visits repeat one another, so there is no maximum"
        fault, records = super().fault(estimate), self.form.records
        if (
            fault
            and isinstance(records, VisitRecords)
            and not records.structure
            and records.together.min() < 2 * len(records.labels)
        ):
            return "too few subjects have all the visits to estimate a free covariance; use toeph or ar1h, or sample()"
        return fault


def unpaired(form: TraitForm, table: ParameterTable) -> list[tuple[Group, int, int]]:
    """The free covariances of a group's columns that no level has together, as of traits of different sexes."""
    found = []
    for matrix in table.terms if len(form.names) > 1 else []:
        if not matrix.held and (group := form.by_size[matrix.index]).factor.is_plain:
            codes, columns = group.factor.codes, group.to_user.T @ group.factor.Z.T
            has = np.transpose([np.bincount(codes, column != 0) > 0 for column in columns])
            pairs = combinations(range(matrix.span.start, matrix.span.stop), 2)
            found += [(group, a, b) for a, b in pairs if not (has[:, a] & has[:, b]).any()]
    return found


def _start(form: TraitForm) -> np.ndarray:
    """Half of the covariance about the fixed effects for the residuals, and the rest shared among the terms."""
    records, t = form.records, len(form.names)
    y = form.y if form.weights is None else form.y * np.sqrt(form.weights)[:, None]
    shared = rough_correlations(y) / np.outer(form.boosts, form.boosts) * 0.5 / max(sum(form.widths) / t, 1)
    terms = []
    for traits in [form.trait_of_column(group.factor.name)[term] for group in form.by_size for term in group.terms]:
        ranks = np.tril(traits[:, None] == traits).sum(axis=1)  # of each column within its trait
        terms.append(shared[np.ix_(traits, traits)] * (ranks[:, None] == ranks))
    matrices = [*terms, *(records.first_covariances(y) * (0.5 if form.groups else 1))]
    decay = 0.3 if records.may_alternate else 1 / math.expm1(1.2 / records.typical_gap)  # 0.3 at the typical gap
    return np.concatenate([*(x[triangle(len(x))] for x in matrices), [decay] * records.serial])
