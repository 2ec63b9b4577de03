"""The likelihood of a generalised linear mixed model (GLMM)."""

from typing import Self

import numpy as np
from scipy.linalg import lapack

from hbcore._checks import as_choice, as_integer, listing
from hbcore._native.fitting.expectation_propagation import ExpectationPropagation
from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.nested_quadrature import NestedQuadrature
from hbcore._native.mme.layout import Layout
from hbcore.families.family import CATEGORIES, NORMAL_MIXTURES
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.glmm import GlmRows, from_point
from hbcore.mixed.engines.regression import moving_columns
from hbcore.mixed.families import Family
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.fixed_information import regular_covariance
from hbcore.mixed.fitting.integration import METHODS, MOST_NODES, Integration, has_ep, has_one_random_predictor, nesting
from hbcore.mixed.fitting.likelihood import Fields, MarginalLikelihood, has_many_coefficients
from hbcore.mixed.fitting.restarts import End, local_maximum, maximise
from hbcore.mixed.fitting.restriction import restriction_at
from hbcore.mixed.fitting.working import working_start
from hbcore.mixed.form.contrasts import BetaCovariance, DenseCovariance
from hbcore.mixed.form.predictors import DISPERSION, MEAN, predictor_of
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.survey import has_survey
from hbcore.mixed.parameters.table import ParameterTable, triangle

_ROW_COST = 100  # nanoseconds a row for one evaluation
_RUNAWAY = "the variances are too large to integrate over, and may be infinite; use sample()"
_FLAT = 0.01  # the reciprocal of a standard error, for a whitened column on the scale of a link
_FIRST_VARIANCE = 0.25
_GAIN_IN_STAGES = 1e-9  # for a search that takes over from another
_MOST_FREEZES, _GAIN_OF_FREEZE = 20, 1e-5  # at which new weights move the maximum by 0.005 standard errors


def read_request(family: Family, method: str | None, quadrature: int | None) -> tuple[str | None, int | None]:
    """The way of integration that is asked for, if any, and its nodes."""
    method = as_choice(f"the method of a {family.name} model", method or "ml", ["ml", "reml", *METHODS])
    method = "ml" if method == "reml" else method
    implied = None if quadrature is None else "laplace" if quadrature == 1 else "quadrature"
    if implied and method not in ("ml", implied):
        raise ValueError(f"quadrature={quadrature} asks for the method {implied!r}, not {method!r}; give only one")
    return implied or (None if method == "ml" else method), quadrature


