"""One table of a model's parameters: their names, their places in the optimiser's point, and which are held.

A point holds the packed lower triangle of each covariance matrix, in standard units: the terms' in the order of the
equations, the hyperparameters of their Precisions, and then any residual matrices. The family's scalars follow, and
last whatever has no name here, such as a GLMM's whitened beta.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from hbcore._checks import as_real
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import FieldFactor, typical_precision
from hbcore.mixed.form.solvers import is_animal_model
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.parameters.given import Given, Held


@dataclass(frozen=True)
class Scalar:
    """A parameter of the family. `bounds` are those of `as_real`. With a `to_point` it is a coordinate of the point."""

    name: str
    bounds: Mapping[str, float] = field(default_factory=dict)
    to_point: Callable[[float], float] | None = None
    limits: tuple[float, float] | None = None  # of that coordinate, if the objective has any
    ridge: Callable[[float], tuple[float, float]] | None = None  # as a `Hyperparameter`'s, of the residuals' variances


@dataclass(frozen=True, eq=False)
class Matrix:
    """The covariance of a term's effects, or of the residuals' traits, visits or neighbouring plots.

    `held` is None if the matrix is unstructured and wholly free.
    """

    group: Group | None  # None for the residuals
    index: int  # of the group in the equations, or of the residual group
    span: slice  # of the group's columns
    columns: list[str]
    entries: slice  # of the point
    to_user: np.ndarray  # from standard effects, but for the unit of the response
    structure: str | None  # as the formula names it
    held: Held | None

    @property
    def is_held(self) -> bool:
        return self.held is not None and not self.held.for_fit.n_free


class Parameter(NamedTuple):
    """An sd if the two `columns` of its matrix are one, and otherwise their correlation; or else a scalar."""

    name: str
    value: float  # NaN unless it is held
    matrix: Matrix | None = None
    columns: tuple[int, int] = (0, 0)

    @property
    def is_held(self) -> bool:
        return not math.isnan(self.value)

    @property
    def is_sd(self) -> bool:
        return self.matrix is not None and self.columns[0] == self.columns[1]


def hyperparameters_of(form: StandardForm, group: Group | None = None) -> dict[str, Any]:
    """The `Hyperparameter`s of one group's Precision, or of all in the order of the equations, by their full names."""
    if not form.groups or is_animal_model(form) or not form.gram.n_hyperparameters:
        return {}
    parts = [(each.factor.name, form.gram.precision(each.index)) for each in ([group] if group else form.by_size)]
    return {f"{each.name}_{name}": each for name, part in parts if part for each in part.parameters}


