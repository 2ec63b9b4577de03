"""Models of binary and count outcomes: maximum likelihood, and the exact sampler."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._checks import as_choice, listing
from hbcore._native.base.rng import Stream
from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.moves.discrete_sampler import DiscreteSampler
from hbcore._native.moves.mixed_sampler import Setup
from hbcore._runtime import single_blas_thread, warn
from hbcore.distributions import HalfCauchy
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.estimate import Estimate
from hbcore.mixed.engines.given import Given
from hbcore.mixed.engines.integration import METHODS, Integration, nesting
from hbcore.mixed.engines.regression import Regression
from hbcore.mixed.engines.restarts import End, climb, maximise
from hbcore.mixed.families import Counts, Family
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.priors.link_scale import link_prior
from hbcore.mixed.priors.stated import Scalar, Units

_ROW_COST = 100  # nanoseconds a row for one evaluation
_GAIN_IN_STAGES = 1e-9  # for a climb that takes over from another


class DiscreteEngine(Engine):
    def __init__(self, form: StandardForm, family: Family, y: np.ndarray) -> None:
        self.form, self.family, self.counts = form, family, Counts(family, form.design, y)
        self.outcomes = self.counts.outcomes()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.form, self.family, self.counts.y)

    @property
    def title(self) -> str:
        return (
            f"{self.family.name.replace('_', ' ')} {'mixed ' * bool(self.form.groups)}model ({self.family.link} link)"
        )

    def notes(self) -> list[str]:
        design = self.form.design
        return (
            [] if design.response_labels is None else [f"Success: {design.response_name} = {design.response_labels[1]}"]
        )

    @cached_property
    def regression(self) -> Regression:
        with single_blas_thread():
            return Regression(self.form, self.counts, self.outcomes)

    def separation(self) -> str | None:
        if not (names := self.regression.separating):
            return None
        return f"separation: {listing(names)} can predict {self.form.design.response_name} perfectly in some rows"

    @cached_property
    def pure_factor(self) -> str | None:
        """The name of a factor whose every level has only successes or only failures, some of them more than one."""
        counts = self.counts
        for group in self.form.groups if self.family.name == "binomial" else []:
            factor = group.factor
            if "Intercept" in factor.columns:
                events, trials = np.bincount(factor.codes, counts.events), np.bincount(factor.codes, counts.trials)
                if trials.max() > 1 and ((events == 0) | (events == trials)).all():
                    return factor.name
        return None

    def estimate(self, method: str | None, quadrature: int | None) -> Estimate:
        return DiscreteEstimate(self, *self._request(method, quadrature))

    def estimate_given(self, method: str | None, quadrature: int | None, stated: Mapping[str, Any]) -> Estimate:
        given = Given(self.form, stated, "dispersion" if self.outcomes.has_dispersion else None)
        return DiscreteEstimate(self, *self._request(method, quadrature), given)

    def _request(self, method: str | None, quadrature: int | None) -> tuple[str | None, int | None]:
        method = as_choice(f"the method of a {self.family.name} model", method or "ml", ["ml", *METHODS])
        implied = None if quadrature is None else "laplace" if quadrature == 1 else "quadrature"
        if implied and method not in ("ml", implied):
            raise ValueError(f"quadrature={quadrature} asks for the method {implied!r}, not {method!r}; give only one")
        return implied or (None if method == "ml" else method), quadrature

    def units(self) -> Units:
        centre = self.counts.overall_predictor() if self.form.constant is not None else 0.0
        scalar = Scalar("dispersion", HalfCauchy(1.0), 1.0, 0.3) if self.outcomes.has_dispersion else None
        origin, constant = np.zeros(self.form.p), self.form.constant
        estimate = None if self.separation() else self.regression.coefficients
        width, mean_width, separated = link_prior(
            self.form, self.counts, origin if constant is None else centre * constant, estimate
        )
        return Units(centre, 1.0, width, origin, 1.0, scalar, mean_width=mean_width, separated=separated)

    def before_sampling(self) -> None:
        if separation := self.separation():
            warn(f"There is {separation}, so the size of that effect comes from its prior.")

    def sampler(self, setup: Setup, stream: Stream) -> DiscreteSampler:
        return DiscreteSampler(setup, self.form.rows, self.outcomes, self.counts.own_predictors(), stream)


class DiscreteEstimate(Estimate):
    """`asked` and `asked_nodes` are the user's method and rule, or None where the fit chooses."""

    engine: DiscreteEngine
    has_fixed_in_point = True

    def __init__(
        self, engine: DiscreteEngine, asked: str | None, asked_nodes: int | None, given: Given | None = None
    ) -> None:
        form, self.asked, self.asked_nodes, self.given = engine.form, asked, asked_nodes, given
        nodes = None if asked_nodes is None else [asked_nodes] * sum(form.widths)
        self.integration = Integration(form, asked, nodes, is_fixed=asked_nodes is not None)
        super().__init__(engine, 5 * form.layout.cost + (_ROW_COST + form.p**2) * form.n)
        if not math.isfinite(self.loglik):
            raise ValueError(f"the likelihood could not be evaluated; {engine.separation() or 'check the offset'}")
        self.method = str(self.integration.method)
        self.method_in_words = "maximum likelihood" + f" ({self.integration.in_words})" * bool(form.groups)

    def _start(self) -> np.ndarray:
        engine, dispersions = self.engine, self.engine.outcomes.has_dispersion
        if self.given:
            return np.r_[self.given.point(1.0), [self.given.scalar] * dispersions, engine.regression.coefficients]
        covariances = [0.25 * np.eye(k)[np.tri(k, dtype=bool)] for k in self.form.widths]
        return np.concatenate([*covariances, [0.3] * dispersions, engine.regression.coefficients])

    def objective(self) -> Laplace:
        engine, form, start = self.engine, self.form, self._start()
        gram = form.rows.cross_products(engine.regression.weights, form.gram.relations)
        arguments = form.layout, gram, form.blocks, form.rows, engine.outcomes, start
        objective = self.integration.objective(arguments, vars(self).get("point"))
        objective.n_held = len(start) - form.p if self.given else 0
        return objective

    def search(self, objective: MixedObjective, tolerance: float) -> End:
        assert isinstance(objective, Laplace)

        def climb_from(start: np.ndarray | None) -> End:
            if self.given:
                return objective.maximise(max(tolerance, _GAIN_IN_STAGES), start)
            if start is None:
                return maximise(self.form, objective, tolerance, self._cost)
            return climb(self.form, objective, max(tolerance, _GAIN_IN_STAGES), start)

        return self.integration.maximise(objective, climb_from, self._start(), has_maximum=not self._no_maximum())

    def refit(self, y: np.ndarray) -> Estimate:
        engine = DiscreteEngine(self.form, self.engine.family, y)
        return DiscreteEstimate(engine, self.asked, self.asked_nodes, self.given)

    @property
    def _first_fixed(self) -> int:
        return len(self.point) - self.form.p

    @cached_property
    def beta(self) -> np.ndarray:
        return self.form.fixed.to_user @ self.point[self._first_fixed :]

    @cached_property
    def beta_covariance(self) -> np.ndarray:
        """From the whole Hessian, which allows for the error in the variances."""
        if self.form.p and self.form.groups and not self.fault():
            to_user = self.form.fixed.to_user
            covariance = to_user @ self.information.covariance_of_fixed() @ to_user.T
            if np.isfinite(covariance).all():
                return covariance
        return self.fixed_covariance(self.fixed_root)

    @property
    def extras(self) -> dict[str, float]:
        if not self.engine.outcomes.has_dispersion:
            return {}
        value = float(self.point[self._first_fixed - 1])
        return {"dispersion": value if value * self.engine.regression.weights.sum() > 1e-7 else 0.0}

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        return {name: value and float(point[self._first_fixed - 1]) for name, value in self.extras.items()}

    def other_steps(self) -> dict[int, float]:
        dispersion = 0 if self.given else self.extras.get("dispersion")
        return {self._first_fixed - 1: dispersion} if dispersion else {}

    def _no_maximum(self) -> str | None:
        """Why the likelihood rises for ever, if it does."""
        if separation := self.engine.separation():
            return f"there is {separation}, so its estimate is infinite; remove it, or use sample()"
        if not self.given and (name := self.engine.pure_factor):
            return (
                f"{self.form.design.response_name} is constant within every level of {name}, so that variance is "
                "infinite; keep one row for each level, and remove the term"
            )
        return None

    def fault(self) -> str | None:
        if reason := self._no_maximum():
            return reason
        if not self.integration.is_accurate:
            return "the variances are too large to integrate over, and may be infinite; use sample()"
        return super().fault()


def by_one_method(estimates: list[Any]) -> list[Estimate]:
    """The estimates of GLMMs, made again where their log-likelihoods are not approximated alike."""

    def ways(estimates: list[DiscreteEstimate]) -> set[tuple[str, int | None]]:
        """Without random terms every method is exact."""
        return {(e.method, e.asked_nodes if e.method == "quadrature" else None) for e in estimates if e.form.groups}

    are_nested = all(nesting(estimate.form) for estimate in estimates if estimate.form.groups)
    for method in ["quadrature"] * are_nested + ["ep", "laplace"]:
        if len(ways(estimates)) > 1:
            estimates = [
                e if ways([e]) <= {(method, None)} else DiscreteEstimate(e.engine, method, None, e.given)
                for e in estimates
            ]
    return estimates
