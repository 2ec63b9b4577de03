"""The choice of a model's marginal likelihood."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import GaussianLikelihood
from hbcore.mixed.fitting.likelihood import MarginalLikelihood
from hbcore.mixed.form.survey import has_survey
from hbcore.mixed.parameters.table import ParameterTable


def likelihood_of(
    engine: Any, method: str | None = None, quadrature: int | None = None, table: ParameterTable | None = None
) -> MarginalLikelihood:
    """`table` says which parameters are held. Other parts than the Gaussian are imported on first use."""
    options = {"method": method, "quadrature": quadrature}
    table = table or engine.parameters()
    if has_survey(engine.form.design):
        from hbcore.mixed.fitting.survey import SurveyLikelihood

        return SurveyLikelihood(engine, options, table)
    normal = _with_normal_effects(engine)
    if engine.family.is_generalised and any(term.structure == "rr" for term in table.terms):
        from hbcore.mixed.fitting.low_rank import LowRankLikelihood, has_low_rank

        if has_low_rank(engine, options, table):
            return LowRankLikelihood(engine, options, table)
    if not engine.tails:
        return normal(engine, options, table)
    if normal is GaussianLikelihood and not any(tail.is_related for tail in engine.tails):
        from hbcore.mixed.fitting.heavy_tails import HeavyTailedLikelihood

        return HeavyTailedLikelihood(engine, options, table)
    from hbcore.mixed.fitting.tailed_effects import TailedEffectsLikelihood

    return TailedEffectsLikelihood(engine, options, table, normal)


def _with_normal_effects(engine: Any) -> Callable[..., MarginalLikelihood]:
    if engine.family.is_generalised:
        from hbcore.mixed.fitting.glmm import GlmmLikelihood

        return GlmmLikelihood
    if not engine.family.is_linear:
        from hbcore.mixed.fitting.thresholds import ThresholdLikelihood

        return ThresholdLikelihood
    if engine.form.residual_units is not None:
        from hbcore.mixed.fitting.structured import StructuredResiduals

        return StructuredResiduals
    return GaussianLikelihood


def estimate_of(
    engine: Any, method: str | None = None, quadrature: int | None = None, table: ParameterTable | None = None
) -> Estimate:
    return estimate_from(likelihood_of(engine, method, quadrature, table))


def estimate_from(likelihood: MarginalLikelihood, at: tuple[np.ndarray, float] | None = None) -> Estimate:
    """`at` is as for `Estimate`."""
    if likelihood.solver.name == "iterative":
        from hbcore.mixed.fitting.on_records.blup import estimate_on_records

        return estimate_on_records(likelihood, at and at[0]) or Estimate(likelihood, at)
    return Estimate(likelihood, at)
