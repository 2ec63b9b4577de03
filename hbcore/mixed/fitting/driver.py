"""From a model and the options of `fit` to its estimate."""

from typing import Any

from hbcore._checks import as_choice
from hbcore._native.mme.iterative import IterativeLayout
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import GaussianEstimate, is_restricted
from hbcore.mixed.parameters.table import ParameterTable


def estimate_of(
    engine: Any, method: str | None, quadrature: int | None = None, table: ParameterTable | None = None
) -> Estimate:
    """`table` says which parameters are held. Kinds other than the Gaussian are imported on first use."""
    form, family, table = engine.form, engine.family, table or engine.parameters()
    if engine.tails:
        from hbcore.mixed.fitting.heavy_tails import RobustEstimate

        if table.is_constrained:
            raise ValueError("fit() of a heavy-tailed model takes neither given nor a structured term")
        if family.is_discrete:
            raise ValueError(f"fit() needs Gaussian effects in a {family.name} model; use sample(), or drop effects=")
        if quadrature not in (None, 1):
            raise ValueError("quadrature is for binary and count families")
        as_choice("the method of a model with heavy tails", method or "em", ["em", "ml"])
        return RobustEstimate(engine)
    if family.is_discrete:
        from hbcore.mixed.fitting.glmm import DiscreteEstimate, read_request

        return DiscreteEstimate(engine, *read_request(family, method, quadrature), table)
    restricted = is_restricted(method, quadrature)
    if hasattr(form, "records"):
        from hbcore.mixed.fitting.structured import estimate_structured

        return estimate_structured(engine, restricted, table)
    if not isinstance(form.layout, IterativeLayout):
        return GaussianEstimate(engine, restricted, table)
    from hbcore.mixed.fitting.iterative import IterativeEstimate

    return IterativeEstimate(engine, restricted, table)
