"""REML and ML estimates of a model with normal errors."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._checks import as_choice
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.reml import Likelihood
from hbcore.mixed.engines.gaussian import GaussianEngine
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.parameters.table import ParameterTable


def is_restricted(method: str | None, quadrature: int | None) -> bool:
    if quadrature not in (None, 1):
        raise ValueError("quadrature is for binary and count families; a Gaussian likelihood is exact without it")
    return as_choice("method", method or "reml", ["reml", "ml"]) == "reml"


class GaussianEstimate(Estimate):
    """`variance` is that of a residual of mean weight."""

    engine: GaussianEngine

    def __init__(self, engine: GaussianEngine, restricted: bool, table: ParameterTable | None = None) -> None:
        form, self.scale, self.restricted = engine.form, engine.response.scale, restricted
        self.table = table = table or engine.parameters()
        self.profiled = engine.has_sigma and not table.fixes_scale
        if "sigma" in table.held:
            self.scale = table.held["sigma"] / math.sqrt(form.mean_weight)
        self.method, self.method_in_words = ("reml", "REML") if restricted else ("ml", "maximum likelihood")
        super().__init__(engine, form.layout.cost)
        if table.fixes_scale and not math.isfinite(self.loglik):
            raise ValueError(
                "the equations are singular at the given variances; is sigma far too small beside the rest?"
            )
        if not math.isfinite(self.loglik):
            raise ValueError(
                f"the random effects reproduce {form.design.response_name} exactly, so the residual variance is zero "
                "and the likelihood has no maximum; keep one row for each group"
            )
        self.loglik += self.loglik_constant

    @property
    def loglik_constant(self) -> float:
        """What the objective leaves out. lme4's restricted criterion depends on the scale of X."""
        form = self.form
        units = (form.n - form.p * self.restricted) * math.log(self.scale)
        return form.log_weights / 2 - units + self.restricted * form.log_fixed_scale

    def objective(self) -> Likelihood:
        return Likelihood(*self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        """Of a `Likelihood`. A given sigma sets the units."""
        form, response = self.form, self.engine.response
        side, squares = response.right_side, response.total_squares
        if self.scale != response.scale:
            side, squares = side * (response.scale / self.scale), squares * (response.scale / self.scale) ** 2
        stated = 0.0 if self.profiled else vars(self).get("variance", self.scale**2) / self.scale**2
        return form.layout, form.blocks, side, squares, self.restricted, stated

    def refit(self, y: np.ndarray) -> Estimate:
        return type(self)(GaussianEngine(self.form, y), self.restricted, self.table)

    def variance_at(self, objective: MixedObjective) -> float:
        assert isinstance(objective, Likelihood)
        return objective.variance * self.scale**2

    @cached_property
    def beta(self) -> np.ndarray:
        standard = self.engine.response.origin + self.scale * self._effects[self.form.fixed_equations]
        return self.form.fixed.to_user @ standard

    def fault(self) -> str | None:
        # Effects that can fit every row drive sigma towards zero, until rounding alone seems to stop the climb.
        saturated = self.engine.has_sigma and "sigma" not in self.table.held and self.form.gram.size >= self.form.n
        if (saturated or super().fault()) and self.variance < 1e-9 * self.scale**2:
            return "the random effects leave almost no residual variance, so the likelihood may have no maximum"
        return super().fault()
