"""The marginal likelihood as a part: all that the driver and the estimate need to know of a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.fitting.information import Information
from hbcore.mixed.fitting.restarts import End, local_maximum, maximise
from hbcore.mixed.fitting.solvers import Solver
from hbcore.mixed.fitting.support import Support
from hbcore.mixed.form.solvers import iterates
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import Survey
from hbcore.mixed.parameters.chart import Chart, Part
from hbcore.mixed.parameters.table import Matrix, ParameterTable, triangle

if TYPE_CHECKING:
    from hbcore.mixed.fitting.estimate import Estimate

T = TypeVar("T")
Weights = Mapping[str | None, np.ndarray]  # from heavy tails: by grouping factor, and under None for the rows
Fields = dict[str, Any]

CONVERGED_GAIN = 1e-6  # a gain of g in log-likelihood is sqrt(2 g) standard errors from the maximum
_MANY_COEFFICIENTS, _FEW_ROWS = 30, 30  # for each of them


def has_many_coefficients(form: StandardForm) -> bool:
    """If so, maximum likelihood understates a scale by over half its standard error, and REML is the default."""
    return form.of_mean.p >= _MANY_COEFFICIENTS and form.n < _FEW_ROWS * form.of_mean.p


def takes_reml(form: StandardForm, method: str | None) -> bool:
    """For a model whose default is otherwise the full likelihood."""
    return method == "reml" if method else has_many_coefficients(form)


class MarginalLikelihood(ABC):
    """The likelihood of one response with the random effects integrated out, as a function of a point.

    A point starts with each term's standard covariance over the estimate's `variance`. A search may also choose the
    approximation, so each estimate has a likelihood of its own.
    """

    method: str  # as `fit` names it
    method_in_words: str
    cost: float  # of one evaluation, in nanoseconds
    point: np.ndarray  # where the search ended
    solver = Solver()  # the direct one has no state
    floor = 0.0  # what the objective adds to the residuals' variances
    scale = 1.0  # the user's units of a standard effect of one
    constant = 0.0  # what the objective leaves out of the log-likelihood
    profiled = False  # whether `variance` is estimated, though it is no part of a point
    has_fixed_in_point = False  # whether a point ends with the whitened beta, which is otherwise profiled out
    is_plain = False  # whether it needs only the cross-products of the form, as with independent normal errors
    is_bound = False  # whether it is only a lower bound
    survey: Survey | None = None  # if it is a pseudo-likelihood
    support: Support  # of a survey's coefficients

    def __init__(self, engine: Engine, options: Fields, table: ParameterTable) -> None:
        """`options` are the `method` and the `quadrature` that `fit` was asked for."""
        self.engine, self.form, self.options, self.table = engine, engine.form, options, table
        if iterates(self.form):
            from hbcore.mixed.fitting.iterative import IterativeSolver  # it imports scipy.sparse

            self.solver = IterativeSolver(self.form)

    @abstractmethod
    def new_objective(self, layout: Layout) -> MixedObjective: ...

    def objective(self) -> MixedObjective:
        """A new workspace. An estimate keeps no factor, so any thread can use it."""
        return self.solver.prepared(self.new_objective(self.form.layout))

    def surface(self) -> MixedObjective:
        """A workspace for those who need the likelihood near the estimate, but not its equations."""
        return self.objective()

    @abstractmethod
    def with_response(self, y: np.ndarray) -> Self:
        """The same for a new response, given for the rows in use."""

    def with_options(self, options: Fields) -> Self:
        return type(self)(self.engine, options, self.table)

    def run(self, objective: MixedObjective, job: Callable[[], T]) -> T:
        cost = self.cost + (2 * self.table.n_of_terms) ** 3
        return run_job(job, objective.cancel, cost)

    def search(self, objective: MixedObjective, tolerance: float, start: np.ndarray | None = None) -> End:
        """The highest maximum over all that is not given, or the one nearest `start`. The objective is left there."""
        if self.table.holds_all:
            point = objective.chart.place(objective, np.empty(0))
            return point, objective.settle(point), 0.0
        if start is None:
            return maximise(self.table, objective, tolerance, self.cost)
        return local_maximum(self.table, objective, tolerance, start)

    def closed_form(self) -> tuple[float, float, np.ndarray, np.ndarray] | None:
        """If no objective is needed: the maximum, the `variance`, the effects and the root of X' inv(V) X."""
        return None

    def chart(self, objective: MixedObjective, free: Callable[[Matrix], Part] | None = None) -> Chart:
        return Chart(self.table, objective, self.scale, self.floor, free)

    def failure(self) -> str:
        """What to say if the search found no finite value."""
        return "the likelihood could not be evaluated"

    # From the objective to the user's units

    def state(self, objective: MixedObjective) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """At the estimate: the standard effects, the root of X' inv(V) X, and each factor's Lambda."""
        return objective.state()

    def variance_at(self, objective: MixedObjective) -> float:
        """The user's units of a standard variance of one, at the objective's latest point."""
        return 1.0

    @abstractmethod
    def standard_beta(self, solution: np.ndarray) -> np.ndarray:
        """The coefficients of the whitened X."""

    def residuals_at(self, point: np.ndarray, variance: float) -> np.ndarray:
        """The covariance of a row of weight one, shaped (residual group, trait, trait). One if there is no sigma."""
        return np.array(variance * self.form.mean_weight if self.engine.has_sigma else 1.0, ndmin=3)

    def phi_at(self, point: np.ndarray) -> float | None:
        """The correlation of AR(1) errors, if the model has them."""
        return None

    @property
    def is_random_walk(self) -> bool:
        """Whether that is estimated to be one."""
        return False

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        """The parameters of the family and of heavy tails, other than sigma."""
        return {}

    def parameters(self, variance: float) -> Fields:
        """By name, all but beta and the terms' covariances, as draws and files hold them."""
        sigma = {"sigma": self.residuals_at(self.point, variance).item() ** 0.5} if self.engine.has_sigma else {}
        return sigma | self.extras_at(self.point)

    @property
    def weights(self) -> Weights:
        return {}

    @property
    def n_free(self) -> int:
        """The estimated parameters other than beta."""
        return self.table.n_free

    # And back, for a saved fit

    def approximation(self) -> Fields:
        """What the search chose besides the point."""
        return {}

    @abstractmethod
    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        """The point of saved results, after which the likelihood is as its search left it."""

    def saved_variance(self, parameters: Fields) -> float:
        """The `variance` of a model with independent errors: that of a residual of mean weight."""
        return parameters["sigma"] ** 2 / self.form.mean_weight if self.engine.has_sigma else self.scale**2

    def packed(self, roots: Mapping[str, np.ndarray], variance: float) -> np.ndarray:
        """The terms' part of a point, from each factor's Lambda in the user's units, with room for hyperparameters."""
        parts = [np.empty(0)]
        for matrix in self.table.terms:
            root = np.linalg.solve(matrix.to_user, roots[self.form.by_size[matrix.index].factor.name][matrix.span])
            parts.append((root @ root.T)[triangle(len(root))])
        return np.r_[np.concatenate(parts) / variance, self.table.first_hyperparameters]

    def scalars_in_point(self, parameters: Fields) -> list[float]:
        return [scalar.to_point(parameters[scalar.name]) for scalar in self.table.scalars if scalar.to_point]

    # Uncertainty and diagnosis

    def other_roots(self) -> list[tuple[np.ndarray, int]]:
        """The root and the rank of each covariance matrix that follows the terms' in `point`."""
        return []

    def other_steps(self) -> dict[int, float]:
        """For the coordinates of `point` past the covariances: a typical size of each whose error matters."""
        return {}

    def reweighted(self, objective: MixedObjective) -> MixedObjective:
        """One whose working weights follow the dispersion, which is `objective` unless that holds them."""
        return objective

    def information(self, estimate: "Estimate") -> Information:
        return Information(estimate)

    def beta_covariance(self, estimate: "Estimate") -> Any:
        return estimate.variance * estimate.fixed_covariance(estimate.fixed_root)

    def linearised(self) -> "MarginalLikelihood | None":
        """A plain likelihood that has the same estimating equations to first order, if errors come from one."""
        return None

    def score(self, other: Self) -> np.ndarray:
        """Statistics of the response of `other` that span its log-likelihood's gradient at this point."""
        objective = other.objective()
        gradient = other.run(objective, lambda: objective.evaluate(self.point))[1]
        return other.variance_at(objective) * np.array([*gradient.tolist(), 1.0])  # undoes the profiling of sigma

    def fault(self, estimate: "Estimate") -> str | None:
        """Why the estimate is not the maximum, if it is not."""
        if estimate.gain <= CONVERGED_GAIN:
            return None
        advice = "simplify the model, or use sample()"
        if np.isfinite(estimate.gain):
            return f"the log-likelihood may be {estimate.gain:.1g} below its maximum; {advice}"
        return f"the optimality conditions could not be checked; {advice}"

    def notes(self) -> list[str]:
        """Lines for the summary, on how the estimate was made."""
        return []
