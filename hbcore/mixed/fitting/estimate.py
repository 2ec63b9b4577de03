"""What every point estimate of a mixed model offers to `MixedFit`, whatever its family and method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from scipy.linalg import lapack

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.mme.gram import Gram
from hbcore._runtime import run_interruptibly
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.fitting.information import Information
from hbcore.mixed.fitting.restarts import End, maximise
from hbcore.mixed.form import loadings
from hbcore.mixed.form.standard import Group
from hbcore.mixed.parameters.chart import Chart, Part
from hbcore.mixed.parameters.table import Matrix, ParameterTable

if TYPE_CHECKING:
    from hbcore.mixed.engines.engine import Engine

T = TypeVar("T")
Weights = Mapping[str | None, np.ndarray]  # from heavy-tailed laws: by grouping factor, and under None for the rows

# A gain of g in log-likelihood is sqrt(2 g) standard errors from the maximum.
_CHEAP = 2e6  # nanoseconds for a factorisation
_GAIN_IF_CHEAP = 1e-12
_GAIN_IF_DEAR = 1e-6
CONVERGED_GAIN = 1e-6


class Estimate(ABC):
    """The maximum of a `MixedObjective`. `point` starts with each term's standard covariance over `variance`."""

    method: str  # as `fit` names it
    method_in_words: str
    loglik: float
    floor = 0.0  # what the objective adds to the residuals' variances
    solver = "direct"
    variance = 1.0  # the user's units of a standard variance of one
    scale = 1.0  # the same for effects
    profiled = False  # whether `variance` is estimated, though it is no part of `point`
    has_fixed_in_point = False  # whether `point` ends with the whitened beta, which is otherwise profiled out
    is_bound = False  # whether `loglik` is only a lower bound

    def __init__(self, engine: "Engine", cost: float) -> None:
        """`cost` is that of one evaluation, in nanoseconds. Leaves the objective's maximum in `loglik`."""
        self.engine, self.form, self._cost = engine, engine.form, cost
        objective = self.objective()
        if self.table.is_constrained:
            objective.chart = self.chart(objective)
        tolerance = _GAIN_IF_CHEAP if cost < _CHEAP else _GAIN_IF_DEAR
        self.point, self.loglik, self.gain = self.run(objective, lambda: self.search(objective, tolerance))
        self.n_evaluations, self.ranks = objective.n_evaluations, objective.ranks()
        self._effects, self.fixed_root, self.roots = objective.state()
        self.variance = self.variance_at(objective)

    @cached_property
    def table(self) -> ParameterTable:
        return self.engine.parameters()

    @property
    def given(self) -> bool:
        """Whether all the parameters but beta are held."""
        return self.table.holds_all

    def chart(self, objective: MixedObjective, free: Callable[[Matrix], Part] | None = None) -> Chart:
        return Chart(self.table, objective, self.scale, self.floor, free)

    @abstractmethod
    def objective(self) -> MixedObjective:
        """A new workspace: an estimate keeps no factor, and any thread can use it."""

    def search(self, objective: MixedObjective, tolerance: float) -> End:
        """The maximum over all that is not given. The objective is left there."""
        if not self.given:
            return maximise(self.table, objective, tolerance, self._cost)
        point = objective.chart.place(objective, np.empty(0)) if objective.chart else np.empty(0)
        return point, objective.settle(point), 0.0

    @abstractmethod
    def refit(self, y: np.ndarray) -> "Estimate":
        """For a new response, given for the rows in use."""

    def score(self, other: "Estimate") -> np.ndarray:
        """Statistics of a refit's response that span its log-likelihood's gradient at this estimate."""
        objective = other.objective()
        gradient = other.run(objective, lambda: objective.evaluate(self.point))[1]
        return other.variance_at(objective) * np.concatenate([gradient, [1]])  # which undoes the profiling of sigma

    @property
    @abstractmethod
    def beta(self) -> np.ndarray: ...

    @cached_property
    def beta_covariance(self) -> np.ndarray:
        return self.variance * self.fixed_covariance(self.fixed_root)

    def rough_errors(self) -> np.ndarray:
        """Standard errors of beta that cost nothing more: those at known variances."""
        return np.sqrt(self.variance * self.fixed_covariance(self.fixed_root).diagonal())

    @property
    def residuals(self) -> np.ndarray:
        return self.residuals_at(self.point, self.variance)

    def residuals_at(self, point: np.ndarray, variance: float) -> np.ndarray:
        """The covariance of a row of weight one, shaped (residual group, trait, trait). One if there is no sigma."""
        return np.full((1, 1, 1), variance * self.form.mean_weight if self.engine.has_sigma else 1.0)

    def phi_at(self, point: np.ndarray) -> float | None:
        """The correlation of AR(1) errors, if the model has them."""
        return None

    @property
    def extras(self) -> dict[str, float]:
        """The family's own parameters, other than sigma."""
        return {}

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        return self.extras

    @property
    def weights(self) -> Weights:
        return {}

    @property
    def n_parameters(self) -> int:
        return self.form.p + self.table.n_free

    @property
    def singular(self) -> bool:
        return sum(self.ranks) < sum(len(root) for root in self.roots)

    def fault(self) -> str | None:
        """Why this is not the maximum, if it is not."""
        if self.gain <= CONVERGED_GAIN:
            return None
        if np.isfinite(self.gain):
            return f"the log-likelihood may be {self.gain:.1g} below its maximum; simplify the model, or use sample()"
        return "the optimality conditions could not be checked; simplify the model, or use sample()"

    @property
    def numerical_error(self) -> dict[str, float]:
        return dict.fromkeys(["effects", "variances", "loglik"], 0.0)

    def notes(self) -> list[str]:
        """Lines for the summary, on how the estimate was made."""
        return []

    def variance_at(self, objective: MixedObjective) -> float:
        """`variance` at the objective's latest point."""
        return 1.0

    def other_roots(self) -> list[tuple[np.ndarray, int]]:
        """The root and the rank of each covariance matrix that follows the terms' in `point`."""
        return []

    def other_steps(self) -> dict[int, float]:
        """For the coordinates of `point` past the covariances: a typical size of each whose error matters."""
        return {}

    def run(self, objective: MixedObjective, job: Callable[[], T]) -> T:
        return run_job(
            job,
            objective.cancel,
            self._cost + sum(k**2 for k in self.form.widths) ** 3,
            self.form.layout.pattern.widest,
        )

    @cached_property
    def _by_level(self) -> list[np.ndarray]:
        """Each group's effects, in the user's units and the order of the equations."""
        return [self.effects_in(self._effects, group) for group in self.form.by_size]

    def effects_in(self, solution: np.ndarray, group: Group) -> np.ndarray:
        standard = solution[group.equations].reshape(group.factor.n_levels, -1)
        if group.loadings is not None:
            standard = group.loadings @ standard
        return self.scale * standard @ group.to_user.T

    def effects(self, group: Group) -> np.ndarray:
        return self._by_level[group.index].copy()

    def root(self, group: Group) -> np.ndarray:
        """Times its transpose, the covariance of a level's effects."""
        return self.variance**0.5 * self.table.user_root(group, self.roots[group.index])

    @cached_property
    def information(self) -> Information:
        return Information(self)

    @cached_property
    def _errors(self) -> tuple[list[np.ndarray], Gram | None]:
        objective = self.objective()
        whole = self.form.gram.copy() if any(group.loadings is not None for group in self.form.groups) else None
        return self.run(objective, lambda: objective.error_blocks(self.point, whole)), whole

    def error_variances(self, group: Group) -> np.ndarray:
        """Var(BLUP - u) for each effect, the uncertainty of the fixed effects included."""
        (blocks, whole), f, root = self._errors, group.index, self.root(group)
        if group.loadings is not None and whole is not None:
            arguments = self.form.gram, f, whole, group.loadings, group.to_user, self.roots[f][0, 0] ** 2
            return self.variance * run_interruptibly(lambda: loadings.error_variances(*arguments))
        return (root @ blocks[f] * root).sum(axis=2)

    def centred_error_variances(self, group: Group) -> np.ndarray:
        """The same for each effect less the mean over the levels."""
        with_mean = self._covariances_with_mean_error(group)
        return np.maximum(self.error_variances(group) - 2 * with_mean + with_mean.mean(axis=0), 0)

    def _covariances_with_mean_error(self, group: Group) -> np.ndarray:
        m, k, objective = group.factor.n_levels, len(group.to_user), self.objective()
        shares = np.full(m, 1 / m) if group.loadings is None else group.loadings.mean(axis=0)
        sides = np.zeros((k, self.form.fixed_equations.stop))
        sides[:, group.equations] = np.kron(shares, group.to_user)
        products = self.run(objective, lambda: objective.error_products(self.point, sides))
        columns = [self.effects_in(product, group)[:, a] for a, product in enumerate(products)]
        return self.variance / self.scale * np.column_stack(columns)

    def errors_of_error_variances(self, group: Group) -> np.ndarray:
        """Their numerical standard errors."""
        return np.zeros_like(self.error_variances(group))

    def fixed_covariance(self, fixed_root: np.ndarray) -> np.ndarray:
        """The covariance of the estimate of beta at known variances, over `variance`."""
        if not self.form.p:
            return fixed_root
        half = self.form.fixed.to_user @ lapack.dtrtri(np.tril(fixed_root), lower=True)[0].T
        return half @ half.T
