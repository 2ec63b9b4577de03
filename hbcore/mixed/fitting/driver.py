"""From a model and the options of `fit` to its estimate."""

from collections.abc import Mapping
from typing import Any

from hbcore._checks import as_choice
from hbcore._native.mme.iterative import IterativeLayout
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import GaussianEstimate, is_restricted
from hbcore.mixed.fitting.given import Given


def estimate_of(
    engine: Any, method: str | None, quadrature: int | None = None, stated: Mapping[str, Any] | None = None
) -> Estimate:
    """`stated` is the user's `given`. Kinds other than the Gaussian are imported on first use."""
    form, family = engine.form, engine.family
    if engine.tails:
        from hbcore.mixed.fitting.heavy_tails import RobustEstimate

        if stated is not None:
            raise ValueError("given cannot go with heavy-tailed errors or effects; leave one of them out")
        if family.is_discrete:
            raise ValueError(f"fit() needs Gaussian effects in a {family.name} model; use sample(), or drop effects=")
        if quadrature not in (None, 1):
            raise ValueError("quadrature is for binary and count families")
        as_choice("the method of a model with heavy tails", method or "em", ["em", "ml"])
        return RobustEstimate(engine)
    if family.is_discrete:
        from hbcore.mixed.fitting.glmm import DiscreteEstimate, read_request

        given = (
            None if stated is None else Given(form, stated, "dispersion" if engine.outcomes.has_dispersion else None)
        )
        return DiscreteEstimate(engine, *read_request(family, method, quadrature), given)
    restricted = is_restricted(method, quadrature)
    if hasattr(form, "records"):
        from hbcore.mixed.fitting.structured import estimate_structured

        return estimate_structured(engine, restricted, stated)
    given = None if stated is None else Given(form, stated, "sigma" if engine.has_sigma else None)
    if not isinstance(form.layout, IterativeLayout):
        return GaussianEstimate(engine, restricted, given)
    from hbcore.mixed.fitting.iterative import IterativeEstimate

    return IterativeEstimate(engine, restricted, given)
