"""The point estimate of any mixed model, and the driver that finds it."""

import math
from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import lapack

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.mme.gram import Gram
from hbcore._native.terms.factors import Factors
from hbcore.formula import GroupingFactor
from hbcore.mixed.fitting.information import Information
from hbcore.mixed.fitting.likelihood import MarginalLikelihood
from hbcore.mixed.form.contrasts import BetaCovariance, DenseCovariance
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import has_one_level, n_shown, typical_precision
from hbcore.mixed.parameters.table import Matrix, hyperparameters_of, triangle

T = TypeVar("T")

_CHEAP = 2e6  # nanoseconds for an evaluation
_DWARFS = 1e5  # a variance over sigma^2
_LEVEL_SHARE = 0.01  # of a contrast's variance, below which an endless field's part of it vanishes in the limit
_ROUNDING = 2e-13  # of the log-likelihood, for each unit of a field's stiffness
_GAIN_IF_CHEAP = 1e-12
_GAIN_IF_EXPENSIVE = 1e-6
_GAIN_WITH_HYPERPARAMETERS = 1e-8  # a strong dependence costs the precision's last digits


def _inverse_of_lower(root: np.ndarray) -> np.ndarray:
    return lapack.dtrtri(np.where(triangle(len(root)), root, 0.0), True)[0]


