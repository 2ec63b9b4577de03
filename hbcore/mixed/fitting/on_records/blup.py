"""The estimate of an animal model from its records: BLUP at given variances, or at those of Monte Carlo REML.

It needs neither the cross-products nor their layout, which take several times its own time and memory. A small model
forms them for its errors and its log-likelihood, which they give more accurately.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from hbcore._native.mme.iterative import TOLERANCE
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.fixed_information import widened
from hbcore.mixed.fitting.gaussian import GaussianLikelihood
from hbcore.mixed.fitting.likelihood import MarginalLikelihood
from hbcore.mixed.fitting.on_records.equations import RecordEquations
from hbcore.mixed.fitting.on_records.errors import RecordInverse
from hbcore.mixed.fitting.on_records.liabilities import Propagation
from hbcore.mixed.fitting.on_records.reml import N_SAMPLES, DeltaMethod, Parameters, Search, errors_of_reml
from hbcore.mixed.fitting.sparse_covariance import SparseCovariance
from hbcore.mixed.fitting.structured import StructuredResiduals
from hbcore.mixed.fitting.thresholds import ThresholdLikelihood
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.solvers import is_animal_model
from hbcore.mixed.parameters.chart import Constant

_LEAST_VALUES = 20_000  # of a large model


def estimate_on_records(likelihood: MarginalLikelihood, point: np.ndarray | None = None) -> Estimate | None:
    """None unless the model and its variances suit this method. `point` is that of an earlier search."""
    table, form = likelihood.table, likelihood.form
    if type(likelihood) is ThresholdLikelihood:
        is_given = all(each.is_held for each in table.matrices)
        if not (is_given and form.n >= _LEAST_VALUES and _is_animal_model(form)):
            return None
        parameters, point = Parameters(likelihood), _given(likelihood)
        return LiabilityBlup(parameters, RecordEquations(likelihood), point) if parameters.are_in_range(point) else None
    # The whole equations probe each trait of each factor apart, so REML of several traits comes here sooner.
    is_large = form.n * (10 if form.trait_names and not table.holds_all else 1) >= _LEAST_VALUES
    is_linear = type(likelihood) in (GaussianLikelihood, StructuredResiduals)
    if not (is_linear and _is_animal_model(form)) or not (table.holds_all or (is_large and _can_search(likelihood))):
        return None
    if point is not None and not is_large:
        return None
    parameters, equations = Parameters(likelihood), RecordEquations(likelihood)
    if point is None and table.holds_all:
        point = _given(likelihood)
    elif point is None:
        if (theta := Search(parameters, equations).maximise()) is None:
            return None
        point, likelihood.solver.numerical_error["variances"] = parameters.point(theta), N_SAMPLES**-0.5  # type: ignore[index]
    if not parameters.are_in_range(parameters.of(point)):
        return None
    return (LargeBlup if is_large else Blup)(parameters, equations, point)


def _is_animal_model(form: Any) -> bool:
    """And one whose records have independent errors."""
    return is_animal_model(form) and not (form.records and (form.records.serial or form.records.name))


def _given(likelihood: MarginalLikelihood) -> np.ndarray:
    """The covariances' part of a point."""
    matrices = likelihood.table.matrices
    parts = (Constant(each, likelihood.scale, 0.0 if each.group else likelihood.floor) for each in matrices)
    return np.concatenate([part.values(np.empty(0), 1.0) for part in parts])


def _can_search(likelihood: MarginalLikelihood) -> bool:
    records = likelihood.form.records
    has_one_R = (records.n_groups == 1 and not records.unseen.any()) if records else likelihood.profiled
    return likelihood.method == "reml" and has_one_R and not likelihood.table.is_constrained


class Blup(Estimate):
    def __init__(self, parameters: Parameters, equations: RecordEquations, point: np.ndarray) -> None:
        likelihood = self.likelihood = parameters.likelihood
        self.solver, self.engine, self._parameters = likelihood.solver, likelihood.engine, parameters
        self.form, self.table, self.scale = likelihood.form, likelihood.table, likelihood.scale
        self.point = likelihood.point = point
        self.method, self.gain, self.n_evaluations = likelihood.method, 0.0, 1
        iteration = equations.move_to(*parameters.covariances(parameters.of(point)))
        ranks = parameters.ranks(theta := parameters.of(point))
        self.ranks = ranks[: len(self.table.terms)]
        roots = list(zip(self.table.terms, parameters.roots(theta, ranks), strict=False))
        self.roots = [linalg.block_diag(*(root for term, root in roots if term.group is g)) for g in self.form.by_size]
        scores = np.empty(equations.y.shape)
        effects = iteration.solve(equations.y, None, equations.tolerance_for(TOLERANCE), scores)
        self.solution, self.n_steps = equations.to_standard(effects), len(iteration.history)
        self._largest = linalg.eigvalsh_tridiagonal(*iteration.lanczos(0))[-1]
        for group in self.form.by_size if self.ranks != self.form.widths else []:
            own = self.solution[group.equations].reshape(-1, len(group.to_user))
            own[:] = own @ self._onto_range(group)
        self._squares = float(np.einsum("ij,ij", scores, equations.y))  # y' P y
        self._dispersion = self._squares / (self.form.n - self.form.p) if likelihood.profiled else 1.0
        self.variance = self._dispersion * self.scale**2

    def _onto_range(self, group: Group) -> np.ndarray:
        """The projection that takes out what the floor of a singular covariance lets in."""
        return self.roots[group.index] @ np.linalg.pinv(self.roots[group.index])

    @cached_property
    def fixed_root(self) -> np.ndarray:  # type: ignore[override]
        objective = self.objective()
        objective.equations.solve_only()
        self.run(objective, lambda: objective.settle(self.point))
        return objective.state()[1]


