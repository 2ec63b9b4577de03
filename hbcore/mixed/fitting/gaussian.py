"""The restricted (REML) and the full likelihood of a model with independent normal errors, from cross-products."""

import math
from typing import Self

import numpy as np

from hbcore._checks import as_choice
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.reml import Likelihood
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.likelihood import Fields, MarginalLikelihood
from hbcore.mixed.parameters.table import ParameterTable


def read_method(options: Fields) -> tuple[str, str]:
    """The name of a Gaussian model's method, and the same in words."""
    if options["quadrature"] not in (None, 1):
        raise ValueError(
            "quadrature is for binary, count and other GLMM families; a Gaussian likelihood is exact without it"
        )
    method = as_choice("method", options["method"], ["reml", "ml"]) if options["method"] else "reml"
    return method, "REML" if method == "reml" else "maximum likelihood"


class GaussianLikelihood(MarginalLikelihood):
    """`variance` is that of a residual of mean weight. A given sigma sets the units."""

    engine: Engine[ContinuousRows]
    is_plain = True

    def __init__(self, engine: Engine[ContinuousRows], options: Fields, table: ParameterTable) -> None:
        super().__init__(engine, options, table)
        form, self.scale = self.form, engine.response.standard.scale
        self.method, self.method_in_words = read_method(options)
        if "sigma" in table.held:
            self.scale = table.held["sigma"] / math.sqrt(form.mean_weight)
        self.profiled, restricted = engine.has_sigma and not table.fixes_scale, self.method == "reml"
        self._stated_variance = 0.0 if self.profiled else 1.0
        # lme4's restricted criterion depends on the scale of X.
        units = (form.n - form.p * restricted) * math.log(self.scale)
        self.constant = form.log_weights / 2 - units + restricted * form.log_fixed_scale

    @property
    def cost(self) -> float:  # type: ignore[override]
        return self.form.layout.cost

    def new_objective(self, layout: Layout) -> Likelihood:
        response = self.engine.response.standard
        side, squares = response.right_side, response.total_squares
        if self.scale != response.scale:
            side, squares = side * (response.scale / self.scale), squares * (response.scale / self.scale) ** 2
        return Likelihood(layout, self.form.blocks, side, squares, self.method == "reml", self._stated_variance)

    def closed_form(self) -> tuple[float, float, np.ndarray, np.ndarray] | None:
        """Least squares."""
        form, response = self.form, self.engine.response.standard
        if not (form.is_absorbed and self.profiled):
            return None
        solution, restricted = form.fixed.solve(response.right_side) / form.n, self.method == "reml"
        squares, freedom = response.total_squares - solution @ response.right_side, form.n - form.p * restricted
        if not (squares > 0 and freedom):
            return None
        log_determinant = restricted * (form.fixed.log_determinant + form.p * math.log(form.n))
        value = -(log_determinant + freedom * (1 + math.log(2 * math.pi * squares / freedom))) / 2
        return value, squares / freedom * self.scale**2, solution, math.sqrt(form.n) * np.eye(form.n_dense)

    def with_response(self, y: np.ndarray) -> Self:
        return type(self)(Engine(ContinuousRows(self.form, y)), self.options, self.table)

    def failure(self) -> str:
        if self.table.fixes_scale:
            return "the equations are singular at the given variances; is sigma far too small beside the rest?"
        return (
            f"the random effects reproduce {self.form.design.response_name} exactly, so the residual variance is zero "
            "and the likelihood has no maximum; keep one row for each group"
        )

    def state(self, objective: MixedObjective) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        assert isinstance(objective, Likelihood)
        self._stated_variance = objective.stated_variance  # a chart may have changed it
        return objective.state()

    def variance_at(self, objective: MixedObjective) -> float:
        assert isinstance(objective, Likelihood)
        return objective.variance * self.scale**2

    def standard_beta(self, solution: np.ndarray) -> np.ndarray:
        return self.engine.response.standard.origin + self.scale * solution[self.form.fixed_equations]

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        variance = self.saved_variance(found["parameters"])
        self._stated_variance = 0.0 if self.profiled else variance / self.scale**2
        return self.packed(found["cov_root"], variance)

    def fault(self, estimate: Estimate) -> str | None:
        # Effects that can fit every row drive sigma towards zero, until rounding alone seems to stop the search.
        saturated = (
            self.engine.has_sigma and "sigma" not in self.table.held and self.form.fixed_equations.stop >= self.form.n
        )
        fault = super().fault(estimate)
        share = estimate.variance / self.scale**2
        is_rounding = self.profiled and share < 1e-13  # as when the response is constant within every level
        if (((saturated or is_rounding) and not estimate.replaces_residuals) or fault) and share < 1e-9:
            return "the random effects leave almost no residual variance, so the likelihood may have no maximum"
        return fault