class Estimate:
    """The maximum of a marginal likelihood. `gain` is the log-likelihood that a further step promises.

    With `at`, a point and its gain from an earlier search, the likelihood is only evaluated.
    """

    def __init__(self, likelihood: MarginalLikelihood, at: tuple[np.ndarray, float] | None = None) -> None:
        self.likelihood, self.solver, self.engine = likelihood, likelihood.solver, likelihood.engine
        self.form, self.table, self.scale = likelihood.form, likelihood.table, likelihood.scale
        if (found := likelihood.closed_form()) is None:
            self._maximise(at)
            return
        value, self.variance, self.solution, self.fixed_root = found
        self.loglik, self.point, self.gain = value + likelihood.constant, np.empty(0), 0.0
        self.roots: list[np.ndarray] = []
        self.ranks: list[int] = []
        self.method, self.n_evaluations, likelihood.point = likelihood.method, 1, self.point

    def _maximise(self, at: tuple[np.ndarray, float] | None) -> None:
        likelihood = self.likelihood
        objective = self.solver.prepared(likelihood.new_objective(self.form.layout))
        if at is None:
            if self.table.is_constrained:
                objective.chart = likelihood.chart(objective)
            tolerance = _GAIN_IF_CHEAP if likelihood.cost < _CHEAP else _GAIN_IF_EXPENSIVE
            tolerance = max(tolerance, _GAIN_WITH_HYPERPARAMETERS * bool(self.table.hyperplaces or self.table.fields))
            rounding = _ROUNDING * max(map(self.table.stiffness, self.table.fields), default=0)
            search = partial(self.solver.search, likelihood, objective, max(tolerance, rounding))
            end = likelihood.run(objective, search)
            end = *end[:2], max(end[2] - 10 * rounding, 0)
            if self.table.fields and self.table.hyperplaces and end[0][: self.table.n_of_terms].max() > _DWARFS / 100:
                # A huge variance cancels in errors of prediction, so all their parts must be rounded alike.
                self.run(objective, lambda: objective.settle(end[0]))
        else:
            end = at[0], self.run(objective, lambda: self.solver.value_at(objective, at[0])), at[1]
        self.point, value, self.gain = end
        if not math.isfinite(value):
            raise ValueError(likelihood.failure())
        likelihood.point = self.point
        self.method = likelihood.method
        if at is not None or not self.solver.puts_off_value(likelihood):
            self.loglik = value + likelihood.constant
        self.solution, self.fixed_root, self.roots = likelihood.state(objective)
        self.ranks, self.variance = objective.ranks(), likelihood.variance_at(objective)
        self.n_evaluations = objective.n_evaluations

    @cached_property
    def loglik(self) -> float:
        """Found here only if the solver has put it off."""
        objective = self.objective()
        return self.run(objective, lambda: self.solver.value_at(objective, self.point)) + self.likelihood.constant

    @property
    def numerical_error(self) -> dict[str, float]:
        self.loglik  # noqa: B018  (its error is found with it)
        return dict(self.solver.numerical_error)

    @property
    def given(self) -> bool:
        """Whether beta is all that is estimated."""
        return self.table.holds_all

    def objective(self) -> MixedObjective:
        return self.likelihood.objective()

    def run(self, objective: MixedObjective, job: Callable[[], T]) -> T:
        return self.likelihood.run(objective, job)

    def refit(self, y: np.ndarray) -> "Estimate":
        """For a new response, given for the rows in use."""
        return Estimate(self.likelihood.with_response(y))

    @cached_property
    def beta(self) -> np.ndarray:
        return self.form.fixed.to_user @ self.likelihood.standard_beta(self.solution)

    @property
    def residuals(self) -> np.ndarray:
        return self.likelihood.residuals_at(self.point, self.variance)

    @property
    def phi(self) -> float | None:
        return self.likelihood.phi_at(self.point)

    @property
    def extras(self) -> dict[str, float]:
        return self.likelihood.extras_at(self.point)

    @property
    def hyperparameters(self) -> dict[str, float]:
        return self.table.hyperparameters_at(self.point)

    @cached_property
    def by_level(self) -> list[np.ndarray]:
        """Each group's effects, in the user's units and the order of the equations."""
        return [self.effects_in(self.solution, group) for group in self.form.by_size]

    def effects_in(self, solution: np.ndarray, group: Group) -> np.ndarray:
        standard = solution[group.equations].reshape(group.factor.n_levels, -1)[: n_shown(group.factor)]
        if group.loadings is not None:
            standard = group.loadings @ standard
        return self.scale * standard @ group.to_user.T

    def effects(self, group: Group) -> np.ndarray:
        return self.by_level[group.index].copy()

    def root(self, group: Group) -> np.ndarray:
        """Times its transpose, the covariance of a level's effects."""
        return self.variance**0.5 * self.table.user_root(group, self.roots[group.index])

    @property
    def n_parameters(self) -> int:
        return self.form.p + self.likelihood.n_free

    @property
    def singular(self) -> bool:
        has_lost_rank = any(rank < len(root) for root, rank in self.likelihood.other_roots())
        for term, rank in zip(self.table.terms, self.ranks, strict=False):  # a smooth may well be a straight line
            factors = term.held and term.held.covariance
            full = factors.rank if isinstance(factors, Factors) and not factors.has_specific else len(term.columns)
            has_lost_rank |= rank < full and not self.form.by_size[term.index].factor.is_smooth
        return has_lost_rank or self.replaces_residuals is not None or bool(self.endless)

    @cached_property
    def replaces_residuals(self) -> Matrix | None:
        """A structured term or a field with an effect for every row, if it leaves sigma on its boundary of zero."""
        for matrix in filter(self.table.can_replace_residuals, self.table.terms):
            cells = self.form.gram.part(matrix.index, matrix.index).diagonal(axis1=1, axis2=2)[:, matrix.span]
            ratios = np.square(self.roots[matrix.index][matrix.span]).sum(axis=1) * cells.max(axis=0)
            if (part := self.form.gram.precision(matrix.index)) is not None:
                theta = [self.hyperparameters[name] for name in hyperparameters_of(self.form, matrix.group)]
                ratios /= typical_precision(part.at(theta).relation())
            if ratios.max() > _DWARFS:
                return matrix
        return None

    @cached_property
    def may_be_endless(self) -> dict[str, Matrix]:
        """By its hyperparameter, each field whose level gets an infinite variance as that rises to its end.

        The restricted likelihood does not see the level, and so may be highest there.
        """
        return {
            name: matrix
            for matrix in (self.table.fields if self.method == "reml" else ())
            for name in hyperparameters_of(self.form, matrix.group).keys() - self.table.held
            if self._level_of(self.form.by_size[matrix.index].factor) is not None
        }

    def _level_of(self, factor: GroupingFactor) -> np.ndarray | None:
        """The beta that adds one to every effect of a single field, if there is one."""
        form = self.form
        if len(factor.columns) > 1 or not has_one_level(factor):
            return None
        if factor.special and factor.special.by:
            return (
                1.0 * np.equal(form.fixed_names, factor.columns[0]) if factor.columns[0] in form.fixed_names else None
            )
        return None if form.constant is None else form.fixed.to_user @ form.constant

    @cached_property
    def endless(self) -> dict[str, float]:
        """Those fields that are at that end, and the variance at which the search left each one's level."""
        found = {}
        for name, matrix in self.may_be_endless.items():
            group, value = self.form.by_size[matrix.index], self.hyperparameters[name]
            each = self.table.hyperparameters[name]
            if self.ranks[self.table.terms.index(matrix)] and each.is_at_top(value):
                precision = self.form.gram.precision(matrix.index).at([value]).relation()[0]
                found[group.factor.name] = self.root(group).item() ** 2 / precision.sum()
        return found

    @property
    def levels(self) -> dict[str, Any]:
        """For each field that may be endless, the beta that adds one to its effects."""
        factors = [self.form.by_size[matrix.index].factor for matrix in self.may_be_endless.values()]
        return {factor.name: self._level_of(factor) for factor in factors}

    def with_level(self, variances: np.ndarray, L: Any) -> np.ndarray:
        """These variances of L beta, or of beta[L], but infinite where they include an endless field's level.

        In a survey, one that rests on a single cluster is NaN.
        """
        if self.likelihood.survey:
            rows = L if np.ndim(L) == 2 else np.eye(self.form.p)[L]
            return np.where(self.likelihood.support.is_unknown(rows), np.nan, variances)
        if not self.endless:
            return variances
        levels = np.transpose([self.levels[name] for name in self.endless])
        of_level = np.square(L @ levels if np.ndim(L) == 2 else levels[L]) @ list(self.endless.values())
        return np.where(of_level > _LEVEL_SHARE * variances, np.inf, variances)

    @cached_property
    def off_boundary(self) -> "Estimate | None":
        """The equations with each free covariance G raised to where sqrt(det G) times the likelihood is greatest.

        None if that would change no variance by a twentieth.
        """
        from scipy.optimize import minimize_scalar

        objective, point = self.objective(), self.point.copy()
        for matrix in [matrix for matrix in self.table.terms if not matrix.held]:
            sizes = np.square(self.roots[matrix.index][matrix.span, matrix.span]).sum(axis=0)
            direction = np.zeros(len(point))
            direction[matrix.entries] = np.eye(len(sizes))[np.tri(len(sizes), dtype=bool)]

            def loss(log_step: float, sizes: np.ndarray = sizes, direction: np.ndarray = direction) -> float:
                value = self.run(
                    objective, lambda: self.solver.value_at(objective, point + np.exp(log_step) * direction)
                )
                return min(-value - np.log(sizes + np.exp(log_step)).sum() / 2, 1e100)

            least = np.log(max(sizes.min() / 20, 1e-3 / self.form.n))
            if loss(least + 0.1) < loss(least):
                step = minimize_scalar(loss, bounds=(least, np.log(20 * (1 + sizes.max()))), options={"xatol": 0.01}).x
                point[:] += np.exp(step) * direction
        if np.array_equal(point, self.point):
            return None
        moved = self.moved_to(point)
        if self.table.fields:  # one that fits every row gains its share from sigma, not by growing
            self.run(objective, lambda: objective.settle(point))
            moved.variance = self.likelihood.variance_at(objective)
        return moved

    def moved_to(self, point: np.ndarray) -> "Estimate":
        """With the equations of another point, and the same sigma."""
        objective = self.objective()
        self.run(objective, lambda: objective.settle(point))
        moved = copy(self)
        for name in [name for name in vars(moved) if isinstance(getattr(type(moved), name, None), cached_property)]:
            delattr(moved, name)
        moved.point, (_, moved.fixed_root, moved.roots) = point, objective.state()
        return moved

    def fault(self) -> str | None:
        return self.likelihood.fault(self)

    def notes(self) -> list[str]:
        endless = [
            f"The correlations of {name} do not die away within the data, so its sd and its overall level have no "
            "finite estimates. Differences, predict() and average_predictions() do not depend on them."
            for name in self.endless
        ]
        return self.likelihood.notes() + self.solver.notes(self) + endless

    @cached_property
    def information(self) -> Information:
        return self.likelihood.information(self)

    @cached_property
    def linearised(self) -> "Estimate | None":
        """The plain fit from which the errors come, if they do not come from this one."""
        likelihood = self.likelihood.linearised()
        return Estimate(likelihood) if likelihood else None

    @cached_property
    def beta_covariance(self) -> BetaCovariance:
        return self.likelihood.beta_covariance(self)

    def rough_errors(self) -> np.ndarray:
        """Standard errors of beta that cost little more: those at known variances."""
        own = self if self.likelihood.is_plain else self.linearised or self
        if own.form.p and not own.form.fixed.flat:  # a bootstrap asks once for each replicate
            half = own.form.fixed.to_user.dot(_inverse_of_lower(own.fixed_root).T)
            return np.sqrt(own.variance * np.vecdot(half, half))
        return np.sqrt(own.variance * own.fixed_covariance(own.fixed_root).diagonal())

    @cached_property
    def _reweighting(self) -> Any:
        from hbcore.mixed.fitting.sparse_covariance import Reweighting

        objective = self.objective()
        self.run(objective, lambda: objective.settle(self.point))
        return Reweighting.of(objective)

    def inverse(self) -> Any:
        """Of the equations at the estimate."""
        from hbcore.mixed.fitting.sparse_covariance import Inverse

        return Inverse(self.form, self.roots, None if self.engine.constant_weights else self._reweighting)

    def error_products(self, sides: np.ndarray) -> np.ndarray:
        """inv(C) times each row, over the standard effects."""
        objective = self.objective()
        return self.run(objective, lambda: objective.error_products(self.point, sides))

    def fixed_covariance(
        self, fixed_root: np.ndarray, objective: MixedObjective | None = None, roots: list[np.ndarray] | None = None
    ) -> BetaCovariance:
        """That of the estimate of beta at known variances, over `variance`.

        Away from the estimate, `objective` is at the point in question, which has these `roots`.
        """
        if self.form.fixed.flat:
            from hbcore.mixed.fitting.sparse_covariance import Reweighting, SparseCovariance

            weights, roots = None, self.roots if roots is None else roots
            if not self.engine.constant_weights:
                weights = self._reweighting if objective is None else Reweighting.of(objective)
            return SparseCovariance(self.form, roots, weights, is_aside=roots is not self.roots)
        if not self.form.p:
            return DenseCovariance(self.form.fixed.to_user, fixed_root)
        inverse = _inverse_of_lower(fixed_root)
        return DenseCovariance(self.form.fixed.to_user, inverse.T @ inverse)

    @cached_property
    def error_blocks(self) -> tuple[list[np.ndarray], Gram | None]:
        """Each factor's blocks of inv(C) and, if any factor has loadings, Lambda inv(C) Lambda' on the pattern."""
        objective = self.objective()
        whole = self.form.gram.copy() if any(group.loadings is not None for group in self.form.groups) else None
        return self.run(objective, lambda: objective.error_blocks(self.point, whole)), whole

    @cached_property
    def _found_errors(self) -> dict[Any, np.ndarray]:
        """Error variances over their numerical standard errors, by group or by group and index."""
        return {}

    def _errors_of(self, group: Group) -> np.ndarray:
        if group not in self._found_errors:
            self._found_errors.update(self._find_errors(group))
        return self._found_errors[group]

    def _find_errors(self, group: Group, weights: np.ndarray | None = None) -> dict[Group, np.ndarray]:
        """Of these sums of a level's effects. Or of each effect, and then for any other groups that cost no more."""
        if weights is None:
            return self.solver.error_variances(self, group)
        return {group: self.solver.index_errors(self, group, weights)}

    def error_variances(self, group: Group) -> np.ndarray:
        """Var(BLUP - u) for each effect, the uncertainty of the fixed effects included."""
        return self._errors_of(group)[0][: n_shown(group.factor)].copy()

    def errors_of_error_variances(self, group: Group) -> np.ndarray:
        """Their numerical standard errors."""
        return self._errors_of(group)[1][: n_shown(group.factor)].copy()

    def index_error_variances(self, group: Group, weights: np.ndarray) -> np.ndarray:
        """The same variances for a weighted sum of each level's effects."""
        if np.count_nonzero(weights) == 1:
            return self._errors_of(group)[0] @ weights**2
        if (key := (group, *weights.tolist())) not in self._found_errors:
            self._found_errors[key] = self._find_errors(group, weights[None])[group]
        return self._found_errors[key][0, :, 0].copy()