class ParameterTable:
    """`stated` is the user's `given`. `held` has its scalars, sigma among them if the model has only one."""

    def __init__(
        self, form: StandardForm, has_sigma: bool, scalars: Sequence[Scalar], stated: Mapping[str, Any] | None = None
    ) -> None:
        self.form, self.scalars, self.stated = form, scalars, stated
        self.has_lone_sigma = has_sigma and form.residual_units is None
        given = Given(stated)
        self.matrices: list[Matrix] = []
        self.n_packed = 0  # the coordinates before the family's
        for group in form.by_size:
            factor = group.factor
            for place, (term, held) in enumerate(zip(group.terms, given.of_group(group), strict=True)):
                name = factor.structures[place].name if place in factor.structures else None
                self._add(group, group.index, term, factor.columns[term], group.to_user[term, term], name, held)
        self.terms, self.n_of_terms = list(self.matrices), self.n_packed
        self.fewest_levels = min((group.factor.n_levels for group in form.groups), default=0)
        self.fields = [each for each in self.terms if isinstance(form.by_size[each.index].factor, FieldFactor)]
        hyperparameters = self.hyperparameters
        self.hyperplaces = {name: place for place, name in enumerate(hyperparameters, self.n_of_terms)}
        self.n_packed += len(hyperparameters)
        if (units := form.residual_units) is not None:
            records, name = form.records, form.records.name if form.records.structure else None
            for index, held in enumerate(given.of_residuals(records)):
                self._add(None, index, slice(0, len(units)), records.labels, np.diag(units), name, held)
        bounds = {name: each.bounds for name, each in hyperparameters.items()}
        self.held = given.of_scalars(bounds | {scalar.name: scalar.bounds for scalar in scalars}, self.has_lone_sigma)
        in_point = [scalar.name for scalar in scalars if scalar.to_point]
        self.places = {name: place for place, name in enumerate(in_point, self.n_packed)}
        self.held_in_point = {
            self.places[scalar.name]: scalar.to_point(self.held[scalar.name])
            for scalar in scalars
            if scalar.to_point and scalar.name in self.held
        }
        for name in hyperparameters.keys() & self.held:
            self.held_in_point[self.hyperplaces[name]] = hyperparameters[name].to_point(self.held[name])
        given.refuse_the_rest()
        self.with_ridges = [scalar for scalar in scalars if scalar.ridge and scalar.name not in self.held]
        # Whether a search needs a chart.
        self.is_constrained = bool(self.held or hyperparameters or self.fields or self.with_ridges) or any(
            each.held for each in self.matrices
        )

    def _add(self, group: Group | None, index: int, span: slice, columns: list[str], *others: Any) -> None:
        entries = slice(self.n_packed, self.n_packed + len(columns) * (len(columns) + 1) // 2)
        self.matrices.append(Matrix(group, index, span, columns, entries, *others))
        self.n_packed = entries.stop

    def stiffness(self, matrix: Matrix) -> float:
        """Of a field: a level's variance over that given its neighbours, where a search starts."""
        return typical_precision(self.form.gram.relations[matrix.index])

    def can_replace_residuals(self, matrix: Matrix) -> bool:
        """Whether it is a structured term or a field with an effect for every row, beside a sigma that is free."""
        if not self.has_lone_sigma or "sigma" in self.held or not (matrix.structure or matrix in self.fields):
            return False
        cells = self.form.gram.part(matrix.index, matrix.index).diagonal(axis1=1, axis2=2)[:, matrix.span]
        return np.count_nonzero(cells) == self.form.n

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return hyperparameters_of(self.form)

    @property
    def first_hyperparameters(self) -> list[float]:
        """As a point holds them."""
        return [each.to_point(each.starts[0]) for each in self.hyperparameters.values()]

    def hyperparameters_at(self, point: np.ndarray) -> dict[str, float]:
        own = self.hyperparameters.items()
        return {name: self.held.get(name, each.from_point(point[self.hyperplaces[name]])) for name, each in own}

    def place_hyperparameters(self, values: Mapping[str, float], point: np.ndarray) -> None:
        for name, each in self.hyperparameters.items():
            point[self.hyperplaces[name]] = each.to_point(as_real(name, values[name], **each.bounds))

    def hyperparameter_steps(self, point: np.ndarray, ranks: Sequence[int]) -> dict[int, float]:
        """A typical size of each one's changes: zero on a limit, and where its term has no variance."""
        steps = {}
        for group in {matrix.group for matrix, rank in zip(self.terms, ranks, strict=False) if rank}:
            for name, each in hyperparameters_of(self.form, group).items():
                gaps = np.abs([each.to_point(limit) - point[self.hyperplaces[name]] for limit in each.limits])
                steps[self.hyperplaces[name]] = min(*gaps, 1) if gaps.min() > 1e-9 else 0.0
        return steps

    @cached_property
    def holds_all(self) -> bool:
        """Whether beta is all that is left to estimate."""
        n_scalars = len(self.scalars) + len(self.hyperplaces) + self.has_lone_sigma
        return self.is_constrained and len(self.held) == n_scalars and all(each.is_held for each in self.matrices)

    @cached_property
    def fixes_scale(self) -> bool:
        """Whether a held value ties sigma down, so that it cannot be profiled out."""
        return "sigma" in self.held or any((matrix.held.sds > 0).any() for matrix in self.terms if matrix.held)

    @property
    def is_empty(self) -> bool:
        return not (self.has_lone_sigma or self.matrices or self.scalars)

    @property
    def n_free(self) -> int:
        """Of the parameters other than beta."""
        return sum(not row.is_held for row in self.rows)

    @cached_property
    def rows(self) -> list[Parameter]:
        """As a fit has them, with a correlation held if the likelihood lacks it."""
        return self._rows(for_fit=True)

    @cached_property
    def rows_as_stated(self) -> list[Parameter]:
        return self._rows(for_fit=False)

    def _rows(self, for_fit: bool) -> list[Parameter]:
        """Under the labels of the posterior's summary: the residuals', the family's, and then each factor's."""

        def of_matrices(group: Group | None) -> list[Parameter]:
            own = [row for matrix in self.matrices if matrix.group == group for row in self._rows_of(matrix, for_fit)]
            names = hyperparameters_of(self.form, group) if group else ()
            own += [Parameter(name, self.held.get(name, math.nan)) for name in names]
            return sorted(own, key=lambda row: not row.is_sd)

        sigma = [Parameter("sigma", self.held.get("sigma", math.nan))] * self.has_lone_sigma
        scalars = [Parameter(scalar.name, self.held.get(scalar.name, math.nan)) for scalar in self.scalars]
        return sigma + of_matrices(None) + scalars + [row for group in self.form.groups for row in of_matrices(group)]

    def _rows_of(self, matrix: Matrix, for_fit: bool) -> list[Parameter]:
        """Of a structure, only the entries that stand for its parameters."""
        k, groups = len(matrix.columns), self.form.residual_groups
        if held := matrix.held and (matrix.held.for_fit if for_fit else matrix.held):
            pairs = {(a, a): sd for a, sd in enumerate(held.sds.tolist())}
            ordered = map(tuple, np.sort(held.covariance.pairs).tolist())
            pairs |= sorted(zip(ordered, held.correlations.tolist(), strict=True))
        else:
            pairs = dict.fromkeys([*zip(range(k), range(k), strict=True), *combinations(range(k), 2)], math.nan)
        rows = []
        for (a, b), value in pairs.items():
            labels = [matrix.columns[a]] if a == b else [matrix.columns[a], matrix.columns[b]]
            if matrix.group:
                name = f"{'sd' if a == b else 'corr'}_{matrix.group.factor.name}"
            else:
                name = "sigma" if a == b else "corr_residual"
                labels = [self.form.records.sd_labels[a]] if a == b else labels
                labels = [str(groups[matrix.index]), *labels] if groups else labels
            label = ", ".join(filter(None, labels))
            rows.append(Parameter(f"{name}[{label}]" if label else name, value, matrix, (a, b)))
        return rows

    def stated_without(self, owners: Sequence[Group | None]) -> dict[str, float]:
        """What is held of the groups and of sigma, but for these `owners`, among which None stands for sigma."""
        rows = [row for row in self.rows_as_stated if row.is_held and (row.matrix or row.name == "sigma")]
        kept = {
            name for group in self.form.groups if group not in owners for name in hyperparameters_of(self.form, group)
        }
        stated = {row.name: row.value for row in rows if (row.matrix and row.matrix.group) not in owners}
        return stated | {name: self.held[name] for name in kept & self.held.keys()}

    def user_root(self, group: Group, root: np.ndarray) -> np.ndarray:
        """From a standard one. An sd of zero is exactly so, or rounding would give it correlations."""
        own = group.to_user @ root
        for matrix in self.terms:
            if matrix.held and matrix.group == group:
                rounding = 1e-12 * np.abs(group.to_user) @ np.abs(root)
                is_zero = (matrix.held.column_sds == 0) | (np.abs(own).sum(axis=1) < rounding.sum(axis=1))[matrix.span]
                own[matrix.span] *= ~is_zero[:, None]
        return own

    def entry(self, row: Parameter, residuals: np.ndarray, covariances: Any) -> tuple[float, float]:
        """A variance and its root, or a covariance and its correlation, which is NaN beside a variance of zero."""
        matrix, (a, b) = row.matrix, row.columns
        whole = residuals[0] if matrix is None else (covariances if matrix.group else residuals)[matrix.index]
        if matrix is not None:
            a, b = a + matrix.span.start, b + matrix.span.start
        if a == b:
            return whole[a, a], whole[a, a] ** 0.5
        scale = whole[a, a] ** 0.5 * whole[b, b] ** 0.5
        return whole[a, b], whole[a, b] / scale if scale > 0 else np.nan

    def values(
        self, residuals: np.ndarray, covariances: Sequence[np.ndarray], scalars: Mapping[str, float]
    ) -> np.ndarray:
        """Of the rows. `covariances` go by the groups' indices."""
        return np.array(
            [
                scalars[row.name] if row.name in scalars else self.entry(row, residuals, covariances)[1]
                for row in self.rows
            ]
        )


@lru_cache(maxsize=32)
def triangle(k: int) -> np.ndarray:
    """The mask that packs a k x k matrix."""
    return np.tri(k, dtype=bool)


def unpack(packed: np.ndarray) -> np.ndarray:
    k = int((2 * len(packed)) ** 0.5)
    matrix = np.empty((k, k))
    matrix[triangle(k)] = matrix.T[triangle(k)] = packed
    return matrix