class LargeBlup(Blup):
    """Its errors and its likelihood come from the records too."""

    def _equations(self) -> RecordEquations:
        return RecordEquations(self.likelihood)

    def inverse(self, holds_fixed: bool = False) -> Any:
        equations = self._equations()
        equations.move_to(*self._parameters.covariances(self._parameters.of(self.point)), True, holds_fixed)
        return RecordInverse(equations, self._largest)

    def error_products(self, sides: np.ndarray) -> np.ndarray:
        return self.inverse().solve(sides)

    @cached_property
    def fixed_root(self) -> np.ndarray:  # type: ignore[override]
        with_dense = self.inverse().with_dense()
        return np.linalg.cholesky(np.linalg.inv(with_dense[len(with_dense) - self.form.n_dense :]))

    @cached_property
    def beta_covariance(self) -> Any:
        if not self.form.fixed.flat:
            return self.variance * self.fixed_covariance(self.fixed_root)
        return SparseCovariance(self.form, self.roots, None, self.variance, own_inverse=self.inverse)

    @cached_property
    def delta_method(self) -> DeltaMethod:
        """In the place of `information`, for what does not depend on the effects."""
        theta = self._parameters.of(self.point, self._dispersion)
        return DeltaMethod(self._parameters, theta, np.empty((0, len(theta))) if self.given else self._moves(theta))

    def _moves(self, theta: np.ndarray) -> np.ndarray:
        return errors_of_reml(self._parameters, theta)

    @cached_property
    def loglik(self) -> float:
        return self._gaussian_loglik()

    def _gaussian_loglik(self) -> float:
        is_restricted = self.method == "reml"
        inverse, df = self.inverse(not is_restricted), self.form.n - self.form.p * is_restricted
        total, error = inverse.log_determinant(is_restricted)
        total += inverse.equations.log_residuals
        total += df * math.log(2 * math.pi * self._dispersion) + self._squares / self._dispersion
        self.solver.numerical_error["loglik"] = float(error) / 2  # type: ignore[index]
        return self.likelihood.constant - float(total) / 2

    def _find_errors(self, group: Group, weights: np.ndarray | None = None) -> dict[Group, np.ndarray]:
        inverse, priors = self.inverse(), None
        related = [link for term in inverse.equations.random if term.pedigree is not None for link in term.links]
        if len(related) > 1 and inverse.equations.animals.ties is None:
            # The records tie levels of pedigrees in a way that only the whole equations' preconditioner allows for.
            return super()._find_errors(group, weights)
        weights = np.eye(len(group.to_user)) if weights is None else weights
        if (term := inverse.equations.random[group.index]).pedigree is not None:
            priors = np.outer(term.pedigree._diagonal, np.square(weights @ self.root(group)).sum(axis=1))
        weights = self.variance**0.5 * weights @ group.to_user @ self._onto_range(group)
        return {group: inverse.index_errors(term, weights, priors)}


class LiabilityBlup(LargeBlup):
    """With threshold traits. It is the BLUP of the sites, and its errors are theirs."""

    def __init__(self, parameters: Parameters, equations: RecordEquations, covariances: np.ndarray) -> None:
        likelihood = parameters.likelihood
        table, traits = likelihood.table, likelihood.traits
        start = [table.held.get(*pair) for pair in zip(table.places, traits.first_thresholds(), strict=True)]
        self._are_held = np.array([name in table.held for name in table.places], bool)
        arguments = parameters.covariances(covariances), traits.sites(), np.array(start), self._are_held
        found = Propagation(equations, *arguments, likelihood.method == "reml")
        super().__init__(parameters, equations, np.r_[covariances, found.thresholds])
        self._sites, self.gain = (equations.y, equations.added), 0.0 if found.converged else math.inf
        self._of_sites, self._bias, self._error = found.corrections()
        if not self.given:
            self._root = np.linalg.inv(np.linalg.cholesky((found.curvature + found.curvature.T) / 2))
            self._axes = found.responses @ self._root.T  # of the fixed effects, for each row of the root

    def _equations(self) -> RecordEquations:
        equations = super()._equations()
        equations.y, equations.added = self._sites
        return equations

    def _moves(self, theta: np.ndarray) -> np.ndarray:
        return self._root @ np.eye(len(theta))[self.table.n_packed :][~self._are_held]

    @cached_property
    def beta_covariance(self) -> Any:
        known = super().beta_covariance
        return known if self.given else widened(self.form, known, self._axes)

    @cached_property
    def loglik(self) -> float:
        value, errors = self._gaussian_loglik() + self._of_sites, self.solver.numerical_error
        errors["loglik"], errors["effects"] = math.hypot(errors["loglik"], self._bias), self._error  # type: ignore[index]
        return value

    def notes(self) -> list[str]:
        note = f"Sampled leverages leave errors in the effects of up to {self._error:.1g} of their standard errors."
        return [*super().notes(), note]
