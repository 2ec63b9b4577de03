"""Maximum likelihood for a generalised linear mixed model (GLMM)."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._checks import as_choice
from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore.mixed.engines.discrete import DiscreteEngine
from hbcore.mixed.families import Family
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.integration import METHODS, Integration, nesting
from hbcore.mixed.fitting.restarts import End, climb, maximise
from hbcore.mixed.parameters.table import ParameterTable

_ROW_COST = 100  # nanoseconds a row for one evaluation
_GAIN_IN_STAGES = 1e-9  # for a climb that takes over from another


def read_request(family: Family, method: str | None, quadrature: int | None) -> tuple[str | None, int | None]:
    method = as_choice(f"the method of a {family.name} model", method or "ml", ["ml", *METHODS])
    implied = None if quadrature is None else "laplace" if quadrature == 1 else "quadrature"
    if implied and method not in ("ml", implied):
        raise ValueError(f"quadrature={quadrature} asks for the method {implied!r}, not {method!r}; give only one")
    return implied or (None if method == "ml" else method), quadrature


class DiscreteEstimate(Estimate):
    """`asked` and `asked_nodes` are the user's method and rule, or None where the fit chooses."""

    engine: DiscreteEngine
    has_fixed_in_point = True

    def __init__(
        self, engine: DiscreteEngine, asked: str | None, asked_nodes: int | None, table: ParameterTable | None = None
    ) -> None:
        form, self.asked, self.asked_nodes, self.table = engine.form, asked, asked_nodes, table or engine.parameters()
        nodes = None if asked_nodes is None else [asked_nodes] * sum(form.widths)
        self.integration = Integration(form, asked, nodes, is_fixed=asked_nodes is not None)
        super().__init__(engine, 5 * form.layout.cost + (_ROW_COST + form.p**2) * form.n)
        if not math.isfinite(self.loglik):
            raise ValueError(f"the likelihood could not be evaluated; {engine.separation() or 'check the offset'}")
        self.method = str(self.integration.method)
        self.method_in_words = "maximum likelihood" + f" ({self.integration.in_words})" * bool(form.groups)

    def _start(self) -> np.ndarray:
        engine, dispersions = self.engine, self.engine.outcomes.has_dispersion
        covariances = [0.25 * np.eye(k)[np.tri(k, dtype=bool)] for k in self.form.widths]
        return np.concatenate([*covariances, [0.3] * dispersions, engine.regression.coefficients])

    def objective(self) -> Laplace:
        engine, form, start = self.engine, self.form, self._start()
        gram = form.rows.cross_products(engine.regression.weights, form.gram.relations)
        arguments = form.layout, gram, form.blocks, form.rows, engine.outcomes, start
        return self.integration.objective(arguments, vars(self).get("point"))

    def search(self, objective: MixedObjective, tolerance: float) -> End:
        assert isinstance(objective, Laplace)

        def climb_from(start: np.ndarray | None) -> End:
            if self.given:
                return objective.maximise(max(tolerance, _GAIN_IN_STAGES), start)
            if start is None:
                return maximise(self.table, objective, tolerance, self._cost)
            return climb(self.table, objective, max(tolerance, _GAIN_IN_STAGES), start)

        return self.integration.maximise(objective, climb_from, self._start(), has_maximum=not self._no_maximum())

    def refit(self, y: np.ndarray) -> Estimate:
        engine = DiscreteEngine(self.form, self.engine.family, y)
        return DiscreteEstimate(engine, self.asked, self.asked_nodes, self.table)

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
        return {
            "dispersion": value
            if "dispersion" in self.table.held or value * self.engine.regression.weights.sum() > 1e-7
            else 0.0
        }

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        return {name: value and float(point[self._first_fixed - 1]) for name, value in self.extras.items()}

    def other_steps(self) -> dict[int, float]:
        dispersion = self.extras.get("dispersion")
        return {self._first_fixed - 1: dispersion} if dispersion else {}

    def _no_maximum(self) -> str | None:
        """Why the likelihood rises for ever, if it does."""
        if separation := self.engine.separation():
            return f"there is {separation}, so its estimate is infinite; remove it, or use sample()"
        name = self.engine.pure_factor
        if name and any(
            row.is_sd and not row.is_held and row.name.startswith(f"sd_{name}[") for row in self.table.rows
        ):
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
                e if ways([e]) <= {(method, None)} else DiscreteEstimate(e.engine, method, None, e.table)
                for e in estimates
            ]
    return estimates
