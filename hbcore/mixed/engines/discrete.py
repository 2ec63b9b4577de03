"""Models of binary and count outcomes: Laplace and quadrature estimates, and the exact sampler."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import cho_solve

from hbcore._checks import as_choice, listing
from hbcore._native.discrete_sampler import DiscreteSampler
from hbcore._native.laplace import Laplace
from hbcore._native.mixed_sampler import Setup
from hbcore._native.quadrature import Quadrature
from hbcore._native.rng import Stream
from hbcore._native.terms import MixedObjective
from hbcore._runtime import single_blas_thread, warn
from hbcore.distributions import HalfCauchy
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.estimate import CONVERGED_GAIN, Estimate
from hbcore.mixed.engines.given import Given
from hbcore.mixed.engines.regression import Regression
from hbcore.mixed.families import Counts, Family
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.priors.link_scale import link_prior
from hbcore.mixed.priors.stated import Scalar, Units

_ROW_COST = 100  # nanoseconds a row for one evaluation
_MOST_PROBED = 30  # fixed effects whose errors come from the whole Hessian, at two evaluations each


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

    def estimate(self, method: str | None, quadrature: int) -> Estimate:
        as_choice(f"the method of a {self.family.name} model", method or "ml", ["ml", "laplace"])
        if quadrature > 1 and any(isinstance(group.factor, RelatedFactor) for group in self.form.groups):
            raise ValueError("quadrature needs independent levels; with relations, leave it out or use sample()")
        return DiscreteEstimate(self, quadrature)

    def estimate_given(self, method: str | None, stated: Mapping[str, Any]) -> Estimate:
        as_choice(f"the method of a {self.family.name} model", method or "ml", ["ml", "laplace"])
        return DiscreteEstimate(
            self, 1, Given(self.form, stated, "dispersion" if self.outcomes.has_dispersion else None)
        )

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
    engine: DiscreteEngine

    def __init__(self, engine: DiscreteEngine, n_nodes: int, given: Given | None = None) -> None:
        form, self._n_nodes, self.given = engine.form, n_nodes, given
        self.method = "laplace" if n_nodes == 1 else "quadrature"
        approximation = "Laplace" if n_nodes == 1 else f"adaptive quadrature, {n_nodes} nodes"
        self.method_in_words = f"maximum likelihood ({approximation})" if form.groups else "maximum likelihood"
        super().__init__(engine, 5 * form.layout.cost + (_ROW_COST + form.p**2) * form.n)
        if not math.isfinite(self.loglik):
            raise ValueError(f"the likelihood could not be evaluated; {engine.separation() or 'check the offset'}")

    def objective(self) -> Laplace:
        engine, form = self.engine, self.form
        covariances = [0.25 * np.eye(k)[np.tri(k, dtype=bool)] for k in form.widths]
        start = np.concatenate([*covariances, [0.3] * engine.outcomes.has_dispersion, engine.regression.coefficients])
        gram = form.rows.cross_products(engine.regression.weights, form.gram.relations)
        arguments = form.layout, gram, form.blocks, form.rows, engine.outcomes, start
        return Laplace(*arguments) if self._n_nodes == 1 else Quadrature(self._n_nodes, *arguments)

    def settle(self, objective: MixedObjective) -> tuple[np.ndarray, float, float]:
        """Newton's steps in the fixed effects alone, each halved until it gains."""
        assert self.given is not None
        held = np.r_[self.given.point(1.0), [self.given.scalar] * self.engine.outcomes.has_dispersion]
        point, gain = np.r_[held, self.engine.regression.coefficients], 0.0
        for _ in range(100 if self.form.p else 0):
            value, gradient = objective.evaluate(point)
            if not math.isfinite(value):
                break
            root = np.tril(objective.state()[1])
            step = np.r_[np.zeros(len(held)), cho_solve((root, True), gradient[len(held) :])]
            if (gain := step @ gradient / 2) < 1e-6 * CONVERGED_GAIN:
                break
            while step @ gradient > CONVERGED_GAIN and not objective.settle(point + step) > value:
                step /= 2
            point += step
        return point, objective.settle(point), gain

    def refit(self, y: np.ndarray) -> Estimate:
        return DiscreteEstimate(DiscreteEngine(self.form, self.engine.family, y), self._n_nodes, self.given)

    @property
    def _first_fixed(self) -> int:
        return len(self.point) - self.form.p

    @cached_property
    def beta(self) -> np.ndarray:
        return self.form.fixed.to_user @ self.point[self._first_fixed :]

    @cached_property
    def beta_covariance(self) -> np.ndarray:
        """From the whole Hessian, which allows for the error in the variances, where that is affordable."""
        p, to_user = self.form.p, self.form.fixed.to_user
        if 0 < p <= _MOST_PROBED and not self.fault():
            covariance = to_user @ self.information.covariance_of_others()[-p:, -p:] @ to_user.T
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
        steps = {self._first_fixed - 1: dispersion} if dispersion else {}
        if self.form.p <= _MOST_PROBED:
            steps |= {self._first_fixed + a: 1.0 for a in range(self.form.p)}
        return steps

    def fault(self) -> str | None:
        if separation := self.engine.separation():
            return f"there is {separation}, so its estimate is infinite; remove it, or use sample()"
        return super().fault()