class GlmmLikelihood(MarginalLikelihood):
    """A point is the terms' covariances, the family's scalars, and the dense part of the whitened beta."""

    engine: Engine[GlmRows]
    has_fixed_in_point = True
    merges = True  # replicates, which then share a site of expectation propagation

    def __init__(self, engine: Engine[GlmRows], options: Fields, table: ParameterTable) -> None:
        super().__init__(engine, options, table)
        form, (method, count) = engine.form, read_request(engine.family, options["method"], options["quadrature"])
        if not engine.family.distribution.is_smooth:
            raise ValueError(
                "fit() integrates by the likelihood's curvature, and Laplace errors have a corner instead; with "
                "dispersion= use sample(), or family='student_t'"
            )
        method = method or ("laplace" if self._is_gaussian_given_beta else None)
        nodes = None if count is None else [count] * sum(form.widths)
        self.integration = Integration(form, method, nodes, is_fixed=count is not None)
        self.cost = 5 * form.layout.cost + (_ROW_COST + form.n_dense**2) * form.paired_rows.n
        self._flat = (
            engine.response.start()[-form.p :][: form.p - form.n_dense] if form.flat else np.empty(0)
        )  # at first
        self._effects = np.zeros(form.gram.size)
        self.is_restricted = self.asks_for_reml(options)
        self._frozen: list[np.ndarray] = []  # the point and the effects at which REML takes its weights

    def asks_for_reml(self, options: Fields) -> bool:
        """It is the default where the mean's coefficients are so many that they bias the family's parameters."""
        form, family, method = self.form, self.engine.family, options["method"]
        has_scalar = family.distribution.has_dispersion and family.dispersion_name not in self.table.held
        obstacles = {
            "a dispersion or a zero inflation": family.name in CATEGORIES
            or not (family.distribution.has_dispersion or family.is_inflated),
            "normal errors if it has dispersion=": family.name in NORMAL_MIXTURES[1:],
            "random terms in the mean alone": not has_one_random_predictor(form),
        }
        if need := next((name for name, is_met in obstacles.items() if is_met), None):
            if method == "reml":
                raise ValueError(f"REML of a {family.name} model needs {need}; leave the method out")
            return False
        if method or options["quadrature"] or has_survey(form.design):
            return method == "reml"
        return has_many_coefficients(form) and (form.p > form.of_mean.p if form.predictors else has_scalar)

    @property
    def _is_gaussian_given_beta(self) -> bool:
        """If so, Laplace's approximation is exact."""
        family = self.engine.family
        is_normal = family.name == "gaussian" and family.is_linear and not family.is_censored and not self.engine.tails
        return is_normal and has_one_random_predictor(self.form)

    def _name_method(self) -> None:
        self.method = "reml" if self.is_restricted else str(self.integration.method)
        words = "REML" if self.is_restricted else "maximum likelihood"
        self.method_in_words = words + f" ({self.integration.in_words})" * bool(self.form.groups)

    def _start(self) -> np.ndarray:
        variance = _FIRST_VARIANCE
        if not self.engine.family.is_count:  # the weights of the fit without effects then show the whole variance
            variance = min(variance, 0.2 / (self.engine.response.regression.weights.mean() * sum(self.form.widths) + 1))
        covariances = [variance * np.eye(k)[triangle(k)] for k in self.form.widths]
        start, n_scalars = self.engine.response.start(), len(self.table.places)
        if self.form.groups and not self.engine.family.is_count and DISPERSION in self.table.places:
            # The effects will take their share, and a Newton step from far above a variance overshoots zero.
            start[0] *= 0.5 if self.engine.family.distribution.is_additive else 0.25
        return np.concatenate(
            [*covariances, self.table.first_hyperparameters, start[:n_scalars], start[n_scalars + len(self._flat) :]]
        )

    def new_objective(self, layout: Layout) -> Laplace:
        form, merged = self.form, self.engine.response.replicates if self.merges else None
        rows = merged.rows_of(form.paired_rows) if merged else form.paired_rows
        likelihood, weights = self.engine.response.paired(merged)
        gram, start = rows.cross_products(weights, self.engine.own_relations()), self._start()
        if "point" not in vars(self) and not self._no_maximum():
            start, self._effects = working_start(self, start) or (start, self._effects)
        arguments = layout, gram, form.blocks, rows, likelihood, start
        objective = self.integration.objective(arguments, self._flat, self._effects, vars(self).get("point"))
        if self._frozen:
            objective.restrict(restriction_at(self, layout, *self._frozen))
        return objective

    def _freeze(self, objective: Laplace, tolerance: float) -> None:
        """Give the objective its restriction, frozen at the maximum of the two together."""
        point, _, gain = objective.maximise(np.inf, self._start())
        for _ in range(_MOST_FREEZES):
            if not np.isfinite(gain):
                break
            effects = objective.state()[0]
            effects[self.form.fixed_equations][len(self._flat) :] = point[len(point) - self.form.n_dense :]
            self._frozen, before = [point, effects], point
            objective.restrict(restriction_at(self, self.form.layout, *self._frozen))
            point, _, gain = objective.maximise(tolerance, point)
            if np.allclose(point, before, 1e-9, 1e-12):
                break

    def state(self, objective: MixedObjective) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        found = objective.state()
        self._effects, self._flat = found[0], found[0][self.form.flat_equations]
        return found

    def search(self, objective: MixedObjective, tolerance: float, start: np.ndarray | None = None) -> End:
        assert isinstance(objective, Laplace)

        def search_from(start: np.ndarray | None) -> End:
            if self.table.holds_all:
                return objective.maximise(max(tolerance, _GAIN_IN_STAGES), start)
            if start is None:
                return maximise(self.table, objective, tolerance, self.cost)
            return local_maximum(self.table, objective, max(tolerance, _GAIN_IN_STAGES), start)

        if start is not None:
            return search_from(start)
        if self.is_restricted:
            if isinstance(objective, ExpectationPropagation):
                objective.is_laplace = True
            self._freeze(objective, max(tolerance, _GAIN_OF_FREEZE))
        end = self.integration.maximise(objective, search_from, self._start(), has_maximum=not self._no_maximum())
        self._name_method()
        return end

    def with_response(self, y: np.ndarray) -> Self:
        return type(self)(
            Engine(type(self.engine.response)(self.form, self.engine.family, y)), self.options, self.table
        )

    def failure(self) -> str:
        return f"{super().failure()}; {self._no_maximum() or _RUNAWAY}"

    @property
    def _first_fixed(self) -> int:
        return len(self.point) - self.form.n_dense

    def standard_beta(self, solution: np.ndarray) -> np.ndarray:
        return np.r_[solution[self.form.flat_equations], self.point[self._first_fixed :]]

    def beta_covariance(self, estimate: Estimate) -> BetaCovariance:
        """From the whole Hessian, which allows for the error in the variances and in the family's parameters."""
        if self.form.p and (self.form.groups or (estimate.extras and not estimate.given)) and not estimate.fault():
            if self.form.flat:
                from hbcore.mixed.fitting.sparse_covariance import with_observed_information

                return with_observed_information(super().beta_covariance(estimate), estimate.information)
            whitened = regular_covariance(estimate)
            whitened = estimate.information.covariance_of_fixed() if whitened is None else whitened
            if np.isfinite(whitened).all():
                return DenseCovariance(self.form.fixed.to_user, whitened)
        return super().beta_covariance(estimate)

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        """A count's dispersion whose estimate is negligible stays at zero."""
        family, places, held = self.engine.family, self.table.places, self.table.held
        gaps = ordinal.gap_names if (ordinal := self.engine.response.ordinal) else []
        found = {name: float(point[places[name]]) for name in gaps}
        if (name := family.dispersion_name) in places:
            is_zero = family.is_count and name not in held
            is_zero &= self.point[places[name]] * self.engine.response.regression.weights.sum() <= 1e-7
            found[name] = 0.0 if is_zero else float(point[places[name]])
        return found | {
            each.name: held.get(each.name, from_point(each, point[places[each.name]])) for each in family.shapes
        }

    def other_steps(self) -> dict[int, float]:
        places, extras = self.table.places, self.extras_at(self.point)
        return {places[name]: self.point[places[name]] for name in extras if extras[name] or name != DISPERSION}

    def reweighted(self, objective: MixedObjective) -> MixedObjective:
        if not (isinstance(objective, NestedQuadrature) and self.engine.family.distribution.has_dispersion):
            return objective
        other = self.objective()
        assert isinstance(other, NestedQuadrature)
        other.use_rules(None)
        other.is_laplace = bool(self.form.predictors)
        return other

    def approximation(self) -> Fields:
        integration = self.integration
        correction = {} if integration.correction is None else {"correction": integration.correction}
        frozen = {"frozen": list(self._frozen), "integration": integration.method} if self.is_restricted else {}
        found = {"nodes": list(integration.nodes), "is_accurate": integration.is_accurate, "merges": self.merges}
        return found | correction | frozen

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        form, self.is_restricted = self.form, found["method"] == "reml"
        method = as_choice("method", approximation["integration"] if self.is_restricted else found["method"], METHODS)
        self._frozen = [np.array(each, float) for each in approximation["frozen"]] if self.is_restricted else []
        if self._frozen and [each.shape for each in self._frozen] != [self._start().shape, (form.gram.size,)]:
            raise ValueError("the weights of REML do not suit the model")
        nodes = [as_integer("nodes", count, minimum=1, maximum=MOST_NODES) for count in approximation["nodes"]]
        if method == "quadrature" and len(nodes) != sum(form.widths):
            raise ValueError("the rule of quadrature does not suit the model")
        self.integration = Integration(form, method, nodes, is_fixed=True)
        self.integration.is_accurate = bool(approximation["is_accurate"])
        self.merges = bool(approximation.get("merges"))
        if "correction" in approximation:
            self.integration.correction = np.array(approximation["correction"], float)
        self._name_method()
        scalars = self.scalars_in_point(found["parameters"])
        self._flat, dense = np.split(form.from_user(found["beta"]), [form.p - form.n_dense])
        return np.r_[self.packed(found["cov_root"], 1.0), scalars, dense]

    def _no_maximum(self) -> str | None:
        """Why the likelihood rises for ever, if it does."""
        if separation := self.engine.response.separation():
            return f"there is {separation}, so its estimate is infinite; remove it, or use sample()"
        name = self.engine.response.pure_factor
        if name and any(
            row.is_sd and not row.is_held and row.name.startswith(f"sd_{name}[") for row in self.table.rows
        ):
            return (
                f"{self.form.design.response_name} is constant within every level of {name}, so that variance is "
                "infinite; keep one row for each level, and remove the term"
            )
        return None

    def _unbounded(self, estimate: Estimate) -> list[str]:
        """The coefficients along which the likelihood has become flat, as it does when they run off to infinity."""
        root, least = np.tril(estimate.fixed_root), _FLAT * self.form.mean_weight**0.5
        if len(root) and root.diagonal().all() and np.abs(lapack.dtrtri(root, True)[0]).sum() * least < 1:
            return []  # no singular value is so small
        _, sizes, axes = np.linalg.svd(root)
        flat = np.pad(axes[sizes < least], [(0, 0), (len(self._flat), 0)])
        moving = {name for direction in flat for name in moving_columns(self.form, direction)}
        return [name for name in self.form.fixed_names if name in moving]

    def _at_edge(self, estimate: Estimate) -> str | None:
        """Whether a mean or Tweedie's power has reached a bound, where the likelihood has no ordinary maximum."""
        family, form = self.engine.family, self.form
        if family.name == "tweedie" and "power" not in self.table.held and estimate.extras["power"] < 1.001:
            return "the power falls to 1, as it does for multiples of one number; use a family for counts"
        lower, upper = np.divide(family.link_function.domain, form.unit)
        if np.isinf([lower, upper]).all():
            return None
        mean, beta = form.of_mean, self.standard_beta(estimate.solution)
        eta = self.engine.response.observed.offset + mean.fixed.predict(beta[: mean.p])
        for group in form.groups:
            if (factor := group.factor).basis is None and not isinstance(factor, RelatedFactor):
                Z = factor.Z * [predictor_of(column) == MEAN for column in factor.columns]
                eta += (Z * estimate.effects(group)[factor.codes]).sum(axis=1) / form.unit
        if count := np.count_nonzero((eta < lower + 1e-6) | (eta > upper - 1e-6)):
            return (
                f"the {family.link} link puts the mean of {count:,} rows at the edge of its range; use the default "
                "link, or sample()"
            )
        return None

    def fault(self, estimate: Estimate) -> str | None:
        if reason := self._no_maximum():
            return reason
        if reason := self._at_edge(estimate):
            return reason
        if self.form.predictors and (names := self._unbounded(estimate)):
            return (
                f"the data do not bound {listing(names)}, as when some rows need no dispersion or extra zeros, or have "
                "only zeros; simplify that formula, or use sample()"
            )
        if not self.integration.is_accurate:
            return _RUNAWAY
        return super().fault(estimate)


def by_one_method(estimates: list[Estimate]) -> list[Estimate]:
    """The estimates of GLMMs, made again where their log-likelihoods are not approximated alike."""

    def ways(estimates: list[Estimate]) -> set[tuple[str, int | None]]:
        """Without random terms every method is exact."""
        return {
            (e.method, e.likelihood.options["quadrature"] if e.method == "quadrature" else None)
            for e in estimates
            if e.form.groups
        }

    def again(estimate: Estimate, method: str) -> Estimate:
        return Estimate(estimate.likelihood.with_options({"method": method, "quadrature": None}))

    if any(e.method == "reml" for e in estimates):  # all are, and each is integrated accurately
        return estimates
    are_nested = all(
        nesting(e.form) and (e.method == "quadrature" or not e.engine.tails) for e in estimates if e.form.groups
    )
    have_ep = all(has_ep(e.form) and not (e.engine.tails and e.form.predictors) for e in estimates)
    for method in ["quadrature"] * are_nested + ["ep"] * have_ep + ["laplace"]:
        if len(ways(estimates)) > 1:
            estimates = [e if ways([e]) <= {(method, None)} else again(e, method) for e in estimates]
    return estimates
