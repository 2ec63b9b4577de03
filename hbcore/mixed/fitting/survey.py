"""The pseudo-likelihood of a model with sampling weights, and its design-based errors.

Each row's log-density, and each level's log integral over its effects, is multiplied by its weight (Pfeffermann et al.,
1998; Rabe-Hesketh and Skrondal, 2006). The covariance of all the parameters is the sandwich inv(H) B inv(H), where B is
the covariance of the total score over repeated samples of the clusters (Binder, 1983).
"""

from functools import cached_property
from typing import Any, cast

import numpy as np

from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.nested_quadrature import NestedQuadrature
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.glmm import GlmRows
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.glmm import GlmmLikelihood
from hbcore.mixed.fitting.information import STEP, Information, inverse_root
from hbcore.mixed.fitting.integration import MOST_LAYERS, Integration, Search
from hbcore.mixed.fitting.likelihood import Fields
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.fitting.solvers import Solver
from hbcore.mixed.fitting.support import Support
from hbcore.mixed.form.contrasts import DenseCovariance, variances_of
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.predictors import StackedForm
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import Survey
from hbcore.mixed.parameters.table import ParameterTable

_EXACT_NODES = 2  # for a normal integrand, whose score is quadratic in the effects
_CLASSICAL = "gaussian", "binomial", "poisson", "gamma"  # whose beta does not depend on the dispersion
_RULE_SUFFICES = 0.01  # in standard errors
_STEP_OF_BETA, _LONGEST_STEP = 0.01, 1e-3  # in standard errors, and in the linear predictor


class _WeightedQuadrature(Integration):
    """Laplace's approximation without the levels' weights gives only a start."""

    def __init__(self, likelihood: "SurveyLikelihood", is_exact: bool) -> None:
        usual = likelihood.integration
        nodes = [_EXACT_NODES] * len(usual.nodes) if is_exact else usual.nodes
        super().__init__(likelihood.form, "quadrature", nodes, usual.is_fixed)
        self.is_fixed, self.is_accurate = self.is_fixed or is_exact, usual.is_accurate
        self._survey, self._observed = likelihood.survey, likelihood.engine.response.observed

    def _new_objective(self, arguments: tuple[Any, ...]) -> Laplace:
        if not self._form.groups:
            return Laplace(*arguments)
        places = {group.factor.name: group.index for group in self._form.groups}
        return NestedQuadrature([places[name] for name in self._survey.levels], *arguments)

    def objective(self, arguments: tuple[Any, ...], flat: np.ndarray, effects: np.ndarray, point: Any) -> Laplace:
        objective = super().objective(arguments, flat, effects, None)
        if isinstance(objective, NestedQuadrature):
            objective.is_laplace = True
            weights = [self._survey.levels[group.factor.name] for group in self._form.by_size]
            objective.use_weights(weights, self._observed.weighted_likelihood(self._survey.whole))
            objective.use_rules(self.nodes)
        return objective

    def maximise(self, objective: Laplace, search: Search, start: np.ndarray, has_maximum: bool) -> End:
        if not isinstance(objective, NestedQuadrature):
            return search(None)
        objective.use_rules(None)
        end, least = (*search(None)[:2], np.inf), self.nodes
        objective.use_rules(least)
        if self.is_fixed or not has_maximum:
            return search(end[0])
        for _ in range(2):  # the start's variances may be too large for any rule, though the maximum's are not
            self.nodes = list(least)
            end = self._refined(objective, lambda: objective.use_rules(self.nodes), search, end, _RULE_SUFFICES)
            if self.is_accurate:
                return end
            end = *search(end[0])[:2], np.inf
        return end


class _SurveySolver(Solver):
    def index_errors(self, estimate: Estimate, group: Group, weights: np.ndarray) -> np.ndarray:
        found = super().index_errors(estimate, group, weights)
        directions, change = through_beta(estimate)
        moves = np.reshape([estimate.effects_in(own, group) @ weights.T for own in directions], (-1, found[0].size))
        found[0] += variances_of(moves.T, change).reshape(found[0].shape)
        return found


