"""The choice of a model's marginal likelihood."""

from typing import Any

from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import GaussianLikelihood
from hbcore.mixed.fitting.likelihood import MarginalLikelihood
from hbcore.mixed.parameters.table import ParameterTable


def likelihood_of(
    engine: Any, method: str | None = None, quadrature: int | None = None, table: ParameterTable | None = None
) -> MarginalLikelihood:
    """`table` says which parameters are held. Other parts than the Gaussian are imported on first use."""
    options = {"method": method, "quadrature": quadrature}
    table = table or engine.parameters()
    if engine.tails:
        from hbcore.mixed.fitting.heavy_tails import HeavyTailedLikelihood

        return HeavyTailedLikelihood(engine, options, table)
    if engine.family.is_generalised:
        from hbcore.mixed.fitting.glmm import GlmmLikelihood

        return GlmmLikelihood(engine, options, table)
    if hasattr(engine.form, "records"):
        from hbcore.mixed.fitting.structured import StructuredResiduals

        return StructuredResiduals(engine, options, table)
    return GaussianLikelihood(engine, options, table)


def estimate_of(
    engine: Any, method: str | None = None, quadrature: int | None = None, table: ParameterTable | None = None
) -> Estimate:
    return Estimate(likelihood_of(engine, method, quadrature, table))