def through_beta(estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """How all the effects follow each whitened coefficient, and the design's covariance of those less the model's."""
    form, objective = estimate.form, estimate.objective()
    sides = np.eye(form.p, form.gram.size, form.fixed_equations.start)
    solved = estimate.run(objective, lambda: objective.error_products(estimate.point, sides))
    of_model = solved[:, form.fixed_equations]
    return np.linalg.solve(of_model, solved), estimate.beta_covariance.standard - of_model


class SurveyLikelihood(GlmmLikelihood):
    """The engine has no sampling weights. It serves for starts, predictions and residuals."""

    survey: Survey
    solver = _SurveySolver()

    def __init__(self, engine: Engine[GlmRows], options: Fields, table: ParameterTable) -> None:
        self.survey, count = Survey(engine.form.design), options["quadrature"]
        if engine.form.groups and (count == 1 or options["method"] in ("laplace", "ep")):
            raise ValueError("with sampling weights the effects are integrated by quadrature; leave the method out")
        if options["method"] == "reml":
            raise ValueError("a pseudo-likelihood has no REML; with sampling weights leave the method out")
        if not engine.family.distribution.is_smooth:
            raise ValueError("design-based errors need a curvature, and Laplace errors have a corner; use 'student_t'")
        if sum(engine.form.widths) > MOST_LAYERS:
            raise ValueError(f"with sampling weights a row may have at most {MOST_LAYERS} random effects")
        super().__init__(engine, options, table)
        self.integration = _WeightedQuadrature(self, self._is_gaussian_given_beta)
        self._name_method()

    def new_objective(self, layout: Layout) -> Laplace:
        form, response = self.form, self.engine.response
        gram = form.paired_rows.cross_products(response.paired()[1], self.engine.own_relations())
        likelihood = response.observed.weighted_likelihood(self.survey.within)
        arguments = layout, gram, form.blocks, form.paired_rows, likelihood, self._start()
        return self.integration.objective(arguments, self._flat, self._effects, None)

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        point = super().restore(found, approximation)
        self.integration = _WeightedQuadrature(self, self._is_gaussian_given_beta)
        return point

    def _name_method(self) -> None:
        self.method, self.method_in_words = str(self.integration.method), "maximum pseudo-likelihood"
        if self.form.groups and not self._is_gaussian_given_beta:
            self.method_in_words += f" ({self.integration.in_words})"

    def reweighted(self, objective: MixedObjective) -> MixedObjective:
        return objective

    @cached_property
    def support(self) -> Support:  # type: ignore[override]
        survey, observed, X = self.survey, self.engine.response.observed, _model_matrix(self.form)
        precisions = observed.weights * observed.trials * np.ones(self.form.n)
        if survey.factors:  # a random effect keeps a large level from saying much more than a small one
            codes = survey.factors[0].codes
            precisions /= np.bincount(codes, precisions * survey.within)[codes] + 1e-300
        sizes, weights, clusters = (np.resize(x, len(X)) for x in (precisions**0.5, survey.whole, survey.clusters))
        return Support(X * sizes[:, None], self.form.fixed.to_user, weights, clusters)

    def information(self, estimate: Estimate) -> Information:
        return DesignInformation(estimate)

    def beta_covariance(self, estimate: Estimate) -> DenseCovariance:
        return DenseCovariance(self.form.fixed.to_user, estimate.information.covariance_of_fixed())


def _model_matrix(form: StandardForm) -> np.ndarray:
    return form.stacked_fixed(form.layers) if isinstance(form, StackedForm) else form.fixed.columns


class DesignInformation(Information):
    """The sandwich. `_triangle` is its root R, where R'R is the covariance of the coordinates and then of beta."""

    _triangle: np.ndarray

    def __init__(self, estimate: Estimate) -> None:
        likelihood = cast(SurveyLikelihood, estimate.likelihood)
        self._survey = likelihood.survey
        self._rows = likelihood.engine.response.observed.weighted_likelihood(self._survey.whole)
        super().__init__(estimate)
        self._root = self._triangle[: len(self._pairs), : len(self._pairs)].T
        del self._rows
        vars(self).pop("_X", None)

    @cached_property
    def _X(self) -> np.ndarray:
        return _model_matrix(self._estimate.form)

    def _split(self, point: np.ndarray) -> list[np.ndarray]:
        """The family's scalars, and beta."""
        return np.split(point, [self._estimate.table.n_packed, len(point) - self._estimate.form.p])[1:]

    def _of_clusters(self, objective: MixedObjective, point: np.ndarray) -> np.ndarray:
        """Their terms in the pseudo-log-likelihood. The objective is at the point."""
        scalars, beta = self._split(point)
        if isinstance(objective, NestedQuadrature):
            return self._survey.totals(self._rows.normalisers(scalars), objective.log_integrals())
        return self._survey.totals(self._rows.normalisers(scalars) + self._rows.by_row(self._X @ beta, scalars)[0])

    def _hessian(self, objective: MixedObjective) -> np.ndarray:
        free, n_clusters = np.flatnonzero(self._sizes).tolist(), self._survey.clusters.max() + 1
        count, self._pairs = len(free), []
        rows, by_others = np.empty((count, count + self._estimate.form.p)), np.empty((count, n_clusters))
        for row, scores, coordinate in zip(rows, by_others, free, strict=True):
            above, at_above = self._probe(objective, coordinate, STEP)
            scores[:] = self._of_clusters(objective, at_above.point) / (2 * STEP)
            below, at_below = self._probe(objective, coordinate, -STEP)
            scores -= self._of_clusters(objective, at_below.point) / (2 * STEP)
            row[:] = (below - above) / (2 * STEP)
            self._pairs.append((at_above, at_below))
        of_beta, by_beta = self._by_differences(objective) if self._estimate.form.groups else self._of_regression()
        hessian = np.block([[rows], [rows[:, count:].T, of_beta]])
        half = inverse_root((hessian + hessian.T) / 2)[0]
        scores = np.vstack([by_others, *by_beta])
        triangle = np.linalg.qr(self._survey.deviations(scores.T @ half @ half.T), mode="r")
        self._triangle = np.pad(triangle, [(0, len(half) - len(triangle)), (0, 0)])
        shared = rows[:, count:] @ inverse_root(of_beta)[0]
        return rows[:, :count] - shared @ shared.T

    def _by_differences(self, objective: MixedObjective) -> tuple[np.ndarray, Any]:
        """Beta's block of H, and each coefficient's scores by cluster."""
        estimate, p = self._estimate, self._estimate.form.p
        steps = np.minimum(_STEP_OF_BETA / np.abs(estimate.fixed_root.diagonal()), _LONGEST_STEP)
        hessian, scores = np.zeros((p, p)), np.zeros((p, self._survey.clusters.max() + 1))
        for j, sign in np.ndindex(p, 2):
            point, step = estimate.point.copy(), steps[j] * (-1) ** sign
            point[j - p] += step
            hessian[j] -= cast(Laplace, objective).gradient(point)[-p:] / (2 * step)
            scores[j] += self._of_clusters(objective, point) / (2 * step)
        return (hessian + hessian.T) / 2, scores

    def _of_regression(self) -> tuple[np.ndarray, Any]:
        """The same without random terms. A classical GLM has Fisher's information in H, as in R's `svyglm`."""
        estimate, X, survey = self._estimate, self._X, self._survey
        (scalars, beta), observed = self._split(estimate.point), estimate.engine.response.observed
        _, scores, weights = self._rows.by_row(X @ beta, scalars)
        if (family := observed.family).is_exponential and not observed.further and family.name in _CLASSICAL:
            unit = estimate.form.unit
            at = family.at(unit * (observed.offset + X @ beta), estimate.extras, observed.trials)
            slopes = unit * at.link.slope(at.eta) * (observed.trials if family.distribution.has_trials else 1)
            weights = survey.whole * observed.weights * slopes**2 / (family.distribution.variance(at) + 1e-300)
        by_row = (X.T * scores).reshape(len(beta), len(X) // estimate.form.n, estimate.form.n).sum(axis=1)
        return X.T * weights @ X, list(map(survey.totals, by_row))

    def _add_coefficients(self, objective: MixedObjective, places: np.ndarray) -> None:
        """Only Satterthwaite's degrees of freedom would need them."""

    def parts_of_dense(self) -> tuple[np.ndarray, np.ndarray]:
        moves, rest = np.split(self._triangle[:, len(self._pairs) :], [len(self._pairs)])
        return rest.T @ rest, moves.T
